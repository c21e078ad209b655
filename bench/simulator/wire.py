"""Fetches between simulated nodes. The production holder and receiver do all the deciding."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from ...kvtransfer.holder import PinnedPrefix
from ...kvtransfer.receiver import Fetch
from ...node.core import NodeCore
from ...protocol.groups import pages_a_block
from ...protocol.transfer import Want
from ...scheduling.settings import SchedulerSettings
from .clock import Clock
from .profile import Profile


class Endpoint(Protocol):
    """A node, as the wire sees it."""

    core: NodeCore
    clock: Clock
    limits: SchedulerSettings
    profile: Profile
    sending_until: float
    receiving_until: float

    def post(self, action: Callable[..., object], *arguments: Any) -> None: ...


class SimulatedWire:
    def __init__(self, node: Endpoint, peers: Mapping[str, Endpoint]) -> None:
        self._node, self._peers = node, peers
        self._calls: dict[Fetch, _Call] = {}

    def open(self, fetch: Fetch) -> None:
        self._calls[fetch] = _Call(fetch, self._node, self._peers[fetch.source.holder.boot_id])

    def is_revocable(self, fetch: Fetch) -> bool:
        return True  # as with TCP

    def pull(self, fetch: Fetch, start: int) -> None:
        call = self._calls[fetch]
        call.holder.post(call.write, start, len(fetch.writing))

    def close(self, fetch: Fetch) -> None:
        call = self._calls.pop(fetch)
        call.holder.post(call.hang_up)
        if fetch.writing:
            self._node.post(self._node.core.receiver.settled, fetch)


class _Call:
    """The connection of one fetch. To the holder, it is a `Channel`."""

    _pin: PinnedPrefix

    def __init__(self, fetch: Fetch, receiver: Endpoint, holder: Endpoint) -> None:
        self.holder = holder
        self._fetch, self._node, self._clock = fetch, receiver, holder.clock
        self._receiver = receiver.core.receiver
        holder.post(self._want)

    def offer(self, pin: PinnedPrefix) -> None:
        self._tell(self._receiver.offered, pin.offer())

    def close(self) -> None:
        self._tell(self._receiver.broken)

    def hang_up(self) -> None:
        self.holder.core.holder.end(self._pin)

    def write(self, start: int, blocks: int) -> None:
        now, source, target = self._clock.now, self.holder, self._node
        if source.core.holder.begin_write(self._pin, start, blocks, now) is None:
            self.hang_up()
            return
        # A node sends one write at a time, and receives one at a time.
        tokens = blocks * source.limits.block_size / pages_a_block(source.limits.groups)
        seconds = tokens / source.profile.fetch_tokens_per_s
        source.sending_until = max(source.sending_until, now) + seconds
        target.receiving_until = max(target.receiving_until, now) + seconds
        self._clock.at(max(source.sending_until, target.receiving_until), self._written)

    def _want(self) -> None:
        want = Want("", "", self._fetch.names, self._fetch.source.job)
        self._pin = self.holder.core.holder.want(want, self, self._clock.now)

    def _written(self) -> None:
        intact = self.holder.core.holder.end_write(self._pin, self._clock.now)
        self._tell(self._receiver.written, intact)

    def _tell(self, method: Callable[..., None], *news: Any) -> None:
        if not self._fetch.ended:
            self._node.post(lambda: method(self._fetch, *news, self._clock.now))
