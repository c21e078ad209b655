"""Taking a checkpoint's tensors: this rank's share of each, packed for a backend."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..checkpoint.quantization import Rounding
from ..common.errors import StartupError
from ..kernels.backend import Backend
from ..kernels.quantized import Quantized, Weight
from .kv_format import KvFormat
from .linear import ALL, Part, Projection
from .rounding import Use, rounded
from .sharding import Shard
from .weights import Weights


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
        self.loaded_bytes = 0
        self.adaptable: list[Projection] = []  # those that run through `Pass.project`

    def floats(self, name: str, width: int) -> Tensor:
        return self.weights.take(name, width).to(self.backend.device, torch.float32)

    def projection(self, *parts: Part, has_bias: bool = False) -> Projection:
        """One that an adapter may change."""
        self.adaptable.append(self.fixed_projection(*parts, has_bias=has_bias))
        return self.adaptable[-1]

    def fixed_projection(
        self, *parts: Part, has_bias: bool = False, use: Use = "layer"
    ) -> Projection:
        bias = None
        if has_bias:
            biases = [self.weights.take(f"{p.name}.bias", p.outputs)[p.rows] for p in parts]
            bias = torch.cat(biases).to(self.target.dtype)
            if parts[0].columns != ALL and self.shard.rank:
                bias = None  # the ranks' products are summed, so only one may add it
        return Projection(parts, self.backend.pack(self.stacked(*parts, use=use), bias))

    def stacked(self, *parts: Part, use: Use = "layer") -> Weight:
        pieces: list[Any] = [self._piece(part, use) for part in parts]
        if isinstance(pieces[0], Quantized):
            weight: Weight = Quantized.stack(pieces)
        else:
            weight = torch.cat(pieces).to(self.target.dtype)
        self.loaded_bytes += weight.nbytes
        return weight

    def _piece(self, part: Part, use: Use) -> Weight:
        rows = self.weights.take(f"{part.name}.weight", part.outputs, part.inputs)[part.rows]
        weight = rounded(rows, part.name, self.target.rounding, use, self.target.dtype)
        if isinstance(weight, Tensor):
            return weight[:, part.columns]
        try:
            return weight.columns(part.columns)
        except ValueError as reason:
            raise StartupError(
                f"--tensor-parallel-size {self.shard.size} cannot split {part.name}: {reason}"
            ) from None
