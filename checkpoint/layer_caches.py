"""What a layer keeps from one step to the next. Heads are the whole model's."""

import math

from msgspec import Struct


class Attended(Struct, frozen=True):
    """Values for each token."""

    heads: int
    dim: int
    window: int | None = None
    planes: int = 2  # keys and values, or 1 for a latent
    index_dim: int = 0  # of an indexer's keys

    @property
    def is_plain(self) -> bool:
        return self.planes == 2 and not self.index_dim

    @property
    def head_values(self) -> int:
        return self.planes * self.dim + self.index_dim


class Recurrent(Struct, frozen=True):
    """Float32 tensors for each sequence. A model's recurrent layers all have as many heads."""

    heads: int
    shapes: tuple[tuple[int, ...], ...]  # for one head

    @property
    def head_values(self) -> int:
        return sum(map(math.prod, self.shapes))


class Borrowed(Struct, frozen=True):
    """It reads what an earlier layer has stored."""

    layer: int


LayerCache = Attended | Recurrent | Borrowed | None
