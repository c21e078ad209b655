"""Taking a checkpoint's tensors: this rank's share of each, packed for a backend."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..kernels.backend import Backend
from .linear import ALL, Part, Projection
from .sharding import Shard
from .weights import Weights


@dataclass(frozen=True)
class Target:
    """Where and how a model is to run."""

    backend: Backend[Any]
    dtype: torch.dtype
    max_model_len: int
    shard: Shard = field(default_factory=Shard)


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

    def fixed_projection(self, *parts: Part, has_bias: bool = False) -> Projection:
        bias = None
        if has_bias:
            biases = [self.weights.take(f"{p.name}.bias", p.outputs)[p.rows] for p in parts]
            bias = torch.cat(biases).to(self.target.dtype)
            if parts[0].columns != ALL and self.shard.rank:
                bias = None  # the ranks' products are summed, so only one may add it
        return Projection(parts, self.backend.pack(self.stacked(*parts), bias))

    def stacked(self, *parts: Part) -> Tensor:
        pieces = [
            self.weights.take(f"{p.name}.weight", p.outputs, p.inputs)[p.rows, p.columns]
            for p in parts
        ]
        weight = torch.cat(pieces).to(self.target.dtype)
        self.loaded_bytes += weight.nbytes
        return weight
