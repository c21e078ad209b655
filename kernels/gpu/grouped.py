"""The experts of a large step through torch's `grouped_mm`, on rows sorted by expert."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ..backend import Experts
from ..reference import PlainMatrix
from .product import Routes


def suits(experts: Experts[PlainMatrix]) -> bool:
    """It takes no bias, under 1,024 groups, and rows that start at multiples of 16 bytes."""
    weights = experts.gate_up.weight, experts.down.weight
    return all(bias is None for bias in experts.biases) and all(
        isinstance(w, Tensor) and len(w) < 1024 and w.shape[1] % 8 == w.shape[2] % 8 == 0
        for w in weights
    )


def mix_grouped(
    x: Tensor,
    experts: Experts[PlainMatrix],
    routes: Routes,
    shares: Tensor,
    activate: Callable[[Tensor], Tensor],
) -> Tensor:
    pairs, ends = len(shares), routes.counts.cumsum(0, dtype=torch.int32)
    # One row to spare, which `grouped_mm` wants past its last group, and leaves unwritten.
    rows = torch.arange(pairs + 1, dtype=torch.int32, device=x.device).clamp_(max=pairs - 1)
    owners = torch.searchsorted(ends, rows, right=True)
    order = routes.members[owners, rows - (ends - routes.counts)[owners]]

    def multiply(rows: Tensor, matrix: PlainMatrix) -> Tensor:
        assert isinstance(matrix.weight, Tensor)
        return functional.grouped_mm(rows, matrix.weight.mT, offs=ends)

    gates = multiply(x.index_select(0, order // experts.per_token), experts.gate_up)
    outputs = multiply(activate(gates), experts.down)
    places = torch.empty_like(rows[:pairs]).scatter_(0, order.long(), rows).view(len(x), -1)
    weights = shares.to(x.dtype).view_as(places)
    return functional.embedding_bag(places, outputs, mode="sum", per_sample_weights=weights)
