"""Blocks over TCP, one connection a write: ticket, bytes, checksum; then one byte back."""

import asyncio
import secrets
import socket
from contextlib import aclosing, suppress
from dataclasses import dataclass

import msgspec
from xxhash import xxh3_64

from ..common.errors import ProtocolError
from ..common.sockets import bound_address
from ..common.tls import Tls
from ..protocol.connection import HANDSHAKE_TIMEOUT_S
from ..protocol.ranks import Spans
from ..protocol.transfer import Destination
from .memory import KvMemory
from .streams import Stream, stream_over
from .transport import Transport

_TICKET_BYTES = 16
_INTACT, _DAMAGED = b"\x01", b"\x00"


class Endpoint(msgspec.Struct, frozen=True):
    host: str | None  # None: the address that the receiver called from
    port: int
    ticket: bytes  # unguessable and good for one write, so the port needs no other guard


@dataclass
class _Expected:
    blocks: list[int]
    spans: Spans
    reader: asyncio.Task[None] | None = None


class TcpTransport(Transport):
    name = "tcp"
    revocable = True

    def __init__(
        self,
        memory: KvMemory,
        listener: socket.socket,
        tls: Tls | None = None,
        host: str | None = None,
    ) -> None:
        """`host` is where it is reached, if it listens everywhere and its node spans machines."""
        self._memory, self._listener, self._tls, self._host = memory, listener, tls, host
        self._expected: dict[bytes, _Expected] = {}
        self._tasks = {asyncio.create_task(self._accept())}

    def expect(self, blocks: list[int], spans: Spans = None) -> Destination:
        address, ticket = bound_address(self._listener), secrets.token_bytes(_TICKET_BYTES)
        self._expected[ticket] = _Expected(blocks, spans)
        host = self._host if address.is_unspecified else str(address)
        endpoint = Endpoint(host, self._listener.getsockname()[1], ticket)
        return Destination(self.name, msgspec.msgpack.encode(endpoint), blocks)

    async def forget(self, destination: Destination) -> None:
        expected = self._expected.pop(_endpoint(destination).ticket, None)
        if expected and expected.reader and expected.reader.cancel():
            await asyncio.wait([expected.reader])

    async def write(
        self, blocks: list[int], destination: Destination, caller_host: str, spans: Spans = None
    ) -> None:
        endpoint, checksum = _endpoint(destination), xxh3_64()
        peer = await _connect(endpoint.host or caller_host, endpoint.port)
        async with stream_over(peer, self._tls, accepted=False) as stream:
            await stream.send(endpoint.ticket)
            async with aclosing(self._memory.outgoing(blocks, spans)) as pieces:
                async for piece in pieces:
                    await stream.send(piece)
                    checksum.update(piece)
                    await asyncio.sleep(0)  # a fast reader must not keep tokens from going out
            await stream.send(checksum.digest())
            if await _read(stream, len(_INTACT)) != _INTACT:
                raise ProtocolError("the receiver did not get the blocks intact")

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        self._listener.close()

    async def _accept(self) -> None:
        while True:
            try:
                peer, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError:  # out of descriptors, or the caller has already hung up
                await asyncio.sleep(0.1)
                continue
            self._tasks.add(task := asyncio.create_task(self._greet(peer)))
            task.add_done_callback(self._tasks.discard)

    async def _greet(self, peer: socket.socket) -> None:
        with suppress(OSError):
            peer.setblocking(False)
            async with stream_over(peer, self._tls, accepted=True) as stream:
                await self._receive(stream)

    async def _receive(self, stream: Stream) -> None:
        async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
            expected = self._expected.get(await _read(stream, _TICKET_BYTES))
        if expected is None or expected.reader:
            return
        expected.reader, checksum = asyncio.current_task(), xxh3_64()
        async with aclosing(self._memory.incoming(expected.blocks, expected.spans)) as pieces:
            async for piece in pieces:
                await _fill(stream, piece)
                checksum.update(piece)
                await asyncio.sleep(0)  # nor may a fast writer
        intact = await _read(stream, checksum.digest_size) == checksum.digest()
        await stream.send(_INTACT if intact else _DAMAGED)


def _endpoint(destination: Destination) -> Endpoint:
    try:
        return msgspec.msgpack.decode(destination.endpoint, type=Endpoint)
    except ValueError as error:
        raise ProtocolError(f"malformed endpoint: {error}") from None


async def _connect(host: str, port: int) -> socket.socket:
    peer = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        peer.setblocking(False)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await asyncio.get_running_loop().sock_connect(peer, (host, port))
    except BaseException:
        peer.close()
        raise
    return peer


async def _fill(stream: Stream, target: memoryview) -> None:
    while target:
        if not (count := await stream.receive_into(target)):
            raise ConnectionResetError("the peer closed the connection")
        target = target[count:]


async def _read(stream: Stream, size: int) -> bytes:
    await _fill(stream, target := memoryview(bytearray(size)))
    return bytes(target)
