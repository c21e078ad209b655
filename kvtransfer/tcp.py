"""Blocks over plain TCP, one connection a write: ticket, bytes, checksum; then one byte back."""

import asyncio
import secrets
import socket
from contextlib import aclosing, suppress
from dataclasses import dataclass

import msgspec
from xxhash import xxh3_64

from ..common.errors import ProtocolError
from ..common.sockets import bound_address
from ..protocol.connection import HANDSHAKE_TIMEOUT_S
from ..protocol.transfer import Destination
from .memory import KvMemory
from .transport import Transport

_TICKET_BYTES = 16
_WAKE_BYTES = 2**19
_INTACT, _DAMAGED = b"\x01", b"\x00"


class Endpoint(msgspec.Struct, frozen=True):
    host: str | None  # None: the address that the receiver called from
    port: int
    ticket: bytes  # unguessable and good for one write, so the port needs no other guard


@dataclass
class _Expected:
    blocks: list[int]
    reader: asyncio.Task[None] | None = None


class TcpTransport(Transport):
    name = "tcp"
    revocable = True

    def __init__(self, memory: KvMemory, listener: socket.socket) -> None:
        self._memory, self._listener = memory, listener
        self._expected: dict[bytes, _Expected] = {}
        self._tasks = {asyncio.create_task(self._accept())}

    def expect(self, blocks: list[int]) -> Destination:
        address, ticket = bound_address(self._listener), secrets.token_bytes(_TICKET_BYTES)
        self._expected[ticket] = _Expected(blocks)
        host = None if address.is_unspecified else str(address)
        endpoint = Endpoint(host, self._listener.getsockname()[1], ticket)
        return Destination(self.name, msgspec.msgpack.encode(endpoint), blocks)

    async def forget(self, destination: Destination) -> None:
        expected = self._expected.pop(_endpoint(destination).ticket, None)
        if expected and expected.reader and expected.reader.cancel():
            await asyncio.wait([expected.reader])

    async def write(self, blocks: list[int], destination: Destination, caller_host: str) -> None:
        loop, endpoint = asyncio.get_running_loop(), _endpoint(destination)
        host, checksum = endpoint.host or caller_host, xxh3_64()
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as peer:
            peer.setblocking(False)
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await loop.sock_connect(peer, (host, endpoint.port))
            await loop.sock_sendall(peer, endpoint.ticket)
            async with aclosing(self._memory.outgoing(blocks)) as pieces:
                async for piece in pieces:
                    await loop.sock_sendall(peer, piece)
                    checksum.update(piece)
                    await asyncio.sleep(0)  # a fast reader must not keep tokens from going out
            await loop.sock_sendall(peer, checksum.digest())
            if await loop.sock_recv(peer, 1) != _INTACT:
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
            self._tasks.add(task := asyncio.create_task(self._receive(peer)))
            task.add_done_callback(self._tasks.discard)

    async def _receive(self, peer: socket.socket) -> None:
        with peer, suppress(OSError):
            peer.setblocking(False)
            async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
                expected = self._expected.get(await _read(peer, _TICKET_BYTES))
            if expected is None or expected.reader:
                return
            expected.reader, checksum = asyncio.current_task(), xxh3_64()
            async with aclosing(self._memory.incoming(expected.blocks)) as pieces:
                async for piece in pieces:
                    await _fill(peer, piece)
                    checksum.update(piece)
                    await asyncio.sleep(0)  # nor may a fast writer
            intact = await _read(peer, checksum.digest_size) == checksum.digest()
            await asyncio.get_running_loop().sock_sendall(peer, _INTACT if intact else _DAMAGED)


def _endpoint(destination: Destination) -> Endpoint:
    try:
        return msgspec.msgpack.decode(destination.endpoint, type=Endpoint)
    except ValueError as error:
        raise ProtocolError(f"malformed endpoint: {error}") from None


async def _fill(peer: socket.socket, target: memoryview) -> None:
    while target:
        try:  # uvloop would go round its poller even for bytes that are already here
            count = peer.recv_into(target)
        except BlockingIOError:  # and it would wake for every packet
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, min(len(target), _WAKE_BYTES))
            count = await asyncio.get_running_loop().sock_recv_into(peer, target)
        if not count:
            raise ConnectionResetError("the holder closed the connection")
        target = target[count:]


async def _read(peer: socket.socket, size: int) -> bytes:
    await _fill(peer, target := memoryview(bytearray(size)))
    return bytes(target)
