"""Each sequence's blocks: taking them from the pool, sharing, naming and returning them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from .group import Copy, Places
from .holding import Holding
from .pool import BlockPool
from .tails import Tails

Origin = Literal["computed", "local", "fetched"]


@dataclass
class TokenCounts:
    prompt: dict[Origin, int] = field(
        default_factory=lambda: {"computed": 0, "local": 0, "fetched": 0}
    )
    recomputed: int = 0  # after a preemption


class CacheManager:
    """For one cache group, in which a page is a block. `GroupedManager` adds the others."""

    def __init__(self, num_blocks: int, block_size: int, reuses_prefixes: bool = True) -> None:
        self.pool = BlockPool(num_blocks)
        self.counts, self.tails = TokenCounts(), Tails((), block_size)
        self.slots = BlockPool(0)  # of live recurrent states
        self._block_size, self._reuses_prefixes = block_size, reuses_prefixes

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_size)

    def cached_prefix(self, sequence: Holding) -> list[int]:
        if not self._reuses_prefixes:
            return []
        hashes = sequence.hashes(self._block_size)
        return self.pool.find_prefix(hashes[: sequence.reusable // self._block_size])

    def awaited_depths(self, sequence: Holding, prefix: list[int]) -> Iterable[int]:
        """The blocks that would lengthen `prefix`, if another sequence computed them first."""
        return (len(prefix),)

    def shortfall(self, sequence: Holding, prefix: list[int]) -> int:
        """How many more blocks the pool needs before `assign` can succeed."""
        shared = sum(self.pool.references(block) > 0 for block in prefix)
        return self._blocks_for(len(sequence.tokens)) - shared - self.pool.num_available

    def assign(self, sequence: Holding, prefix: list[int]) -> None:
        """Give it a block for every known token, so that a prompt once begun can be finished."""
        self.pool.retain(prefix)
        missing = self._blocks_for(len(sequence.tokens)) - len(prefix)
        sequence.blocks = prefix + self.pool.allocate(missing)
        sequence.named_blocks = len(prefix)
        self.fill(sequence, len(prefix) * self._block_size, "local")

    def share(self, parent: Holding, child: Holding, tokens: int) -> bool:
        """Let `child` read the KV of `parent`'s first `tokens`. Whoever writes next, copies."""
        if parent.computed < tokens:
            return False
        child.blocks = parent.blocks[: self._blocks_for(tokens)]
        self.pool.retain(child.blocks)
        parent.forked = child.forked = True
        child.planned = child.computed = tokens
        child.named_blocks = min(parent.named_blocks, tokens // self._block_size)
        return True

    def fit(self, sequence: Holding, count: int) -> int:
        """How many of its next `count` tokens may be one chunk."""
        return count

    def must_grow(self, sequence: Holding, end: int) -> bool:
        """Whether it lacks anything to compute up to `end`."""
        return end > len(sequence.blocks) * self._block_size or self._must_copy(sequence)

    def can_write(self, sequence: Holding, end: int) -> bool:
        """Whether there is room for what it lacks."""
        return self._pages_to_write(sequence, end) <= self.pool.num_available

    def _pages_to_write(self, sequence: Holding, end: int) -> int:
        return max(self._blocks_for(end) - len(sequence.blocks), 0) + self._must_copy(sequence)

    def make_writable(self, sequence: Holding, end: int) -> list[Copy]:
        """Own the blocks up to `end`. The caller makes the copies, and frees their sources."""
        copies = []
        if self._must_copy(sequence):
            index, (own,) = sequence.planned // self._block_size, self.pool.allocate(1)
            copies.append((sequence.blocks[index], own))
            sequence.blocks = [*sequence.blocks[:index], own, *sequence.blocks[index + 1 :]]
        if (missing := self._blocks_for(end) - len(sequence.blocks)) > 0:
            sequence.blocks = sequence.blocks + self.pool.allocate(missing)
        return copies

    def place(self, sequence: Holding, end: int) -> Places | None:
        """For the chunk that is being planned, which ends at `end`."""
        return None

    def add_drafts(self, sequence: Holding, most: int, places: Places | None) -> int:
        """Make room for guesses after its planned chunk, if there is any to spare. How many."""
        if most <= 0 or not self.can_write(sequence, sequence.planned + most):
            return 0
        self.make_writable(sequence, sequence.planned + most)
        return most

    def drop_drafts(self, sequence: Holding) -> None:
        kept = self._blocks_for(len(sequence.tokens))
        self.pool.release(sequence.blocks[kept:])
        sequence.blocks = sequence.blocks[:kept]

    def tail(self, sequence: Holding) -> list[int]:
        """The pages that a receiver needs beside its computed blocks. Empty if any is missing."""
        return []

    def landing(self, sequence: Holding, tokens: int) -> list[int]:
        """Pages for what it lacks of the tail at `tokens`. Once they are written, `fill` it."""
        return []

    def usage(self) -> dict[str, tuple[int, int]]:
        """By kind of group: the pages in use, and those that a later prompt can find."""
        return {"full": (self.pool.num_active, self.pool.num_named)}

    def pages_held(self, sequence: Holding) -> int:
        return len(sequence.blocks)

    def _must_copy(self, sequence: Holding) -> bool:
        if not sequence.forked:  # asking the pool would miss the processor's cache several times
            return False
        at, size = sequence.planned, self._block_size
        return at % size > 0 and not self.pool.is_writable(sequence.blocks[at // size])

    def fill(self, sequence: Holding, end: int, origin: Origin) -> None:
        """Record that its first `end` tokens have finished KV."""
        if origin == "computed" and sequence.preemptions:
            self.counts.recomputed += max(min(end, sequence.reached) - sequence.computed, 0)
        if (first_time := min(end, sequence.prompt_len) - sequence.reached) > 0:
            self.counts.prompt[origin] += first_time
            if origin == "local":
                sequence.cached_tokens += first_time
        sequence.computed = end
        sequence.planned = max(sequence.planned, end)
        sequence.reached = max(sequence.reached, end)
        if end >= (sequence.named_blocks + 1) * self._block_size:
            self._name_full_blocks(sequence)

    def _name_full_blocks(self, sequence: Holding) -> None:
        if not self._reuses_prefixes:
            return
        hashes = sequence.hashes(self._block_size)
        full = min(sequence.computed // self._block_size, len(hashes))
        prompt_blocks = sequence.prompt_len // self._block_size
        blocks = sequence.blocks
        for depth in range(sequence.named_blocks, full):
            # A reply that the next turn words differently is a dead end: it must keep no prefix.
            parent = hashes[depth - 1] if 0 < depth < prompt_blocks else b""
            own = blocks[depth]
            twin = self.pool.name(own, hashes[depth], depth, parent)
            if twin != own and not sequence.steps_in_flight:
                self.pool.retain([twin])
                self.pool.release([own])
                blocks = blocks.copy() if blocks is sequence.blocks else blocks
                blocks[depth] = twin
        sequence.blocks, sequence.named_blocks = blocks, full

    def release(self, sequence: Holding, *, finished: bool) -> None:
        self.pool.release(sequence.blocks)
        if sequence.cached_elsewhere and finished:
            self.pool.evict_first(sequence.blocks)
        sequence.blocks = []
        sequence.planned = sequence.computed = sequence.named_blocks = 0
