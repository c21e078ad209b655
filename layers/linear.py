"""Matrix products, and what every layer is given for one step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from ..kernels.backend import Backend, Batch

ALL = slice(None)


@dataclass(frozen=True)
class Part:
    """One of the checkpoint's matrices, and the piece of it that this rank holds."""

    name: str
    outputs: int
    inputs: int
    rows: slice
    columns: slice


@dataclass(frozen=True, eq=False)
class Projection:
    """Matrices that read the same input, stacked so that they run as one product."""

    parts: tuple[Part, ...]
    matrix: object  # in the backend's own form
    # In its place, if the matrices are quantised in ways that one kernel cannot follow.
    composed: Callable[[Tensor], Tensor] | None = None


Project = Callable[[Tensor, Projection], Tensor]


class Pass(NamedTuple):
    """One pass through a model."""

    ops: Backend[Any]
    batch: Batch
    project: Project  # with the terms of the batch's adapters, if it has any
