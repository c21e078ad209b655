"""Every named block of a node: in the pool, or saved in the host-memory tier behind it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

from ..cache.pool import BlockPool
from ..protocol.hashing import BlockHash

_SCANNED_PER_CALL = 1024  # blocks, on average: the node's event loop looks after every step


@dataclass
class Save:
    """A copy into the tier. It pins nothing in the pool, so it can never hold up a step."""

    name: BlockHash
    depth: int
    source: int
    target: int


class BlockStore:
    """Block numbers go on from the pool's into the tier's."""

    def __init__(self, pool: BlockPool, tier_blocks: int = 0) -> None:
        self.pool, self.tier = pool, BlockPool(tier_blocks)
        self._unsaved: dict[int, tuple[BlockHash, int]] = {}
        self._saving: set[BlockHash] = set()
        self._calls_to_skip = 0
        if tier_blocks:
            pool.watchers.append(self._pool_changed)
            self.tier.watchers.append(self._tier_changed)

    def holds(self, name: BlockHash) -> bool:
        return self.pool.find(name) is not None or self.tier.find(name) is not None

    def names(self) -> Iterator[tuple[BlockHash, int]]:
        return chain(self.pool.names(), self.tier.names())

    def in_tier(self, block: int) -> bool:
        return block >= self.pool.num_blocks

    def pin_prefix(self, names: Iterable[BlockHash]) -> list[int]:
        blocks = []
        for name in names:
            if (block := self.pool.find(name)) is not None:
                self.pool.retain([block])
            elif (block := self.tier.find(name)) is not None:
                self.tier.retain([block])
                block += self.pool.num_blocks
            else:
                break
            blocks.append(block)
        return blocks

    def unpin(self, blocks: list[int], sent: list[int]) -> None:
        first = self.pool.num_blocks
        self.pool.release([block for block in blocks if block < first])
        self.tier.release([block - first for block in blocks if block >= first])
        # Two copies of everything would halve the fleet's cache.
        self.pool.evict_first(sent)

    def begin_saves(self, limit: int) -> list[Save]:
        """Blocks to copy before the pool evicts them. Duplicates take at most half the tier."""
        if self._calls_to_skip:
            self._calls_to_skip -= 1
            return []
        window = self.tier.num_blocks // 2
        due: Iterable[int] = self._unsaved
        if scans := bool(self._unsaved) and window < self.pool.num_blocks:
            due = (block for block in self.pool.next_evictions(window) if block in self._unsaved)
        sources = list(islice(due, min(limit, self.tier.num_available)))
        if scans and not sources:
            self._calls_to_skip = window // _SCANNED_PER_CALL
        saves = []
        for source, target in zip(sources, self.tier.allocate(len(sources)), strict=True):
            name, depth = self._unsaved.pop(source)
            self._saving.add(name)
            saves.append(Save(name, depth, source, target + self.pool.num_blocks))
        return saves

    def end_saves(self, saves: list[Save]) -> None:
        targets = [save.target - self.pool.num_blocks for save in saves]
        for save, target in zip(saves, targets, strict=True):
            if save.name in self._saving:  # else it was evicted meanwhile, and the copy is torn
                self.tier.name(target, save.name, save.depth)
        self._saving.clear()
        self.tier.release(targets)

    def _pool_changed(self, name: BlockHash, depth: int, block: int, present: bool) -> None:
        saved = self.tier.find(name)
        if present:
            if saved is None:
                self._unsaved[block] = name, depth
            return
        self._unsaved.pop(block, None)
        self._saving.discard(name)
        if saved is not None:  # its time in the tier starts now
            self.tier.retain([saved])
            self.tier.release([saved])

    def _tier_changed(self, name: BlockHash, depth: int, _: int, present: bool) -> None:
        if not present and (block := self.pool.find(name)) is not None:
            self._unsaved[block] = name, depth
