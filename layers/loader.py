"""Taking a checkpoint's tensors: this rank's share of each, packed for a backend."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..checkpoint.quantization import Rounding
from ..kernels.backend import Backend
from ..kernels.quantized import Weight
from .kv_format import KvFormat
from .linear import ALL, Part, Projection
from .packing import Packer
from .rounding import Use, rounded
from .sharding import Shard
from .weights import Weights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Target:
    """Where and how a model is to run."""

    backend: Backend[Any]
    dtype: torch.dtype
    max_model_len: int
    shard: Shard = field(default_factory=Shard)
    rounding: Rounding | None = None
    kv: KvFormat = field(default_factory=KvFormat)


class Loader:
    def __init__(self, weights: Weights, target: Target) -> None:
        self.weights, self.target = weights, target
        self.backend, self.shard = target.backend, target.shard
        self.packer = Packer(target.backend, target.dtype, target.shard)
        self.adaptable: list[Projection] = []  # those that run through `Pass.project`

    @property
    def loaded_bytes(self) -> int:
        return self.packer.nbytes

    def floats(self, name: str, width: int) -> Tensor:
        return self.weights.take(name, width).to(self.backend.device, torch.float32)

    def projection(self, *parts: Part, has_bias: bool = False, use: Use = "layer") -> Projection:
        """One that an adapter may change."""
        self.adaptable.append(self.fixed_projection(*parts, has_bias=has_bias, use=use))
        return self.adaptable[-1]

    def fixed_projection(
        self, *parts: Part, has_bias: bool = False, use: Use = "layer"
    ) -> Projection:
        """Several parts may be pieces of one stored matrix, which is taken once."""
        bias, take, whole = None, cache(self.weights.take), cache(self._whole)
        if has_bias:
            biases = [take(f"{p.name}.bias", p.outputs)[p.rows] for p in parts]
            bias = torch.cat(biases).to(self.target.dtype)
            if parts[0].columns != ALL and self.shard.rank:
                bias = None  # the ranks' products are summed, so only one may add it
        pieces = [
            self.rows_of(whole(p.name, p.outputs, p.inputs), p.rows, p.name, use) for p in parts
        ]
        return self.packer.projection(parts, pieces, bias)

    def pass_over(self, part: Part) -> None:
        """It is another stage's. Unlike `Weights.leave`, this also finds a tied tensor's alias."""
        self._whole(part.name, part.outputs, part.inputs)

    def experts(self, each: Sequence[Sequence[Part]]) -> object:
        """One product for all of a layer's experts, from the matrices that each one stacks."""
        schemes = {self.weights.scheme(f"{part.name}.weight") for parts in each for part in parts}
        if is_mixed := len(schemes) > 1:
            log.warning(
                "%s and its neighbours differ in format, and are held unquantised", each[0][0].name
            )

        def rows(part: Part) -> Weight:
            weight = self._rows(part, "layer")
            return weight.dequantize() if is_mixed and not isinstance(weight, Tensor) else weight

        return self.packer.experts((parts[0], [*map(rows, parts)]) for parts in each)

    def _rows(self, part: Part, use: Use) -> Weight:
        whole = self._whole(part.name, part.outputs, part.inputs)
        return self.rows_of(whole, part.rows, part.name, use)

    def _whole(self, name: str, outputs: int, inputs: int) -> Weight:
        return self.weights.matrix(f"{name}.weight", outputs, inputs, self.target.dtype)

    def rows_of(self, whole: Weight, rows: slice, name: str, use: Use = "layer") -> Weight:
        if isinstance(whole, Tensor):
            return rounded(whole[rows], name, self.target.rounding, use, self.target.dtype)
        return whole.rows(rows)
