"""From matrices as they are stored to this rank's products, in a backend's own form."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..common.errors import StartupError
from ..common.garbage import release_freed_memory
from ..kernels.backend import Backend
from ..kernels.quantized import Quantized, Weight
from .linear import ALL, Part, Projection
from .sharding import Shard

log = logging.getLogger(__name__)

_BYTES_BETWEEN_RELEASES = 2**22


class Packer:
    """It takes a matrix as pieces: this rank's rows, some after others, with all their columns."""

    def __init__(self, backend: Backend[Any], dtype: torch.dtype, shard: Shard) -> None:
        self._backend, self._dtype, self._shard = backend, dtype, shard
        self.nbytes = self._released_at = 0
        self.only_kernels = True  # no product needs anything but the backend's `linear`

    def projection(
        self, parts: Sequence[Part], pieces: Sequence[Weight], bias: Tensor | None
    ) -> Projection:
        runs, products = _runs(pieces), []
        heights = [sum(piece.shape[0] for piece in run) for run in runs]
        biases = [None] * len(runs) if bias is None else bias.split(heights)
        for run, own_bias in zip(runs, biases, strict=True):
            cut, inputs = self._own_inputs(run, parts[0])
            products.append((self._backend.pack(self._stacked(cut), own_bias), inputs))
            self._release_copies()
        if len(products) == 1 and products[0][1] is None:
            return Projection(tuple(parts), products[0][0])
        if self.only_kernels:
            log.warning("steps are not captured, as %s is more than one kernel", parts[0].name)
        self.only_kernels = False
        return Projection(tuple(parts), None, self._composed(products, parts[0].inputs))

    def experts(self, each: Iterable[tuple[Part, Sequence[Weight]]]) -> object:
        """One at a time, so that no more than one is held twice."""

        def checked() -> Iterator[Weight]:
            first = None
            for part, pieces in each:
                first = _blank(pieces[0]) if first is None else first
                if len(_runs(pieces)) > 1 or not _stack(first, _blank(pieces[0])):
                    raise StartupError(
                        f"{part.name} is not quantised as its neighbours are, and a layer's "
                        "experts run as one product"
                    )
                yield self._stacked([self._columns(piece, part) for piece in pieces])
                self._release_copies()

        return self._backend.pack_experts(checked())

    def _release_copies(self) -> None:
        if self.nbytes - self._released_at > _BYTES_BETWEEN_RELEASES:
            self._released_at = self.nbytes
            release_freed_memory()

    def _own_inputs(self, run: list[Weight], part: Part) -> tuple[list[Weight], Tensor | None]:
        """A rank's inputs are scattered over a reordered matrix's groups, so it takes others."""
        order = run[0].order if isinstance(run[0], Quantized) else None
        if order is None or part.columns == ALL or self._shard.size == 1:
            return [self._columns(piece, part) for piece in run], None
        cut = [self._columns(replace(p, order=None), part) for p in run if isinstance(p, Quantized)]
        return cut, order[part.columns].to(self._backend.device)

    def _columns(self, piece: Weight, part: Part) -> Weight:
        if isinstance(piece, Tensor):
            return piece[:, part.columns]
        try:
            return piece.columns(part.columns)
        except ValueError as reason:
            raise StartupError(
                f"--tensor-parallel-size {self._shard.size} cannot split {part.name}: {reason}"
            ) from None

    def _stacked(self, pieces: list[Any]) -> Weight:
        if isinstance(pieces[0], Quantized):
            weight: Weight = Quantized.stack(pieces)
        else:
            weight = torch.cat(pieces).to(self._dtype)
        self.nbytes += weight.nbytes
        return weight

    def _composed(
        self, products: list[tuple[object, Tensor | None]], width: int
    ) -> Callable[[Tensor], Tensor]:
        def one(x: Tensor, matrix: object, inputs: Tensor | None) -> Tensor:
            own = x if inputs is None else self._shard.join(x, width).index_select(1, inputs)
            return self._backend.linear(own, matrix)

        return lambda x: torch.cat([one(x, *product) for product in products], dim=1)


def _runs(pieces: Sequence[Weight]) -> list[list[Weight]]:
    """Neighbours that can be one matrix."""
    runs = [[pieces[0]]]
    for piece in pieces[1:]:
        if _stack(runs[-1][0], piece):
            runs[-1].append(piece)
        else:
            runs.append([piece])
    return runs


def _stack(one: Weight, other: Weight) -> bool:
    if isinstance(one, Quantized) and isinstance(other, Quantized):
        return one.stacks_with(other)
    return isinstance(one, Tensor) and isinstance(other, Tensor)


def _blank(piece: Weight) -> Weight:
    """Of its form, and holding on to no file. Each expert may have an order of its own."""
    if isinstance(piece, Tensor):
        return torch.empty(0)
    order = None if piece.order is None else torch.empty(0)
    return replace(piece.rows(torch.arange(0)), order=order)
