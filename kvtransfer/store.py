"""Every named block of a node: in the pool, or saved behind it in host memory or on disk."""

from collections.abc import Iterable, Iterator
from itertools import chain, takewhile

from ..cache.pool import BlockPool
from ..cache.tails import Tails
from ..protocol.hashing import BlockHash
from .tier import Tier


class BlockStore:
    """Block numbers go on from the pool's into the host tier's, and then the disk's."""

    def __init__(self, pool: BlockPool, tier_blocks: int = 0, disk_blocks: int = 0) -> None:
        self.pool = pool
        self.tier = Tier(pool, tier_blocks, pool.num_blocks, eager=False)
        # A restart gives no warning, so the disk cannot wait until an eviction is near.
        self.disk = Tier(pool, disk_blocks, pool.num_blocks + tier_blocks, eager=True)
        self.tiers = [tier for tier in (self.tier, self.disk) if tier.num_blocks]
        self.pools: list[BlockPool] = [pool, *self.tiers]  # the fastest first

    def holds(self, name: BlockHash) -> bool:
        return any(pool.find(name) is not None for pool in self.pools)

    def names(self) -> Iterator[tuple[BlockHash, int]]:
        return chain.from_iterable(pool.names() for pool in self.pools)

    def in_tier(self, block: int) -> bool:
        return block >= self.pool.num_blocks

    def pin_prefix(self, names: Iterable[BlockHash]) -> list[int]:
        blocks = []
        for name in names:
            if (block := self._pin(name)) is None:
                break
            blocks.append(block)
        return blocks

    def pin_resume_point(self, names: list[BlockHash], tails: Tails) -> tuple[list[int], list[int]]:
        """The longest prefix that has its tail, and that tail."""
        if not tails:
            return self.pin_prefix(names), []
        names = list(takewhile(self.holds, names))
        names = names[: tails.resume_depth(names, self.holds)]
        return self.pin_prefix(names), self.pin_prefix(tails.of_prefix(names))

    def unpin(self, blocks: list[int], sent: list[int]) -> None:
        self.pool.release([block for block in blocks if block < self.pool.num_blocks])
        for tier in self.tiers:
            tier.release(tier.own(blocks))
        # Two copies of everything would halve the fleet's cache.
        self.pool.evict_first(sent)

    def _pin(self, name: BlockHash) -> int | None:
        first = 0
        for pool in self.pools:
            if (block := pool.find(name)) is not None:
                pool.retain([block])
                return first + block
            first += pool.num_blocks
        return None
