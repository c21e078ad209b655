"""The holder's connections to receivers."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from ..common.errors import ProtocolError
from ..protocol.connection import Connection
from ..protocol.transfer import Pull, Settle, Want, Written
from .holder import Holder, PinnedPrefix
from .store import BlockStore
from .transport import LocalTransport, Transport

log = logging.getLogger(__name__)


@dataclass
class _Caller:
    connection: Connection
    transports: Callable[[PinnedPrefix], list[str]]
    ranks: int
    stages: tuple[int, ...]
    write: asyncio.Task[None] | None = None
    revocable: bool = False

    def offer(self, pin: PinnedPrefix) -> None:
        self.connection.send(pin.offer(tuple(self.transports(pin)), self.ranks, self.stages))

    def close(self) -> None:
        self.connection.close()
        if self.write and self.revocable:
            self.write.cancel()


class FetchServer:
    def __init__(
        self,
        holder: Holder,
        store: BlockStore,
        transports: list[Transport],
        *,
        boot_id: str,
        fingerprint: str,
        on_change: Callable[[], None],
    ) -> None:
        self.sent_blocks: Counter[str] = Counter()
        self.on_failed_write: Callable[[list[int]], None] = lambda blocks: None
        self._holder, self._store = holder, store
        self._transports = {transport.name: transport for transport in transports}
        self._boot_id, self._fingerprint, self._on_change = boot_id, fingerprint, on_change
        self._fetches: dict[
            str, tuple[PinnedPrefix, _Caller]
        ] = {}  # until no write can come of them

    async def serve(self, connection: Connection, want: Want) -> None:
        if want.fingerprint != self._fingerprint:
            raise ProtocolError("the receiver's fingerprint differs")
        if want.fetch_id in self._fetches:
            raise ProtocolError("that fetch is already open")
        clock = asyncio.get_running_loop().time
        own = want.fetch_id.startswith(self._boot_id)
        tcp = self._transports["tcp"]
        caller = _Caller(connection, lambda pin: self._usable(pin, own), tcp.ranks, tcp.stages)
        pin = self._holder.want(want, caller, clock())
        self._fetches[want.fetch_id] = pin, caller
        try:
            while True:
                pull: Pull = await connection.receive(Pull)
                name, count = pull.destination.transport, len(pull.destination.blocks)
                if name not in self._usable(pin, own):
                    raise ProtocolError(f"transport {name!r} was not offered")
                if (blocks := self._holder.begin_write(pin, pull.start, count, clock())) is None:
                    return
                caller.revocable = self._transports[name].revocable
                caller.write = asyncio.create_task(self._write(pin, blocks, pull, connection))
        finally:
            await self._finish(want.fetch_id)

    async def settle(self, connection: Connection, settle: Settle) -> None:
        await self._finish(settle.fetch_id)
        connection.send(Written(intact=False))

    def _usable(self, pin: PinnedPrefix, own: bool) -> list[str]:
        if own:
            return [LocalTransport.name, "tcp"]
        if pin.job is None and any(map(self._store.in_tier, pin.blocks)):
            return ["tcp"]  # only the pool is registered with NIXL
        return [name for name in self._transports if name != LocalTransport.name]

    async def _write(
        self, pin: PinnedPrefix, blocks: list[int], pull: Pull, connection: Connection
    ) -> None:
        name, arrived = pull.destination.transport, True
        try:
            await self._transports[name].write(blocks, pull.destination, connection.peer_host)
            self.sent_blocks[name] += len(blocks)
        except OSError as error:
            log.warning("sending KV to %s by %s failed: %s", connection.peer_host, name, error)
            arrived = False
            self.on_failed_write(pin.blocks[pull.start :])  # what follows may be as bad
        pinned = self._holder.end_write(pin, asyncio.get_running_loop().time())
        connection.send(Written(intact=arrived and pinned))

    async def _finish(self, fetch_id: str) -> None:
        if fetch_id not in self._fetches:
            return
        pin, caller = self._fetches[fetch_id]
        self._holder.end(pin)
        self._on_change()
        if caller.write:
            await asyncio.wait([caller.write])
        self._fetches.pop(fetch_id, None)
