"""Moving a loaded transformers model onto a backend: its products become ours."""

from collections.abc import Callable
from typing import Any, get_args

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...checkpoint.config import ExpertsConfig
from ...kernels.backend import Activation, Experts
from ...kernels.reference import ReferenceBackend
from ...layers.linear import ALL, Projection
from ...layers.loader import Target
from .classes import linear_weight
from .modules import Linear, Mixture
from .parallel import Split
from .survey import Survey


class Swap:
    def __init__(self, network: Any, survey: Survey, target: Target) -> None:
        self._target, self._survey = target, survey
        self._split = Split(network, survey, target.shard)
        ops = target.backend
        one = ops.pack(torch.ones(1, 1, dtype=target.dtype))
        self._like = ops.embed(one, torch.zeros(1, dtype=torch.int32, device=ops.device))
        self.projections: list[Projection] = []
        self.weight_bytes = 0
        self._visit(network, "")
        network.to(ops.device)

    def _visit(self, module: nn.Module, prefix: str) -> None:
        self._keep(module)
        for name in [name for name, _ in module.named_children()]:
            child, path = module.get_submodule(name), prefix + name
            used = path in self._survey.first_inputs
            if used and (weight := linear_weight(child)) is not None:
                setattr(module, name, self._linear(path, weight, child.bias))
            elif used and (config := experts_config(child, self._survey, path)):
                setattr(module, name, self._mixture(child, *config))
            elif isinstance(child, PreTrainedModel) and not self._uses_any_of(path):
                setattr(module, name, None)  # a tower for images or sound
            else:
                self._visit(child, f"{path}.")

    def _uses_any_of(self, path: str) -> bool:
        return any(f"{name}.".startswith(f"{path}.") for name in self._survey.first_inputs)

    def _keep(self, module: nn.Module) -> None:
        """What stays the class's computes in the backend's dtype, which may be wider."""
        activations = self._like.dtype
        if isinstance(module, nn.Embedding):
            module.register_forward_hook(lambda _, __, rows: rows.to(activations))
        for name, own in module.named_parameters(recurse=False):
            follows = own.dtype == self._target.dtype and not isinstance(module, nn.Embedding)
            kept = own.to(activations if follows else own.dtype).contiguous()
            setattr(module, name, nn.Parameter(kept, requires_grad=False))
            self.weight_bytes += kept.nbytes

    def _linear(self, path: str, weight: Tensor, bias: Any) -> Linear:
        part = self._split.part(path, *weight.shape)
        shard, dtype = self._target.shard, self._target.dtype
        if bias is not None:  # the ranks' products are summed, so only one may add it
            bias = None if part.columns != ALL and shard.rank else bias[part.rows].to(dtype)
        matrix = self._target.backend.pack(self._own(weight[part.rows, part.columns]), bias)
        self.projections.append(Projection((part,), matrix))
        return Linear(self.projections[-1], shard, self._split.gathers(path), self._like)

    def _mixture(self, module: Any, config: ExpertsConfig, activation: Activation) -> Mixture:
        ops, shard = self._target.backend, self._target.shard
        own = shard.span(config.intermediate_size)
        gate_up = module.gate_up_proj.unflatten(1, (2, -1))[:, :, own].flatten(1, 2)
        packed = [ops.pack_experts(self._own(w)) for w in (gate_up, module.down_proj[:, :, own])]
        experts = Experts(packed[0], packed[1], config.per_token, True, activation)
        return Mixture(ops, experts, config.count, shard)

    def _own(self, weight: Tensor) -> Tensor:
        weight = weight.detach().to(self._target.dtype).contiguous()
        self.weight_bytes += weight.nbytes
        return weight


def experts_config(
    module: Any, survey: Survey, path: str
) -> tuple[ExpertsConfig, Activation] | None:
    """None unless these are experts that our kernel computes."""
    if path not in survey.experts_per_token or module.is_transposed:
        return None
    if {name for name, _ in module.named_parameters()} != {"gate_up_proj", "down_proj"}:
        return None
    if not (activation := _activation_of(module._apply_gate)):
        return None
    count, _, inner = module.down_proj.shape
    return ExpertsConfig(count, survey.experts_per_token[path], inner, True, ()), activation


def _activation_of(gate: Callable[[Tensor], Tensor]) -> Activation | None:
    """By what it does, over a range that would show a clamp."""
    plain, values = ReferenceBackend(torch.device("cpu")), torch.linspace(-3, 3, 64).pow(5)
    rows = torch.cat([values, values.roll(5)])[None]
    for name in get_args(Activation):
        if torch.allclose(gate(rows), plain.gated_activation(rows, name), rtol=1e-4, atol=1e-4):
            found: Activation = name
            return found
    return None
