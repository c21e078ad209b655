"""The giving side of a fetch: what is pinned, for whom, and until when. No clock or I/O."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from ..cache.tails import Tails
from ..protocol.hashing import BlockHash
from ..protocol.transfer import Offer, Want
from .settings import FetchSettings
from .store import BlockStore


class Channel(Protocol):
    """The way to one receiver."""

    def offer(self, pin: "PinnedPrefix") -> None: ...

    def close(self) -> None: ...


@dataclass(eq=False)
class PinnedPrefix:
    """Blocks pinned for one fetch."""

    progress_at: float
    job: str | None = None
    last_name: BlockHash | None = None  # which stands for all the names; None until the job comes
    channel: Channel | None = None
    blocks: list[int] = field(default_factory=list)
    tail: int = 0  # this many of the last are pages of the other cache groups
    sent: int = 0  # the receiver has this many of them, from the first
    keeps: bool = False  # and this node's copy is the one to stay cached
    writing: list[int] = field(default_factory=list)
    cached_tokens: int = 0
    started: bool = False
    final: bool = False
    ended: bool = False
    wanted_name: BlockHash | None = None

    def offer(
        self, transports: tuple[str, ...] = (), ranks: int = 1, stages: tuple[int, ...] = ()
    ) -> Offer:
        blocks, state = len(self.blocks) - self.tail, (self.started, self.final, self.cached_tokens)
        return Offer(blocks, *state, transports, ranks, self.tail, stages)


class Holder:
    def __init__(self, store: BlockStore, settings: FetchSettings, tails: Tails) -> None:
        self.pins: dict[PinnedPrefix, None] = {}
        self._store, self._settings, self._tails = store, settings, tails
        self._jobs: dict[str, PinnedPrefix] = {}  # a job and its receiver come in either order

    def open(self, job: str, last_name: BlockHash, now: float) -> PinnedPrefix:
        """A prefill job will put blocks in this supply."""
        pin = self._supply_of(job, now)
        pin.last_name = last_name
        self._announce(pin)
        return pin

    def extend(
        self,
        pin: PinnedPrefix,
        blocks: list[int],
        cached_tokens: int,
        now: float,
        *,
        final: bool,
        tail: Sequence[int] = (),
    ) -> None:
        """The job has started, and `blocks` follow those that it has already finished."""
        if not pin.ended and (blocks or final or not pin.started):
            self._store.pool.retain(pages := [*blocks, *tail])
            pin.blocks += pages
            pin.tail = len(tail)
            pin.started, pin.final, pin.cached_tokens = True, final, cached_tokens
            pin.progress_at = now
            self._announce(pin)

    def want(self, want: Want, channel: Channel, now: float) -> PinnedPrefix:
        if want.job is None:
            blocks, tail = self._store.pin_resume_point(want.names, self._tails)
            pin = PinnedPrefix(now, blocks=blocks + tail, tail=len(tail), started=True, final=True)
            self.pins[pin] = None
        else:
            pin = self._supply_of(want.job, now)
            if pin.channel is not None:  # a job has one receiver
                channel.close()
                return PinnedPrefix(now, ended=True)
            pin.wanted_name = want.names[-1] if want.names else b""
        pin.channel = channel
        self._announce(pin)
        return pin

    def begin_write(
        self, pin: PinnedPrefix, start: int, count: int, now: float
    ) -> list[int] | None:
        """The blocks to write, or None if they are not on offer."""
        if pin.ended or pin.writing or not 0 < count <= len(pin.blocks) - start:
            return None
        pin.writing, pin.progress_at = pin.blocks[start : start + count], now
        return pin.writing

    def end_write(self, pin: PinnedPrefix, now: float) -> bool:
        """Whether the blocks stayed pinned throughout. If not, the receiver must not keep them."""
        if pin.writing:
            pin.sent = min(pin.blocks.index(pin.writing[-1]) + 1, len(pin.blocks) - pin.tail)
        pin.writing, pin.progress_at = [], now
        return not pin.ended

    def end(self, pin: PinnedPrefix) -> None:
        if pin.ended:
            return
        pin.ended = True
        del self.pins[pin]
        if pin.job is not None:
            del self._jobs[pin.job]
        self._store.unpin(pin.blocks, [] if pin.keeps else pin.blocks[: pin.sent])
        if pin.channel:
            pin.channel.close()

    def cancel(self, job: str) -> None:
        if pin := self._jobs.get(job):
            self.end(pin)

    def tick(self, now: float, *, starved: bool) -> None:
        """End the leases that have run out, and show the other receivers that we are alive."""
        settings = self._settings
        for pin in list(self.pins):
            # A job that is queued or computing waits on this node, not on its receiver.
            leased = pin.final or pin.writing or pin.last_name is None
            revocable = starved and pin.final and not pin.writing
            lease_s = settings.starved_lease_s if revocable else settings.lease_s
            if leased and now - pin.progress_at > lease_s:
                self.end(pin)
            else:
                self._announce(pin)

    def _supply_of(self, job: str, now: float) -> PinnedPrefix:
        if job not in self._jobs:
            self._jobs[job] = PinnedPrefix(now, job)
            self.pins[self._jobs[job]] = None
        return self._jobs[job]

    def _announce(self, pin: PinnedPrefix) -> None:
        if pin.channel is None or (pin.job is not None and pin.last_name is None):
            return
        if pin.wanted_name == pin.last_name:
            pin.channel.offer(pin)
        else:
            self.end(pin)
