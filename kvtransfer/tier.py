"""Copies of the pool's blocks in slower memory: which to make, and which to keep. No I/O."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

from ..cache.pool import BlockPool
from ..protocol.hashing import BlockHash

_SCANNED_PER_CALL = 1024  # blocks, on average: the node's event loop looks after every step


@dataclass
class Save:
    """A copy into a tier. It pins nothing in the pool, so it can never hold up a step."""

    name: BlockHash
    depth: int
    source: int
    target: int


class Tier(BlockPool):
    """In the node's numbering, and so in a `Save`, its blocks begin at `first`."""

    def __init__(self, pool: BlockPool, num_blocks: int, first: int, *, eager: bool) -> None:
        """An eager tier saves every block at once, even if it is too small to hold them all."""
        super().__init__(num_blocks)
        self.first, self._pool, self._eager = first, pool, eager
        self._is_roomy = num_blocks // 2 >= pool.num_blocks
        self._unsaved: dict[int, tuple[BlockHash, int]] = {}
        self._saving: set[BlockHash] = set()
        self._spoilt: set[int] = set()  # but still pinned
        self._calls_to_skip = 0
        if num_blocks:
            pool.watchers.append(self._pool_changed)
            self.watchers.append(self._changed)

    @property
    def is_behind(self) -> bool:
        return bool(self._unsaved or self._saving)

    def own(self, blocks: Iterable[int]) -> list[int]:
        """Those of the node's blocks that are here, in this tier's numbering."""
        return [own for block in blocks if 0 <= (own := block - self.first) < self.num_blocks]

    def restore(self, found: Iterable[tuple[int, BlockHash, int]]) -> None:
        """Into an empty tier: blocks with their names and depths, the last to be evicted first."""
        everything, named = self.allocate(self.num_blocks), []
        for block, name, depth in found:
            if self.name(block, name, depth) == block:
                named.append(block)
        self.release(named)
        self.release(sorted(set(everything) - set(named)))

    def spoil(self, block: int) -> None:
        """Its bytes are lost. It goes as soon as nothing pins it."""
        if self.references(block):
            self._spoilt.add(block)
        elif block in self._cached:
            name, depth, _ = self._names[block]
            self._cached.move_to_end(block, last=False)
            self._empty.append(self._evict())
            self._save_again(name, depth)

    def release(self, blocks: Sequence[int]) -> None:
        super().release(blocks)
        for block in self._spoilt.intersection(blocks):
            self._spoilt.remove(block)
            self.spoil(block)

    def begin_saves(self, limit: int) -> list[Save]:
        """Blocks to copy before the pool evicts them. Duplicates take at most half the tier."""
        if self._calls_to_skip:
            self._calls_to_skip -= 1
            return []
        window = self.num_blocks // 2
        due: Iterable[int] = self._unsaved
        if scans := bool(self._unsaved) and not (self._is_roomy or self._eager):
            due = (block for block in self._pool.next_evictions(window) if block in self._unsaved)
        sources = list(islice(due, min(limit, self.num_available)))
        if scans and not sources:
            self._calls_to_skip = window // _SCANNED_PER_CALL
        saves = []
        for source, target in zip(sources, self.allocate(len(sources)), strict=True):
            name, depth = self._unsaved.pop(source)
            self._saving.add(name)
            saves.append(Save(name, depth, source, target + self.first))
        return saves

    def end_saves(self, saves: list[Save], *, copied: bool = True) -> list[Save]:
        """Returns those that are kept. The copy of a block that was evicted meanwhile is torn."""
        kept = [save for save in saves if copied and save.name in self._saving]
        for save in kept:
            self.name(save.target - self.first, save.name, save.depth)
        self._saving.clear()
        self.release([save.target - self.first for save in saves])
        return kept

    def _pool_changed(self, name: BlockHash, depth: int, block: int, present: bool) -> None:
        saved = self.find(name)
        if present:
            if saved is None:
                self._unsaved[block] = name, depth
            return
        self._unsaved.pop(block, None)
        self._saving.discard(name)
        if saved is not None:  # its time in the tier starts now
            self.retain([saved])
            self.release([saved])

    def _changed(self, name: BlockHash, depth: int, _: int, present: bool) -> None:
        if not present and (self._is_roomy or not self._eager):  # else saving would never end
            self._save_again(name, depth)

    def _save_again(self, name: BlockHash, depth: int) -> None:
        if (block := self._pool.find(name)) is not None:
            self._unsaved[block] = name, depth
