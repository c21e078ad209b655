"""A node without clock, threads or I/O: the scheduler, both sides of a fetch, and both roles."""

from array import array
from collections.abc import Collection, Iterable

import numpy as np
from msgspec.structs import replace

from ..decode_node.role import DecodeRole
from ..kvtransfer.holder import Holder
from ..kvtransfer.receiver import Receiver, Wire
from ..kvtransfer.settings import FetchSettings
from ..kvtransfer.store import BlockStore
from ..prefill_node.role import PrefillRole
from ..protocol.cluster import Load, Rates
from ..protocol.generation import Request
from ..protocol.groups import as_blocks, pages_to_run
from ..protocol.hashing import chain_hashes, root_hash
from ..protocol.images import as_seen_by
from ..protocol.messages import (
    Address,
    Cancel,
    Failure,
    Generate,
    Output,
    Pool,
    Prefill,
    Source,
    ToNode,
)
from ..scheduling.pace import Pacer
from ..scheduling.scheduler import Scheduler
from ..scheduling.sequence import Sequence, State
from ..scheduling.settings import SchedulerSettings
from ..scheduling.step import Result, Step
from .duty import Duty
from .rates import RateMeter


class NodeCore:
    def __init__(
        self,
        address: Address,
        limits: SchedulerSettings,
        fetching: FetchSettings,
        wire: Wire,
        assumed_rates: Rates,
        *,
        vocab_size: int,
        max_queued: int,
        tier_blocks: int = 0,
        disk_blocks: int = 0,
        adapters: Collection[str] = (),
        pacer: Pacer | None = None,
    ) -> None:
        self.scheduler = Scheduler(limits, pacer)
        self.store = BlockStore(self.scheduler.pool, tier_blocks, disk_blocks)
        self.holder = Holder(self.store, fetching, self.scheduler.cache.tails)
        self.receiver = Receiver(self.scheduler, wire, fetching)
        self.prefill = PrefillRole(self.scheduler, self.holder, self.receiver)
        self.decode = DecodeRole(self.scheduler, self.receiver)
        self.meter = RateMeter(assumed_rates, limits.stages)
        self.leaving, self.duty = False, Duty()
        self._vocab_size, self._adapters = vocab_size, {"", *adapters}
        self._address, self._limits, self._max_queued = address, limits, max_queued

    @property
    def idle(self) -> bool:
        return not (self.decode.generations.active or self.prefill.jobs or self.holder.pins)

    def handle(self, message: ToNode, now: float) -> None:
        if isinstance(message, Cancel):
            self.decode.cancel(message.key, message.choice)
            self.prefill.cancel(message.key)
            return
        if isinstance(message, Pool):
            self.decode.fail(message.key, Failure("unable", "the node's model only generates"))
            return
        if failure := self._malformed(message):
            self.decode.fail(message.key, failure)
            return
        has_room = not self.leaving and len(self._queued()) < self._max_queued
        if isinstance(message, Prefill):
            source = message.source or self._own_tier(message.tokens, message)
            has_room &= self._can_adapt(message)
            self.prefill.submit(message, source, now, has_room=has_room)
        elif self.leaving:
            self.decode.fail(message.key, Failure("unable", "the node is shutting down"))
        elif not self._can_adapt(message.request):
            self.decode.fail(message.key, Failure("unable", "the node lacks that adapter"))
        elif not has_room and not _is_under_way(message):
            self.decode.fail(message.key, Failure("overloaded", "the node's queue is full"))
        else:
            request = self._without_foreign_stops(message.request)
            source = message.source or self._own_tier(request.prompt, request)
            self.decode.submit(replace(message, request=request), source, now)

    def plan(self, now: float) -> Step | None:
        """The next step. Call it after anything that may have freed blocks or brought work."""
        while True:
            if step := self.scheduler.plan(now):
                self.decode.announce(step)
            before = len(self.prefill.jobs), len(self.receiver.fetches)
            self.update(now)
            # Admission alone can end a job or a fetch, which may leave more to plan.
            if step or before == (len(self.prefill.jobs), len(self.receiver.fetches)):
                return step

    def complete(
        self, sampled: Iterable[Result], seconds: float, now: float, draft_seconds: float = 0
    ) -> None:
        self.meter.record_step(self.scheduler.complete(seconds, draft_seconds), seconds)
        self.decode.accept(sampled)
        self.update(now)

    def update(self, now: float) -> None:
        self.prefill.update(now)
        self.receiver.update(now)

    def tick(self, now: float) -> None:
        """Call it several times within the shortest lease."""
        self.holder.tick(now, starved=self.scheduler.starved)
        self.receiver.tick(now)
        self.meter.age(now)
        self.duty.tick(now)
        while self.receiver.pulls:
            self.meter.record_fetch(*self.receiver.pulls.pop())
        if stuck := self.receiver.stuck_blocks(now):
            usable_tokens = self._limits.tokens_in(self._limits.num_pages - stuck)
            self.prefill.give_up_past(usable_tokens)
            self.decode.give_up_past(usable_tokens)

    def adapter_failed(self, digest: str, failure: Failure) -> None:
        """It could not be loaded, so end all that waits for it."""
        self.scheduler.adapters.failed(digest, broken=failure.kind == "invalid")
        for key, job in list(self.prefill.jobs.items()):
            if job.sequence.adapter == digest and job.sequence.adapter_name:
                self.prefill.cancel(key)
        for key, generation in list(self.decode.generations.active.items()):
            if generation.request.adapter == digest and generation.request.adapter_name:
                self.decode.fail(key, failure)

    def take_outputs(self) -> list[Output]:
        outputs, self.decode.outbox = self.decode.outbox, []
        return outputs

    def load(self) -> Load:
        queued = self._queued()
        prompts = queued + [s for s in self.scheduler.admitted if s.computed + 1 < len(s.tokens)]
        groups = self._limits.groups
        lengths = (self._limits.blocks_for(len(s.tokens)) for s in queued)
        return Load(
            rates=self.meter.rates(),
            sequences=self.decode.generations.num_sequences,
            queued=len(queued),
            queued_tokens=sum(
                max(len(s.tokens) - max(s.computed, s.expected_reuse), 0) for s in prompts
            ),
            active_blocks=as_blocks(groups, self.scheduler.pool.num_active),
            wanted_blocks=as_blocks(groups, sum(pages_to_run(groups, count) for count in lengths)),
            last_priority=self.scheduler.admitted[-1].priority if self.scheduler.admitted else 0,
            leaving=self.leaving,
            role=self.duty.assigned,
            settling=self.duty.settling,
            held_adapters=self.scheduler.adapters.report(),
        )

    def _can_adapt(self, order: Request | Prefill) -> bool:
        on_demand = order.adapter_name and self._limits.adapter_slots
        return bool(order.adapter) if on_demand else order.adapter in self._adapters

    def _queued(self) -> list[Sequence]:
        unreserved = [f.sequence for f in self.receiver.fetches if f.sequence.state is State.NEW]
        compiling = [leader for leader, _ in self.decode.compiling.values()]
        return self.scheduler.waiting + unreserved + compiling

    def _malformed(self, order: Generate | Prefill) -> Failure | None:
        """A router may have a larger vocabulary than this node, during a rollout."""
        if isinstance(order, Prefill):
            prompt, outputs, biased = order.tokens, [], []
        else:
            prompt, outputs = order.request.prompt, list((order.outputs or {}).values())
            biased = list(order.request.sampling.logit_bias)
        if not prompt:
            return Failure("invalid", "prompt is empty", "prompt")
        for param, lists in (("prompt", [prompt, *outputs]), ("logit_bias", [biased])):
            if not all(_are_token_ids(ids, self._vocab_size) for ids in lists):
                problem = f"{param} has a token id outside the model's {self._vocab_size}"
                return Failure("invalid", problem, param)
        return None

    def _without_foreign_stops(self, request: Request) -> Request:
        """A token that the model lacks can end nothing, and masking it would fail the step."""
        stops = frozenset(t for t in request.sampling.stop_token_ids if 0 <= t < self._vocab_size)
        return replace(request, sampling=replace(request.sampling, stop_token_ids=stops))

    def _own_tier(self, tokens: list[int], order: Request | Prefill) -> Source | None:
        """This node as a source, if a tier goes on where its pool stops."""
        if not self.store.tiers:
            return None
        size = self._limits.block_size
        images = as_seen_by(self._limits.tower, order.cache_salt, order.images)
        names = chain_hashes(root_hash(order.cache_salt, order.adapter), tokens, size, images)
        held = next((i for i, name in enumerate(names) if not self.store.holds(name)), len(names))
        # Even with all of them in the pool now: they may be evicted while the request waits.
        return Source(self._address, held * size) if held else None


def _are_token_ids(ids: list[int], vocab_size: int) -> bool:
    """Five times as fast as `min` and `max`, which would hold up a step for a long prompt."""
    try:
        return bool(np.asarray(array("I", ids)).max(initial=0) < vocab_size)
    except OverflowError:
        return False


def _is_under_way(order: Generate) -> bool:
    """A resumed request was admitted once, so overload may delay it but not refuse it."""
    return order.outputs is not None
