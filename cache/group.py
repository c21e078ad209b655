"""What the manager asks of each cache group beyond the first."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from msgspec import Struct

from ..protocol.hashing import BlockHash
from .holding import Holding
from .pool import BlockPool
from .tails import TailNames

Copy = tuple[int, int]  # from one page to another
_UNINDEXED = 2**30  # a depth that the index does not sample


class Places(Struct):
    """Where one chunk finds those groups."""

    # Of each with tokens: its first block, and its pages as int32. A stream has thousands, which
    # every rank gets in every step.
    spans: list[tuple[int, bytes]] = []
    read: int = -1  # the slot of the state before the chunk; negative at a sequence's start
    writes: list[int] = []  # the slots for the state after its last token, and after each draft
    load: list[int] = []  # a snapshot to copy to `read` before the step
    save: list[int] = []  # pages for a snapshot of `writes[0]` after it


class CacheGroup(ABC):
    """It keeps its own record of each sequence, from `assign` or `share` until `release`."""

    def __init__(self, pool: BlockPool, block_size: int, names: TailNames, named: bool) -> None:
        self._pool, self._block_size = pool, block_size
        self._names, self._is_named = names, named

    @abstractmethod
    def shortfall(self, sequence: Holding, depth: int) -> int:
        """The available pages that `assign` and `reserve` would take."""

    @abstractmethod
    def assign(self, sequence: Holding, depth: int, shared: int) -> None:
        """It resumes after `depth` blocks, though the first group has `shared` of them."""

    @abstractmethod
    def reserve(self, sequence: Holding, depth: int) -> None:
        """Take new pages, now that none which it resumes from can be evicted for them."""

    @abstractmethod
    def forks_at(self, parent: Holding, tokens: int) -> int:
        """The most tokens, up to `tokens`, that `share` can give a child."""

    @abstractmethod
    def share(self, parent: Holding, child: Holding, tokens: int) -> None: ...

    def chunk_end(self, sequence: Holding, start: int, end: int) -> int:
        """Where a chunk must stop that would otherwise run from `start` to `end`."""
        return end

    @abstractmethod
    def pages_to_write(self, sequence: Holding, end: int) -> int: ...

    def free_slots(self, sequence: Holding) -> float:
        """How many more states there would be room for, once `place` has taken this one's."""
        return float("inf")

    def make_writable(self, sequence: Holding, end: int) -> list[Copy]:
        return []

    @abstractmethod
    def place(self, sequence: Holding, end: int, drafts: int, places: Places) -> None:
        """Fill in its part, for a chunk that ends at `end`. Again if `drafts` are then added."""

    @abstractmethod
    def drop_drafts(self, sequence: Holding) -> None: ...

    @abstractmethod
    def fill(self, sequence: Holding) -> None:
        """`sequence.computed` has grown."""

    @abstractmethod
    def pages_of(self, sequence: Holding, block: int) -> Sequence[int]:
        """Its part in a tail that is to be sent. Empty if it is not held."""

    @abstractmethod
    def landing(self, sequence: Holding, block: int, tokens: int) -> Sequence[int]:
        """Reserved pages for that block of the tail at `tokens`, which is to be fetched."""

    @abstractmethod
    def land(self, sequence: Holding, tokens: int) -> None:
        """All of that tail has arrived, and `sequence.computed` is about to jump there."""

    @abstractmethod
    def held(self, sequence: Holding) -> Sequence[int]: ...

    @abstractmethod
    def holders(self) -> Iterable[Holding]: ...

    @abstractmethod
    def release(self, sequence: Holding) -> None: ...

    def _find(self, blocks: list[BlockHash]) -> list[int]:
        return self._pool.find_prefix(self._names(blocks))

    def _name(self, pages: Sequence[int], blocks: list[BlockHash], depth: int) -> None:
        """The index hears of one page a block, from `depth` on: that stands for the tail."""
        if self._is_named and blocks:
            names, depths = self._names, [_UNINDEXED] * len(pages)
            if names.are_indexed:
                depths[:: names.pages] = range(depth, depth + len(blocks))
            self._pool.name_all(pages, list(names(blocks)), depths, names.parent)

    def _unused(self, pages: list[int]) -> int:
        return list(map(self._pool.references, pages)).count(0)
