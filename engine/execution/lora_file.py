"""An adapter's file, as what it changes in this rank's share of a model."""

import functools
import io
import logging
import re
from collections.abc import Iterator
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from ...checkpoint.adapter import Adapter
from ...common.errors import StartupError
from ...layers.linear import ALL, Part, Projection
from ...layers.weights import is_within, renamed
from ...models.model import Model

log = logging.getLogger(__name__)

_our_name = functools.lru_cache(2**14)(renamed)  # a model's adapters all spell the same names
_IN_THE_TOWER = re.compile(r"(^|\.)(vision_tower|multi_modal_projector)\.")  # left unadapted
_HEADER_BYTES = 2**24


class Term(NamedTuple):
    """On the host. Sliced as its part is, so that ranks can sum their terms with the rest."""

    projection: Projection
    part: int
    shrink: Tensor  # [rank, inputs]
    expand: Tensor  # [rank, outputs], scaled


class Head(NamedTuple):
    projection: Projection  # the model's, which it replaces
    weight: Tensor
    bias: Tensor | None


class Changes(NamedTuple):
    terms: list[Term]
    head: Head | None


def read_changes(adapter: Adapter, model: Model) -> Changes:
    """Raises `StartupError` unless every tensor fits the model, and is finite in its dtype."""
    file = _File(adapter, model.dtype)
    terms = [term for each in model.projections for term in file.terms(each)]
    heads = (each for each in model.projections if each.parts[0].name == model.head_name)
    head = next(map(file.head, heads), None)
    left = (stored for n, (stored, _) in file.untaken.items() if not is_within(n, model.elsewhere))
    if unused := sorted(left):
        raise StartupError(f"{adapter.weights} has a tensor that batonkv does not use: {unused[0]}")
    if not (terms or head or file.untaken):
        raise StartupError(f"{adapter.weights} changes none of the model's layers")
    file.check_sizes()
    return Changes(terms, head)


def check_fits(adapter: Adapter, model: Model, max_rank: int) -> None:
    """Without reading its weights, so that no file in a folder can exhaust the memory."""
    if (rank := max([adapter.config.r, *adapter.config.rank_pattern.values()])) > max_rank:
        raise StartupError(f"its rank is {rank}, but --max-lora-rank is {max_rank}")
    parts = [part for projection in model.projections for part in projection.parts]
    factors = max_rank * sum(part.inputs + part.outputs for part in parts)
    factors *= model.shape.num_hidden_layers if model.elsewhere else 1  # a stage may have but one
    head = model.shape.vocab_size * model.shape.hidden_size
    # Twice, for tensors that are refused by name or left aside.
    if adapter.size > 2 * (factors + head) * torch.float32.itemsize + _HEADER_BYTES:
        raise StartupError(f"{adapter.weights} is too large for an adapter of this model")


class _File:
    def __init__(self, adapter: Adapter, dtype: torch.dtype) -> None:
        self._adapter, self._dtype = adapter, dtype
        tensors = _tensors(adapter)
        self.untaken = {
            _our_name(name): (name, tensor)
            for name, tensor in tensors.items()
            if not _IN_THE_TOWER.search(name)
        }
        self._taken: dict[str, Tensor] = {}
        # Training on text alone leaves each B in the tower at zero, and then nothing is lost.
        left = (name for name in tensors if _IN_THE_TOWER.search(name) and "lora_A" not in name)
        if any(tensors[name].any() for name in left):
            log.warning("%s changes the vision tower, and that part is left out", adapter.weights)

    def terms(self, projection: Projection) -> Iterator[Term]:
        config = self._adapter.config
        factors: dict[str, tuple[Tensor, Tensor]] = {}  # parts may be pieces of one matrix
        for index, part in enumerate(projection.parts):
            if (name := _our_name(f"{part.name}.lora_A.weight")) in self.untaken:
                # Patterns name a module as its own family does, which may not be as we do.
                module = self.untaken[name][0].removesuffix(".lora_A.weight")
                module = module.removeprefix("base_model.model.")
                rank, scale = config.rank(module), config.scale(module)
                shrink = self._take(name, (rank, part.inputs))
                expand = self._take(f"{part.name}.lora_B.weight", (part.outputs, rank), scale)
                factors[part.name] = shrink, expand
            if part.name in factors:
                yield Term(projection, index, *_own_share(part, *factors[part.name]))

    def head(self, projection: Projection) -> Head | None:
        """PEFT saves a head whole if it was trained whole, and also beside a term on it."""
        part = projection.parts[0]
        for name in part.name, f"{part.name}.base_layer":
            if f"{name}.weight" in self.untaken:
                weight, bias = self._take(f"{name}.weight", (part.outputs, part.inputs)), None
                if f"{name}.bias" in self.untaken:
                    bias = self._take(f"{name}.bias", (part.outputs,))[part.rows].to(self._dtype)
                return Head(projection, weight[part.rows, part.columns].to(self._dtype), bias)
        return None

    def check_sizes(self) -> None:
        """On a GPU, one value that is not finite would reach the rows of every other adapter."""
        limit = torch.finfo(self._dtype).max
        for name, tensor in self._taken.items():
            lowest, highest = tensor.aminmax()
            if not -limit <= lowest.item() <= highest.item() <= limit:
                raise StartupError(
                    f"{self._adapter.weights}: tensor {name} is not finite in {self._dtype}"
                )

    def _take(self, name: str, shape: tuple[int, ...], scale: float = 1) -> Tensor:
        path = self._adapter.weights
        if not (found := self.untaken.pop(_our_name(name), None)):
            raise StartupError(f"{path} lacks the tensor {name}")
        name, tensor = found
        if tensor.shape != shape:
            raise StartupError(
                f"{path}: tensor {name} has shape {list(tensor.shape)}, "
                f"but the config means {list(shape)}"
            )
        if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise StartupError(f"{path}: tensor {name} is {tensor.dtype}, which is not supported")
        if scale != 1:  # in either way it is rounded once
            tensor = (tensor if tensor.dtype == self._dtype else tensor.float()) * scale
        self._taken[name] = tensor
        return tensor


def _own_share(part: Part, shrink: Tensor, expand: Tensor) -> tuple[Tensor, Tensor]:
    if part.columns != ALL:
        shrink = shrink[:, part.columns]
    return shrink, expand[part.rows].T


def _tensors(adapter: Adapter) -> dict[str, Tensor]:
    """From the very bytes that had its digest, whatever has happened to the file since."""
    data = adapter.read()
    try:
        if adapter.weights.suffix != ".bin":
            return safetensors.torch.load(data)
        stored = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        return {str(name): tensor.detach() for name, tensor in stored.items()}
    except Exception as error:  # whichever the cut or the changed byte has led the reader to
        reason = next(iter(str(error).splitlines()), type(error).__name__)
        raise StartupError(f"{adapter.weights} is damaged or truncated: {reason}") from None
