"""Modules that take the place of a class's own, and run on our kernels."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.backend import Activation, Backend, Experts
from ...layers.linear import ALL, Part, Project, Projection
from ...layers.sharding import Shard
from .attention import PagedStep

projecting = ContextVar[Project]("projecting")  # with the adapters of the step that is running
_split_copies: Any = torch.split_with_sizes_copy  # torch's stubs say that it returns None


class Product:
    """One product on this rank, and what the ranks then exchange."""

    def __init__(self, projection: Projection, shard: Shard, gathers: bool) -> None:
        self.projection, self._shard, self._gathers = projection, shard, gathers
        self._part = projection.parts[0]
        self._sums = self._part.columns != ALL

    def __call__(self, x: Tensor) -> Tensor:
        return _in_place_of(x, self.of_rows(_rows(x)))

    def of_rows(self, rows: Tensor) -> Tensor:
        if self._sums and rows.shape[1] == self._part.inputs:
            rows = rows[:, self._part.columns].contiguous()
        out = projecting.get()(rows, self.projection)
        if self._sums:
            return self._shard.sum(out)
        return self._shard.join(out, self._part.outputs) if self._gathers else out


class Siblings:
    """Matrices that read one tensor. The first to be asked computes the products of them all."""

    def __init__(self, stacked: Product) -> None:
        self._stacked = stacked
        self._widths = [len(range(part.outputs)[part.rows]) for part in stacked.projection.parts]
        self._waiting: dict[int, tuple[Tensor, Tensor]] = {}

    def product(self, index: int, x: Tensor) -> Tensor:
        if index not in self._waiting or self._waiting[index][0] is not x:
            each = _split_copies(self._stacked(x), self._widths, -1)
            self._waiting = {i: (x, out) for i, out in enumerate(each)}
        return self._waiting.pop(index)[1]


class Linear(nn.Module):
    def __init__(self, product: Callable[[Tensor], Tensor], part: Part, like: Tensor) -> None:
        super().__init__()
        self.out_features, self.in_features = part.outputs, part.inputs
        # Classes ask for its dtype. One that computed with it would fail its proof.
        self.weight = like.new_full((), torch.nan).expand(part.outputs, part.inputs)
        self._product = product

    def forward(self, x: Tensor) -> Tensor:
        return self._product(x)


class RmsNorm(nn.Module):
    def __init__(self, ops: Backend[Any], gains: Tensor, eps: float) -> None:
        super().__init__()
        self._ops, self.weight, self._eps = ops, gains.to(ops.device), eps

    def forward(self, x: Tensor) -> Tensor:
        return self._ops.rms_norm(_rows(x), self.weight, self._eps).view(x.shape)


class GatedMlp(nn.Module):
    def __init__(
        self, ops: Backend[Any], gate_up: Product, activation: Activation, down: Product
    ) -> None:
        super().__init__()
        self._ops, self._gate_up, self._activation, self._down = ops, gate_up, activation, down

    def forward(self, x: Tensor) -> Tensor:
        gated = self._ops.gated_activation(self._gate_up.of_rows(_rows(x)), self._activation)
        return _in_place_of(x, self._down.of_rows(gated))


class RotaryAttention(nn.Module):
    def __init__(self, qkv: Product, out: Product) -> None:
        super().__init__()
        self._qkv, self._out = qkv, out

    def forward(
        self, hidden_states: Tensor, *, position_embeddings: tuple[Tensor, Tensor], **_: Any
    ) -> tuple[Tensor, None]:
        qkv = self._qkv.of_rows(_rows(hidden_states))
        attended = PagedStep.current.get().rotate_and_attend(qkv, *position_embeddings)
        return self._out.of_rows(attended)[None], None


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


def _rows(x: Tensor) -> Tensor:
    return x.contiguous().view(-1, x.shape[-1])


def _in_place_of(x: Tensor, rows: Tensor) -> Tensor:
    """The width is spelt out, since a class may call an expert that has no tokens."""
    return rows.view(*x.shape[:-1], rows.shape[1])
