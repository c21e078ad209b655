"""A recurrent state: live in a slot of its own, and resumable only from a snapshot in the pool."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain

from .group import CacheGroup, Places
from .holding import Holding
from .pool import BlockPool
from .tails import TailNames

SNAPSHOT_EVERY = 256  # tokens of output


@dataclass(slots=True)
class _State:
    snapshot: list[int] = field(default_factory=list)  # the newest, while it may still be read
    snapshot_at: int = 0
    slot: int | None = None  # from its first step on
    stops: list[int] = field(default_factory=list)  # ascending: the snapshots due in its prompt
    reserved: list[int] = field(default_factory=list)  # pages for the last of those
    saving: dict[int, list[int]] = field(default_factory=dict)  # by position, in steps in flight
    drafts: dict[int, int] = field(default_factory=dict)  # slots, by position
    left: list[int] = field(default_factory=list)  # a shared slot that a step still reads


class StateGroup(CacheGroup):
    def __init__(
        self, pool: BlockPool, block_size: int, names: TailNames, named: bool, slots: BlockPool
    ) -> None:
        super().__init__(pool, block_size, names, named)
        self.slots = slots
        self._pages, self._every = names.pages, -(-SNAPSHOT_EVERY // block_size) * block_size
        self._states: dict[Holding, _State] = {}

    def shortfall(self, sequence: Holding, depth: int) -> int:
        reserves = self._last_boundary(sequence) > depth * self._block_size
        return self._unused(self._snapshot(sequence, depth)) + self._pages * reserves

    def assign(self, sequence: Holding, depth: int, shared: int) -> None:
        size, last = self._block_size, self._last_boundary(sequence)
        self._pool.retain(snapshot := self._snapshot(sequence, depth))
        # Where it leaves a prefix that others share, here or on another node.
        forks = {shared * size, sequence.shared_tokens // size * size} if self._is_named else ()
        stops = sorted(stop for stop in {last, *forks} if depth * size < stop <= last)
        self._states[sequence] = _State(snapshot, depth * size, stops=stops)

    def reserve(self, sequence: Holding, depth: int) -> None:
        state = self._states[sequence]
        state.reserved = self._pool.allocate(self._pages) if state.stops else []

    def forks_at(self, parent: Holding, tokens: int) -> int:
        state = self._states[parent]
        if self._is_live_at(parent, tokens):
            return tokens
        return state.snapshot_at if state.snapshot and state.snapshot_at <= tokens else 0

    def share(self, parent: Holding, child: Holding, tokens: int) -> None:
        state = self._states[parent]
        if state.slot is not None and self._is_live_at(parent, tokens):
            self.slots.retain([state.slot])
            self._states[child] = _State(slot=state.slot)
        else:
            self._pool.retain(state.snapshot)
            self._states[child] = _State(state.snapshot, tokens)

    def chunk_end(self, sequence: Holding, start: int, end: int) -> int:
        return min(end, self._next_stop(sequence, start))

    def pages_to_write(self, sequence: Holding, end: int) -> int:
        return 0  # a snapshot is reserved, or else taken only if there is room

    def free_slots(self, sequence: Holding) -> float:
        slot = self._states[sequence].slot
        return self.slots.num_available - (slot is None or not self.slots.is_writable(slot))

    def place(self, sequence: Holding, end: int, drafts: int, places: Places) -> None:
        state = self._states[sequence]
        if drafts:
            state.drafts = dict(enumerate(self.slots.allocate(drafts), end + 1))
            places.writes += state.drafts.values()
            return
        read = state.slot
        if state.slot is None or not self.slots.is_writable(state.slot):
            state.left += [] if read is None else [read]
            (state.slot,) = self.slots.allocate(1)
        if read is None and sequence.planned:
            read, places.load = state.slot, state.snapshot
        places.read, places.writes = -1 if read is None else read, [state.slot]
        if end == self._next_stop(sequence, end - 1):
            if state.reserved and end == state.stops[-1]:
                state.saving[end], state.reserved = state.reserved, []
            elif self._pool.num_available >= self._pages:
                state.saving[end] = self._pool.allocate(self._pages)
            places.save = state.saving.get(end, [])

    def drop_drafts(self, sequence: Holding) -> None:
        state = self._states[sequence]
        self.slots.release(list(state.drafts.values()))
        state.drafts = {}

    def fill(self, sequence: Holding) -> None:
        state, at = self._states[sequence], sequence.computed
        if at in state.drafts and state.slot is not None:
            state.left.append(state.slot)
            state.slot = state.drafts.pop(at)
        if state.left:
            self.slots.release(state.left)
            state.left = []
        if at in state.saving and at <= len(sequence.tokens):  # else it has ended
            self._adopt(sequence, state.saving.pop(at), at)
            if (older := at - self._every) > sequence.prompt_len and at % self._every == 0:
                self._pool.demote(self._snapshot(sequence, older // self._block_size))
        # Until its prompt's other choices have forked.
        elif state.snapshot and at > max(state.snapshot_at, sequence.prompt_len):
            self._pool.release(state.snapshot)
            state.snapshot = []

    def pages_of(self, sequence: Holding, block: int) -> list[int]:
        state = self._states[sequence]
        return state.snapshot if state.snapshot_at == (block + 1) * self._block_size else []

    def landing(self, sequence: Holding, block: int, tokens: int) -> list[int]:
        return self._states[sequence].reserved

    def land(self, sequence: Holding, tokens: int) -> None:
        state = self._states[sequence]
        self._adopt(sequence, state.reserved, tokens)
        has_room = tokens < state.stops[-1] and self._pool.num_available >= self._pages
        state.reserved = self._pool.allocate(self._pages) if has_room else []

    def held(self, sequence: Holding) -> list[int]:
        state = self._states[sequence]
        return list(chain(state.snapshot, state.reserved, *state.saving.values()))

    def holders(self) -> Iterable[Holding]:
        return self._states

    def release(self, sequence: Holding) -> None:
        self._pool.release(self.held(sequence))
        state = self._states.pop(sequence)
        own = [] if state.slot is None else [state.slot]
        self.slots.release([*own, *state.left, *state.drafts.values()])

    def _adopt(self, sequence: Holding, snapshot: list[int], at: int) -> None:
        state, size = self._states[sequence], self._block_size
        self._name(snapshot, [sequence.hashes(size)[at // size - 1]], depth=0)  # never unsampled
        self._pool.release(state.snapshot)
        state.snapshot, state.snapshot_at = snapshot, at

    def _next_stop(self, sequence: Holding, after: int) -> int:
        stops = self._states[sequence].stops
        if stops and after < stops[-1]:
            return next(stop for stop in stops if stop > after)
        if not self._is_named:
            return sys.maxsize
        return (max(after, sequence.prompt_len) // self._every + 1) * self._every

    def _is_live_at(self, sequence: Holding, tokens: int) -> bool:
        is_there = sequence.planned == sequence.computed == tokens
        return is_there and self._states[sequence].slot is not None

    def _snapshot(self, sequence: Holding, depth: int) -> list[int]:
        return self._find([sequence.hashes(self._block_size)[depth - 1]]) if depth else []

    def _last_boundary(self, sequence: Holding) -> int:
        tokens = max(sequence.reusable, len(sequence.tokens) - 1)
        return tokens - tokens % self._block_size
