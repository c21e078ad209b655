"""Modules that take the place of a class's own, and run on our kernels."""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.backend import Backend, Experts
from ...layers.linear import ALL, Project, Projection
from ...layers.sharding import Shard

projecting = ContextVar[Project]("projecting")  # with the adapters of the step that is running


class Linear(nn.Module):
    def __init__(self, projection: Projection, shard: Shard, gathers: bool, like: Tensor) -> None:
        super().__init__()
        (self._part,), self._projection = projection.parts, projection
        self._shard, self._gathers = shard, gathers
        self.out_features, self.in_features = self._part.outputs, self._part.inputs
        # Classes ask for its dtype. One that computed with it would fail its proof.
        self.weight = like.new_full((), torch.nan).expand(self.out_features, self.in_features)

    def forward(self, x: Tensor) -> Tensor:
        part, rows = self._part, x.reshape(-1, x.shape[-1])
        if part.columns != ALL and rows.shape[1] == part.inputs:
            rows = rows[:, part.columns]
        out = projecting.get()(rows.contiguous(), self._projection)
        if part.columns != ALL:
            out = self._shard.sum(out)
        elif self._gathers:
            out = self._shard.join(out, part.outputs)
        return out.view(*x.shape[:-1], -1)


class Mixture(nn.Module):
    """The class's router has chosen already. Its shares go to our kernel as scores."""

    def __init__(self, ops: Backend[Any], experts: Experts[Any], count: int, shard: Shard) -> None:
        super().__init__()
        self._ops, self._experts, self.num_experts, self._shard = ops, experts, count, shard

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        shares = top_k_weights.float()
        scores = shares.new_full((len(shares), self.num_experts), -torch.inf)
        scores.scatter_(1, top_k_index.long(), shares.clamp(min=1e-30).log())
        mixed = self._ops.mix_experts(hidden_states.contiguous(), scores, self._experts)
        return self._shard.sum(mixed.mul_(shares.sum(1, keepdim=True)))
