"""The taking side of a fetch: reserving, pulling and quarantine. No clock or I/O.

A reservation is the sequence's own admission: it holds all its blocks, or none. However a fetch
ends, the scheduler computes what did not arrive. With several cache groups, the blocks are of use
only once all of their tail has followed them.
"""

from collections import Counter
from dataclasses import dataclass, field
from itertools import count
from typing import Protocol

from ..protocol.groups import pages_a_block
from ..protocol.hashing import BlockHash, prefix_names
from ..protocol.messages import Source
from ..protocol.transfer import Offer
from ..scheduling.scheduler import Scheduler
from ..scheduling.sequence import Sequence, State
from .settings import FetchSettings


@dataclass(eq=False)
class Fetch:
    id: int
    sequence: Sequence
    source: Source
    heard_at: float
    handoff: bool  # the holder computed these blocks for this very request: they are no cache hit
    names: list[BlockHash] = field(default_factory=list)  # empty until the connection is opened
    first: int = 0  # the place of names[0] among the sequence's blocks
    offer: Offer | None = None
    prefilled: range = range(0)  # the tokens that the holder has computed for this hand-off
    early: int = 0  # blocks that have arrived, and wait for their tail
    landing: list[int] = field(default_factory=list)  # the pages that still wait for that tail
    kinds: list[int] = field(default_factory=list)  # of those
    writing: list[int] = field(default_factory=list)
    revocable: bool = True
    pulled_at: float = 0.0
    ended: bool = False


class Wire(Protocol):
    """The receiver's connections. What happens on them comes back as calls to `Receiver`."""

    def open(self, fetch: Fetch) -> None: ...

    def is_revocable(self, fetch: Fetch) -> bool:
        """Whether a write by the best transport that the holder offers can be called off."""

    def pull(self, fetch: Fetch, start: int) -> None:
        """Ask for blocks to be written to `fetch.writing`, revocably if `fetch.revocable`."""

    def close(self, fetch: Fetch) -> None:
        """If `fetch.writing`, call `Receiver.settled` once nothing can land there any more."""


class Receiver:
    def __init__(self, scheduler: Scheduler, wire: Wire, settings: FetchSettings) -> None:
        self.fetches: dict[Fetch, None] = {}
        self.quarantine: dict[Fetch, None] = {}  # ended, but a write may still reach their blocks
        self.outcomes: Counter[str] = Counter()
        self.discarded_tokens = 0  # computed by a prefill node, and then not handed over
        self.pulls: list[tuple[float, float]] = []  # tokens and seconds, for whoever measures rates
        self._scheduler, self._wire, self._settings = scheduler, wire, settings
        self._block_size = scheduler.settings.block_size
        self._cache, self._ids = scheduler.cache, count()

    @property
    def quarantined_blocks(self) -> int:
        return sum(len(fetch.writing) for fetch in self.quarantine)

    def stuck_blocks(self, now: float) -> int:
        """Quarantined for so long that no one should wait for them."""
        since = now - self._settings.lease_s
        return sum(len(fetch.writing) for fetch in self.quarantine if fetch.pulled_at < since)

    def schedule(self, sequence: Sequence, source: Source | None, now: float) -> None:
        """Give `sequence` to the scheduler, with as much KV from `source` as can be had."""
        if source is None or not (tokens := self._cache.tails.handed_over(sequence.reusable)):
            self._scheduler.add(sequence)
            return
        sequence.loads, sequence.expected_reuse = True, source.tokens
        fetch = Fetch(next(self._ids), sequence, source, now, handoff=source.job is not None)
        self.fetches[fetch] = None
        if source.job is None:
            self._scheduler.add(sequence)
        else:  # reserving before the job has started could leave two nodes waiting for each other
            size = self._block_size
            full = sequence.hashes(size)[: tokens // size]
            parent, first = full[-1] if full else sequence.root, len(full) * size
            rest = sequence.tokens[first:tokens]
            fetch.names = full + prefix_names(parent, rest, size, sequence.images, first)
            self._wire.open(fetch)

    def update(self, now: float) -> None:
        """Act on what the scheduler has done: admitted, preempted or removed."""
        for fetch in list(self.fetches):
            self._advance(fetch, now)

    def tick(self, now: float) -> None:
        for fetch in list(self.fetches):
            if fetch.names and now - fetch.heard_at > self._settings.silence_s:
                self._end(fetch, "timeout")

    def offered(self, fetch: Fetch, offer: Offer, now: float) -> None:
        if fetch.ended:
            return
        fetch.offer, fetch.heard_at = offer, now
        if fetch.source.job:
            end = min(offer.blocks * self._block_size, fetch.source.tokens)
            fetch.prefilled = range(offer.cached_tokens, end)
        if offer.started and fetch.sequence.state is State.NEW:
            self._scheduler.add(fetch.sequence)
        self._advance(fetch, now)

    def written(self, fetch: Fetch, intact: bool, now: float) -> None:
        if fetch.ended or not fetch.writing:
            return
        sequence, blocks, fetch.writing = fetch.sequence, fetch.writing, []
        self._scheduler.pool.release(blocks)
        fetch.heard_at = now
        if not intact:
            self._end(fetch, "damaged")
            return
        if sequence.state is State.LOADING:
            tokens = len(blocks) * self._block_size / pages_a_block(self._scheduler.settings.groups)
            self.pulls.append((tokens, now - fetch.pulled_at))
            sequence.transfer_s = now - fetch.pulled_at
            if was_tail := bool(fetch.landing):
                del fetch.landing[: len(blocks)], fetch.kinds[: len(blocks)]
            else:
                fetch.early += len(blocks)
            if not self._cache.tails or (was_tail and not fetch.landing):
                self._use_arrivals(fetch)
        self._advance(fetch, now)

    def _use_arrivals(self, fetch: Fetch) -> None:
        sequence, end = fetch.sequence, self._arrived_tokens(fetch)
        self._cache.fill(sequence, end, "fetched")
        hit, fetch.early = end, 0
        if fetch.handoff:
            hit = min(end, fetch.offer.cached_tokens if fetch.offer else 0)
        sequence.cached_tokens = max(sequence.cached_tokens, min(hit, sequence.prompt_len))

    def _arrived_tokens(self, fetch: Fetch) -> int:
        sequence = fetch.sequence
        return min(sequence.computed + fetch.early * self._block_size, sequence.reusable)

    def broken(self, fetch: Fetch, now: float) -> None:
        """The connection is lost."""
        if fetch.ended:
            return
        if fetch.source.job is None or fetch.sequence.state is not State.WAITING:
            self._end(fetch, "broken")
            return
        # The job's lease ran out while we waited for room, but its blocks may well stay cached.
        self._close(fetch, "expired")
        cache = Source(fetch.source.holder, fetch.source.tokens)
        retry = Fetch(next(self._ids), fetch.sequence, cache, now, handoff=True)
        retry.prefilled, self.fetches[retry] = fetch.prefilled, None

    def settled(self, fetch: Fetch) -> None:
        del self.quarantine[fetch]
        self._scheduler.pool.release(fetch.writing)

    def _advance(self, fetch: Fetch, now: float) -> None:
        sequence = fetch.sequence
        if sequence.state is State.DONE or sequence.preemptions:
            self._end(fetch, "cancelled")
            return
        if sequence.state is not State.LOADING or fetch.writing:
            return
        have = -(-sequence.computed // self._block_size) + fetch.early
        if not fetch.names:
            missing = sequence.hashes(self._block_size)[
                have : sequence.reusable // self._block_size
            ]
            if missing and fetch.source.tokens > sequence.computed:
                fetch.names, fetch.first, fetch.heard_at = missing, have, now
                self._wire.open(fetch)
        start, offer = have - fetch.first, fetch.offer
        if start >= len(fetch.names) and not fetch.early:
            self._end(fetch, "complete")
        elif offer is None:
            return
        elif offer.final and self._cache.tails and not offer.tail:
            self._end(fetch, "short" if fetch.source.job else "complete")
        elif (ready := min(offer.blocks, len(fetch.names)) - start) > 0:
            self._pull(fetch, start, sequence.blocks[have : have + ready], now)
        elif offer.final and fetch.early:
            if not fetch.landing:
                held, tokens = sequence.computed // self._block_size, self._arrived_tokens(fetch)
                fetch.landing = self._cache.landing(sequence, tokens)
                fetch.kinds = self._cache.tails.kinds(held, tokens)
            if start == offer.blocks and 0 < len(fetch.landing) <= offer.tail:
                self._pull(fetch, start + offer.tail - len(fetch.landing), fetch.landing, now)
            else:
                self._end(fetch, "short")
        elif offer.final:
            self._end(fetch, "short" if fetch.source.job else "complete")

    def _pull(self, fetch: Fetch, start: int, targets: list[int], now: float) -> None:
        blocks = min(len(targets), self._settings.max_pull_blocks)
        pool = self._scheduler.pool
        fetch.revocable = self._wire.is_revocable(fetch)
        if not fetch.revocable:
            at_risk = (f for f in (*self.fetches, *self.quarantine) if not f.revocable)
            cap = max(int(pool.num_blocks * self._settings.max_unrevocable_share), 1)
            room = cap - sum(len(other.writing) for other in at_risk)
            fetch.revocable, blocks = room <= 0, min(blocks, room) if room > 0 else blocks
        fetch.writing, fetch.pulled_at = targets[:blocks], now
        pool.retain(fetch.writing)  # the write's own reference, which outlives the sequence's
        self._wire.pull(fetch, start)

    def _end(self, fetch: Fetch, outcome: str) -> None:
        self._close(fetch, outcome)
        if fetch.sequence.state is not State.DONE:
            arrived = max(fetch.sequence.computed, fetch.prefilled.start)
            self.discarded_tokens += max(fetch.prefilled.stop - arrived, 0)
        fetch.sequence.cached_elsewhere = fetch.source.keeps and outcome == "complete"
        self._scheduler.loaded(fetch.sequence, keep_blocks=not fetch.writing)

    def _close(self, fetch: Fetch, outcome: str) -> None:
        fetch.ended = True
        del self.fetches[fetch]
        if fetch.writing:
            self.quarantine[fetch] = None
        if fetch.names:
            self.outcomes[outcome] += 1
            self._wire.close(fetch)
