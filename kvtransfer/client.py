"""The receiver's connections to holders."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..common.tls import Tls
from ..protocol.connection import HANDSHAKE_TIMEOUT_S, Connection, StrangerError
from ..protocol.messages import Address
from ..protocol.transfer import Destination, Offer, Pull, Settle, Want, Written
from .receiver import Fetch, Receiver
from .transport import Transport

log = logging.getLogger(__name__)

_RETRY_S = 1.0
_DRAIN_S = 1.0  # for a dead holder's last bytes to leave our own socket buffers
_VANISHED_S = 60.0  # a fence fails every write on its way here, so it waits out a brief outage


@dataclass
class _Call:
    task: asyncio.Task[None]
    connection: Connection | None = None
    destination: Destination | None = None


class FetchClient:
    receiver: Receiver  # which is built around this, its `Wire`

    def __init__(
        self,
        transports: list[Transport],  # the best first
        *,
        boot_id: str,
        fingerprint: str,
        secret: str,
        tls: Tls | None,
        on_change: Callable[[], None],
    ) -> None:
        self.received_blocks: Counter[str] = Counter()
        self._transports = {transport.name: transport for transport in transports}
        self._boot_id, self._fingerprint, self._secret = boot_id, fingerprint, secret
        self._tls, self._on_change = tls, on_change
        self._calls: dict[Fetch, _Call] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._frozen: set[Address] = set()  # holders whose kernel answers, while they do not
        self._fencing, self._fenced_at = asyncio.Lock(), 0.0

    def open(self, fetch: Fetch) -> None:
        self._calls[fetch] = _Call(self._spawn(self._listen(fetch)))

    def is_revocable(self, fetch: Fetch) -> bool:
        return self._transport(fetch, revocable=False).revocable

    def pull(self, fetch: Fetch, start: int) -> None:
        call = self._calls[fetch]
        assert call.connection and fetch.offer
        call.destination = self._transport(fetch, fetch.revocable).expect(fetch.writing)
        kinds = fetch.kinds[: len(fetch.writing)]
        self._spawn(self._ask(call.connection, Pull(start, call.destination), fetch.offer, kinds))

    def close(self, fetch: Fetch) -> None:
        call = self._calls.pop(fetch)
        call.task.cancel()
        if call.connection:
            call.connection.close()
        if call.destination:
            self._spawn(self._settle(fetch, call.destination))

    def _transport(self, fetch: Fetch, revocable: bool) -> Transport:
        offered = fetch.offer.transports if fetch.offer else ()
        usable = (t for t in self._transports.values() if t.revocable or not revocable)
        return next((t for t in usable if t.name in offered), self._transports["tcp"])

    def _name(self, fetch: Fetch) -> str:
        return f"{self._boot_id}/{fetch.id}"

    async def _call(self, fetch: Fetch) -> Connection:
        return await Connection.open(fetch.source.holder, self._secret, self._tls)

    async def _ask(
        self, connection: Connection, pull: Pull, offer: Offer, kinds: list[int]
    ) -> None:
        transport = self._transports[pull.destination.transport]
        announced = await transport.announce(pull.destination, offer.ranks, offer.stages, kinds)
        connection.send(Pull(pull.start, announced))

    async def _listen(self, fetch: Fetch) -> None:
        call, clock = self._calls[fetch], asyncio.get_running_loop().time
        try:
            connection = call.connection = await self._call(fetch)
            connection.send(
                Want(self._name(fetch), self._fingerprint, fetch.names, fetch.source.job)
            )
            while not fetch.ended:
                match await connection.receive(Offer | Written):
                    case Offer() as offer:
                        self.receiver.offered(fetch, offer, clock())
                    case Written(intact) if destination := call.destination:
                        await self._transports[destination.transport].forget(destination)
                        call.destination = None
                        if intact:
                            self.received_blocks[destination.transport] += len(destination.blocks)
                        self.receiver.written(fetch, intact, clock())
                self._on_change()
        except OSError as error:
            holder = fetch.source.holder
            # A holder also hangs up when its job is cancelled, which is no news.
            level = logging.DEBUG if isinstance(error, ConnectionResetError) else logging.INFO
            log.log(level, "fetch from %s port %d ended early: %r", holder.host, holder.port, error)
            self.receiver.broken(fetch, clock())
            self._on_change()

    async def _settle(self, fetch: Fetch, destination: Destination) -> None:
        transport = self._transports[destination.transport]
        await transport.forget(destination)
        holder, since = fetch.source.holder, asyncio.get_running_loop().time()
        while not transport.revocable and not await self._write_is_over(fetch):
            if await self._has_vanished(holder, since) and await self._fence(transport, since):
                break
            await asyncio.sleep(_RETRY_S)
        if not transport.revocable:
            self._frozen.discard(holder)
        self.receiver.settled(fetch)
        self._on_change()

    async def _has_vanished(self, holder: Address, since: float) -> bool:
        """One on this machine could write past a fence, but its port would open or refuse."""
        if holder not in self._frozen:
            with suppress(OSError):
                async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
                    (await asyncio.open_connection(holder.host, holder.port))[1].close()
                self._frozen.add(holder)  # for good, since its backlog will fill up
        waited = asyncio.get_running_loop().time() - since
        return holder not in self._frozen and waited > _VANISHED_S

    async def _fence(self, transport: Transport, since: float) -> bool:
        """One serves all the writes that were given up before it."""
        async with self._fencing:
            if self._fenced_at <= since:
                log.warning("a holder's address has vanished, so %s starts anew", transport.name)
                began = asyncio.get_running_loop().time()
                try:
                    await transport.fence()
                except OSError as error:
                    log.error("its blocks stay in quarantine: %s", error)
                    await asyncio.sleep(_VANISHED_S)
                    return False
                self._fenced_at = began
        return True

    async def _write_is_over(self, fetch: Fetch) -> bool:
        """Only the holder's word or its exit counts. Silence proves nothing: it may be frozen."""
        try:
            connection = await self._call(fetch)
        except (ConnectionRefusedError, StrangerError):
            await asyncio.sleep(_DRAIN_S)
            return True
        except OSError:
            return False
        try:
            connection.send(Settle(self._name(fetch)))
            async with asyncio.timeout(10 * _RETRY_S):
                await connection.receive(Written)
        except OSError:
            return False
        finally:
            connection.close()
        return True

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task
