"""Continuous batching without phases: each step spends a budget on tokens that lack KV."""

from bisect import bisect_left, insort
from collections import deque
from heapq import merge
from itertools import chain
from operator import attrgetter

from ..cache.grouped import GroupedManager
from ..cache.manager import CacheManager
from .adapters import AdapterSlots
from .images import ImageGate
from .model_drafts import drafter_for
from .pace import Allowance, Pacer
from .sequence import Sequence, State
from .settings import SchedulerSettings
from .step import PENDING, Chunk, SampleRequest, Scoring, Step

_rank = attrgetter("rank")


def _cache_manager(settings: SchedulerSettings) -> CacheManager:
    pool = settings.num_pages, settings.block_size, settings.enable_prefix_caching
    if not settings.groups:
        return CacheManager(*pool)
    return GroupedManager(*pool, settings.groups, settings.chunk_blocks, settings.state_slots)


class Scheduler:
    def __init__(self, settings: SchedulerSettings, pacer: Pacer | None = None) -> None:
        self.settings, self._pacer = settings, pacer
        self.cache = _cache_manager(settings)
        self.pool = self.cache.pool
        self.drafter, self.images = drafter_for(settings, self.cache), ImageGate(settings)
        self.adapters = AdapterSlots(settings.adapter_slots)
        self.waiting: list[Sequence] = []  # both lists have the most important first
        self.admitted: list[Sequence] = []
        self.preemptions = 0
        self.starved = False  # the last plan lacked blocks
        self._in_flight: deque[tuple[Step, list[Sequence]]] = deque()
        self._leaving: set[Sequence] = set()  # their blocks return when their last step is done
        if pacer:
            pacer.watch(self.admitted)

    def add(self, sequence: Sequence) -> None:
        cached = len(self.cache.cached_prefix(sequence)) * self.settings.block_size
        sequence.expected_reuse = max(sequence.expected_reuse, cached)
        self._move(sequence, State.WAITING)

    def fork(self, parent: Sequence, child: Sequence, shared_tokens: int) -> None:
        """Add `child`, whose first `shared_tokens` are `parent`'s, on the same blocks."""
        full_blocks = shared_tokens // self.settings.block_size
        child.inherit_hashes(parent.hashes(self.settings.block_size)[:full_blocks])
        child.arrival, child.admitted_at = parent.arrival, parent.admitted_at
        child.reached = max(child.prompt_len, shared_tokens)  # a prompt is counted once
        if self.cache.share(parent, child, shared_tokens):
            self._move(child, State.RUNNING)
        else:
            self.add(child)

    def remove(self, sequence: Sequence) -> None:
        self._move(sequence, State.DONE)
        self.drafter.forget(sequence)

    def loaded(self, sequence: Sequence, *, keep_blocks: bool) -> None:
        """Compute whatever loading did not bring, in other blocks if these may still be written."""
        sequence.loads, sequence.expected_reuse = False, 0
        if sequence.state is State.NEW:
            self.add(sequence)
        elif sequence.state is State.LOADING:
            self._move(sequence, State.RUNNING if keep_blocks else State.WAITING)

    def plan(self, now: float) -> Step | None:
        """The next step. At most one may be in flight, since `PENDING` names only the last.

        In a pipeline there may be more. A stream then waits until its token has come round.
        """
        is_piped = self.settings.stages > 1
        assert is_piped or len(self._in_flight) <= 1
        if not is_piped and self._in_flight and self.drafter.awaits(*self._in_flight[0]):
            return None
        step, members = Step(), list[Sequence]()
        self.starved = self.images.crowded = False
        self.adapters.plan(chain(self.admitted, self._leaving), self.waiting)
        prompts = []
        # Streams go first, so that no prompt can take the whole budget from them.
        for sequence in self._next_turn() if is_piped else tuple(self.admitted):
            if sequence.state is State.RUNNING:
                if (backlog := sequence.backlog) == 1:
                    self._schedule(sequence, backlog, step, members)
                elif backlog:
                    prompts.append(sequence)
        admitting = not self.starved
        pace = self._pacer.allowance(step) if self._pacer and (prompts or self.waiting) else None
        for sequence in merge(prompts, tuple(self.waiting), key=_rank):
            if self._is_full(step) or self.images.crowded or (pace and pace.is_spent):
                break
            if sequence in self.adapters.blocked:
                continue
            if sequence.state is State.WAITING and admitting:
                prefix = self.cache.cached_prefix(sequence)
                awaited = self.cache.awaited_depths(sequence, prefix)
                if any(self._is_being_computed(sequence, depth) for depth in awaited):
                    continue
                # Nothing overtakes a sequence that lacks room, or a long one could wait for ever.
                admitting = self._admit(sequence, prefix, now)
            if sequence.state is State.RUNNING and sequence not in members and sequence.backlog:
                self._schedule(sequence, sequence.backlog, step, members, pace)
        if not members:
            return None
        may_draft = (is_piped or not self._in_flight) and not self.starved
        self.drafter.extend(step, members, may_draft)
        self._in_flight.append((step, members))
        return step

    def complete(self, seconds: float = 0, draft_seconds: float = 0) -> Step:
        """The oldest step in flight is done. The caller appends the tokens that it sampled."""
        step, members = self._in_flight.popleft()
        self.drafter.record(step, seconds, draft_seconds)
        if self._pacer:
            self._pacer.record(step, seconds)
        for chunk, sequence in zip(step.chunks, members, strict=True):
            sequence.steps_in_flight -= 1
            sequence.pending -= chunk.draw is not None
            self.cache.fill(sequence, chunk.end - chunk.drafts, "computed")
            if not sequence.steps_in_flight and sequence in self._leaving:
                self._leaving.remove(sequence)
                self.cache.release(sequence, finished=sequence.state is State.DONE)
        self.pool.release([source for source, _ in step.copies])
        return step

    def _next_turn(self) -> list[Sequence]:
        """Every prompt, and one stage's share of the streams, so that all stages have some."""
        running = [each for each in self.admitted if each.state is State.RUNNING]
        prompts = [each for each in running if each.backlog > 1]
        ready = [each for each in running if each.backlog == 1 and not each.pending]
        streams = len(ready) + sum(each.pending for each in running)
        return ready[: -(-streams // self.settings.stages)] + prompts

    def _is_full(self, step: Step) -> bool:
        return (
            step.num_tokens >= self.settings.max_num_batched_tokens
            or len(step.chunks) >= self.settings.max_num_seqs
        )

    def _schedule(
        self,
        sequence: Sequence,
        backlog: int,
        step: Step,
        members: list[Sequence],
        pace: Allowance | None = None,
    ) -> None:
        if self._is_full(step):
            return
        start, budget = sequence.planned, self.settings.max_num_batched_tokens - step.num_tokens
        count = backlog if backlog < budget else budget  # `min` costs a tenth of the whole call
        if pace:
            count = min(count, max(pace.tokens(start), self.images.least(sequence)))
        in_prompt = backlog > 1 or (not sequence.pending and sequence.steps_in_flight)
        if in_prompt and not (count := self.cache.fit(sequence, count)):
            return
        if sequence.images and not (count := self.images.fit(sequence, count)):
            return
        if self.cache.must_grow(sequence, start + count):
            if not self._make_room(sequence, start + count):
                return
            step.copies += self.cache.make_writable(sequence, start + count)
        tokens = [PENDING] if sequence.pending else sequence.tokens[start : start + count]
        chunk = Chunk(sequence.id, start, tokens, sequence.blocks, adapter=sequence.adapter)
        chunk.places = self.cache.place(sequence, start + count)
        if sequence.images:  # one with a grid shifts the positions of all that follows it
            chunk.images = tuple(each for each in sequence.images if each.grid or each.end > start)
        if sequence.scores_prompt is not None and not sequence.pending:
            followers = sequence.tokens[start + 1 : start + count + 1]
            chunk.scoring = Scoring(followers, sequence.scores_prompt)
        if (sampling := sequence.sampling) and count == backlog:
            history = sequence.tokens if sampling.follows_output or sampling.penalizes else None
            position = start + count - sequence.prompt_len
            chunk.draw = SampleRequest(
                sampling, sequence.choice, position, history, sequence.prompt_len
            )
            sequence.pending += 1
        sequence.planned += count
        sequence.steps_in_flight += 1
        step.chunks.append(chunk)
        step.num_tokens += count
        members.append(sequence)
        if pace:
            pace.spend(chunk)

    def _make_room(self, sequence: Sequence, end: int) -> bool:
        """Preempt from the least important up. That may be `sequence` itself."""
        while sequence.state is State.RUNNING:
            if self.cache.can_write(sequence, end):
                return True
            if self._blocks_are_returning():
                break
            self._preempt(self.admitted[-1])
        self.starved |= self._blocks_are_returning()
        return False

    def _admit(self, sequence: Sequence, prefix: list[int], now: float) -> bool:
        if sequence.steps_in_flight:
            return False
        while True:
            shortfall = self.cache.shortfall(sequence, prefix)
            if shortfall <= 0 and len(self.admitted) < self.settings.max_num_seqs:
                break
            victims = [other for other in self.admitted if other.priority > sequence.priority]
            helps = victims and sum(map(self.cache.pages_held, victims)) >= shortfall
            if not helps or self._blocks_are_returning():
                self.starved = shortfall > 0
                return False
            self._preempt(victims[-1])
        self.cache.assign(sequence, prefix)
        if sequence.admitted_at is None:
            sequence.admitted_at = now
        self._move(sequence, State.LOADING if sequence.loads else State.RUNNING)
        return True

    def _is_being_computed(self, sequence: Sequence, depth: int) -> bool:
        """Whether a more important sequence is about to cache that block of this one."""
        size = self.settings.block_size
        end = (depth + 1) * size
        if not self.settings.enable_prefix_caching or end > sequence.reusable:
            return False
        name = sequence.hashes(size)[depth]
        return any(
            other.computed < end <= len(other.tokens)
            and other.state is State.RUNNING
            and other.rank < sequence.rank
            and other.hashes(size)[depth] == name
            for other in self.admitted
        )

    def _blocks_are_returning(self) -> bool:
        return bool(self._leaving) or any(step.copies for step, _ in self._in_flight)

    def _preempt(self, sequence: Sequence) -> None:
        self.preemptions += 1
        sequence.preemptions += 1
        self.drafter.forget(sequence)
        sequence.loads, sequence.expected_reuse = False, 0
        self._move(sequence, State.WAITING)

    def _move(self, sequence: Sequence, state: State) -> None:
        source, target = self._list_for(sequence.state), self._list_for(state)
        sequence.state = state
        if source is target:
            return
        if source is not None:
            del source[bisect_left(source, sequence.rank, key=_rank)]
        if target is not None:
            insort(target, sequence, key=_rank)
        if source is self.admitted:
            if sequence.steps_in_flight:
                self._leaving.add(sequence)
            else:
                self.cache.release(sequence, finished=sequence.state is State.DONE)

    def _list_for(self, state: State) -> list[Sequence] | None:
        if state is State.WAITING:
            return self.waiting
        return self.admitted if state in (State.LOADING, State.RUNNING) else None
