"""A checkpoint's transformers class: finding it, loading it, and telling it how to attend."""

import inspect
import logging
from copy import copy, deepcopy
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from ...checkpoint.checkpoint import Checkpoint
from ...checkpoint.general import decoded, own_class
from ...checkpoint.quantization import without_quantization
from .state import StoredState

log = logging.getLogger(__name__)

# The plainest code that a class has. It is what every other way is compared with.
_EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
_OUTPUT_KEYS = "return_dict", "output_attentions", "output_hidden_states", "output_router_logits"
_SAMPLE_SIZES = (1, 3, 8), (6, 8), (6,)  # of a product's input, weight and bias


class UnservableError(Exception):
    """The class does something that the general tier cannot follow."""


@dataclass(frozen=True)
class ModelClass:
    checkpoint: Checkpoint
    kind: Any
    config: Any

    @classmethod
    def of(cls, checkpoint: Checkpoint, own_code: bool) -> "ModelClass":
        raw = checkpoint.raw_config
        if own_code:
            kind = get_class_from_dynamic_module(str(own_class(raw)), checkpoint.folder)
        else:
            kind = getattr(transformers, checkpoint.architecture)
        if not (issubclass(kind, transformers.PreTrainedModel) and kind.can_generate()):
            raise UnservableError("it is not a model that generates text")
        reader: Any = kind.config_class
        if (inner := raw.get("text_config")) and "text_config" not in reader.sub_configs:
            raw = inner  # the text model's class, named in its wrapper's config
        return cls(checkpoint, kind, reader.from_dict(decoded(_for_serving(raw))))

    def without_weights(self) -> Any:
        """Its tensors are on the meta device."""
        with torch.device("meta"):
            return self.kind._from_config(deepcopy(self.config), **_EAGER).eval()

    def load(self, dtype: torch.dtype) -> Any:
        """Given the folder, transformers would also apply any adapter that lies in it."""
        folder = self.checkpoint.folder
        state = StoredState(self.checkpoint, dtype)
        transformers.utils.logging.disable_progress_bar()
        network, report = self.kind.from_pretrained(
            None,
            state_dict=state.tensors,
            config=deepcopy(self.config),
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # to be named below
            **_EAGER,
        )
        if missing := sorted(report["missing_keys"]):
            raise UnservableError(f"{folder} lacks the tensor {missing[0]}")
        if wrong := sorted(report["mismatched_keys"]):
            name, stored, meant = wrong[0]
            raise UnservableError(
                f"tensor {name} has shape {list(stored)}, but the config means {list(meant)}"
            )
        if unused := state.check_loaded(report["unexpected_keys"]):
            log.warning("%d stored tensors are not used, such as %r", len(unused), unused[0])
        return network.eval().requires_grad_(False)


def _for_serving(raw: dict[str, Any]) -> dict[str, Any]:
    """Without the keys by which training or an export asked for other outputs.

    Nor is transformers told of quantised weights, for which it would bring modules of its own.
    """
    return {
        key: _for_serving(value) if key == "text_config" and value else value
        for key, value in without_quantization(raw).items()
        if key not in _OUTPUT_KEYS
    }


def attend_with(network: nn.Module, implementation: str) -> None:
    """Some modules hold a copy of the config, which the model's own would not reach."""
    for module in network.modules():
        if isinstance(config := getattr(module, "config", None), transformers.PreTrainedConfig):
            config._attn_implementation = implementation


def is_experts(module: nn.Module) -> bool:
    """Whether it is written to transformers' experts interface."""
    return hasattr(module, "has_gate")


def linear_weight(module: nn.Module) -> torch.Tensor | None:
    """[outputs, inputs], if the module is a matrix product and nothing more."""
    if isinstance(module, nn.Linear) and (type(module) is nn.Linear or _only_multiplies(module)):
        return module.weight
    return module.weight.T if type(module) is transformers.Conv1D else None


def _only_multiplies(module: nn.Linear) -> bool:
    """Some subclasses merely spell the product otherwise. Others round, scale or route."""
    forward, bare = type(module).forward, copy(module)
    if len(inspect.signature(forward).parameters) != 2:
        return False
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (torch.randn(*size, generator=generator) * 30 for size in _SAMPLE_SIZES)

    def agrees(dtype: torch.dtype) -> bool:
        own = {"weight": weight.to(dtype), "bias": None if module.bias is None else bias.to(dtype)}
        vars(bare).update(own)
        theirs, ours = forward(bare, x.to(dtype)), nn.functional.linear(x.to(dtype), *own.values())
        allowed = 4 * torch.finfo(dtype).eps * float(ours.abs().max())
        return theirs.shape == ours.shape and torch.allclose(theirs, ours, rtol=0, atol=allowed)

    try:  # `allclose` also fails on a result that is kept wider
        return agrees(torch.float32) and agrees(torch.bfloat16)
    except Exception:
        return False
