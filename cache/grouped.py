"""The manager for a model with several cache groups. It asks each of them in turn."""

from collections import Counter
from collections.abc import Iterable

from ..protocol.groups import Groups
from .group import CacheGroup, Copy, Places
from .holding import Holding
from .manager import CacheManager, Origin
from .pool import BlockPool
from .states import StateGroup
from .tails import Tails
from .windows import WindowGroup


class GroupedManager(CacheManager):
    def __init__(
        self,
        num_pages: int,
        block_size: int,
        reuses_prefixes: bool,
        groups: Groups,
        chunk_blocks: int,
        state_slots: int,
    ) -> None:
        super().__init__(num_pages, block_size, reuses_prefixes)
        self.tails = Tails(groups, block_size)
        self.slots, self._kinds = BlockPool(state_slots), [group.kind for group in groups]
        self.pool.companions = self.tails.of_block
        self.groups: list[CacheGroup] = [
            StateGroup(self.pool, block_size, names, reuses_prefixes, self.slots)
            if group.kind == "state"
            else WindowGroup(self.pool, block_size, names, reuses_prefixes, group, chunk_blocks)
            for group, names in zip(groups, self.tails.names, strict=True)
        ]

    def cached_prefix(self, sequence: Holding) -> list[int]:
        blocks = super().cached_prefix(sequence)
        chain = sequence.hashes(self._block_size)[: len(blocks)]
        return blocks[: self.tails.resume_depth(chain, self.pool.holds)]

    def awaited_depths(self, sequence: Holding, prefix: list[int]) -> Iterable[int]:
        """Whoever computes the last shared block again leaves a tail there."""
        shared = len(super().cached_prefix(sequence))
        return range(max(shared - 1, len(prefix)), shared + 1)

    def shortfall(self, sequence: Holding, prefix: list[int]) -> int:
        others = sum(group.shortfall(sequence, len(prefix)) for group in self.groups)
        return super().shortfall(sequence, prefix) + others

    def assign(self, sequence: Holding, prefix: list[int]) -> None:
        shared = len(super().cached_prefix(sequence))
        for group in self.groups:
            group.assign(sequence, len(prefix), shared)
        super().assign(sequence, prefix)
        for group in self.groups:
            group.reserve(sequence, len(prefix))

    def share(self, parent: Holding, child: Holding, tokens: int) -> bool:
        if not parent.blocks or parent.computed < tokens:
            return False
        for group in reversed(self.groups):  # a state may go back, and then windows must too
            tokens = tokens and group.forks_at(parent, tokens)
        if not tokens:
            return False
        for group in self.groups:
            group.share(parent, child, tokens)
        return super().share(parent, child, tokens)

    def fit(self, sequence: Holding, count: int) -> int:
        end = sequence.planned + count
        for group in self.groups:
            end = group.chunk_end(sequence, sequence.planned, end)
        if sequence.steps_in_flight and not self.can_write(sequence, end):
            return 0  # only one chunk is reserved, and the last will free the pages for this
        return end - sequence.planned

    def can_write(self, sequence: Holding, end: int) -> bool:
        has_slot = all(group.free_slots(sequence) >= 0 for group in self.groups)
        return has_slot and super().can_write(sequence, end)

    def must_grow(self, sequence: Holding, end: int) -> bool:
        if not sequence.forked and self._blocks_for(end) == self._blocks_for(sequence.planned):
            return False  # as in most steps of a stream
        return self._pages_to_write(sequence, end) > 0 or not self.can_write(sequence, end)

    def _pages_to_write(self, sequence: Holding, end: int) -> int:
        others = sum(group.pages_to_write(sequence, end) for group in self.groups)
        return super()._pages_to_write(sequence, end) + others

    def make_writable(self, sequence: Holding, end: int) -> list[Copy]:
        copies = super().make_writable(sequence, end)
        for group in self.groups:
            copies += group.make_writable(sequence, end)
        return copies

    def place(self, sequence: Holding, end: int) -> Places:
        places = Places()
        for group in self.groups:
            group.place(sequence, end, 0, places)
        return places

    def add_drafts(self, sequence: Holding, most: int, places: Places | None) -> int:
        assert places
        end = sequence.planned
        for group in self.groups:  # a snapshot is never taken of a draft
            before_stop = group.chunk_end(sequence, end, end + most + 1) - end - 1
            most = int(min(before_stop, group.free_slots(sequence)))
        if drafts := super().add_drafts(sequence, most, places):
            places.spans = []
            for group in self.groups:
                group.place(sequence, end, drafts, places)
        return drafts

    def drop_drafts(self, sequence: Holding) -> None:
        super().drop_drafts(sequence)
        for group in self.groups:
            group.drop_drafts(sequence)

    def fill(self, sequence: Holding, end: int, origin: Origin) -> None:
        if origin == "fetched":
            for group in self.groups:
                group.land(sequence, end)
        super().fill(sequence, end, origin)
        for group in self.groups:
            group.fill(sequence)

    def tail(self, sequence: Holding) -> list[int]:
        walk = self.tails.walk(0, sequence.computed)
        parts = [self.groups[group].pages_of(sequence, block) for group, block in walk]
        return [page for pages in parts for page in pages] if all(parts) else []

    def landing(self, sequence: Holding, tokens: int) -> list[int]:
        walk = self.tails.walk(sequence.computed // self._block_size, tokens)
        return [
            page
            for group, block in walk
            for page in self.groups[group].landing(sequence, block, tokens)
        ]

    def usage(self) -> dict[str, tuple[int, int]]:
        """Pages that only a fetch holds count as the first group's."""
        active, named = Counter[str](), Counter(full=0)
        for kind, group, names in zip(self._kinds, self.groups, self.tails.names, strict=True):
            active[kind] += len(set().union(*map(group.held, group.holders())))
            named[kind] += self.pool.num_children(names.parent)
        active["full"] += self.pool.num_active - active.total()
        named["full"] += self.pool.num_named - named.total()
        return {kind: (active[kind], named[kind]) for kind in named}

    def pages_held(self, sequence: Holding) -> int:
        return len(sequence.blocks) + sum(len(group.held(sequence)) for group in self.groups)

    def release(self, sequence: Holding, *, finished: bool) -> None:
        for group in self.groups:
            group.release(sequence)
        # The next turn resumes where this prompt ends, however long ago that was passed.
        prompt = sequence.hashes(self._block_size)[: (sequence.prompt_len - 1) // self._block_size]
        self.pool.touch(self.pool.find_all(self.tails.of_prefix(prompt)))
        super().release(sequence, finished=finished)
