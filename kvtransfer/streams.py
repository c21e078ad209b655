"""The connection of one write by TCP: a bare socket, which copies least, or one under TLS."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Protocol

from ..common.tls import Tls
from ..protocol.connection import HANDSHAKE_TIMEOUT_S

_WAKE_BYTES = 2**19


class Stream(Protocol):
    async def send(self, data: bytes | memoryview) -> None: ...

    async def receive_into(self, target: memoryview) -> int:
        """How many bytes have come: none, once the peer has closed."""


@asynccontextmanager
async def stream_over(
    peer: socket.socket, tls: Tls | None, *, accepted: bool
) -> AsyncIterator[Stream]:
    """Takes a connected socket, and closes it."""
    if not tls:
        with peer:
            yield _Bare(peer)
        return
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(_WAKE_BYTES)
    protocol = asyncio.StreamReaderProtocol(reader)
    async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
        transport, _ = await (
            loop.connect_accepted_socket(lambda: protocol, peer, ssl=tls.listening)
            if accepted
            else loop.create_connection(
                lambda: protocol, sock=peer, ssl=tls.calling, server_hostname=""
            )
        )
    try:
        yield _Encrypted(reader, asyncio.StreamWriter(transport, protocol, reader, loop))
    except BaseException:
        transport.abort()  # closing would first send what is buffered, to a peer that may be frozen
        raise
    transport.close()


class _Bare:
    def __init__(self, peer: socket.socket) -> None:
        self._peer = peer

    async def send(self, data: bytes | memoryview) -> None:
        await asyncio.get_running_loop().sock_sendall(self._peer, data)

    async def receive_into(self, target: memoryview) -> int:
        peer = self._peer
        try:  # uvloop would go round its poller even for bytes that are already here
            return peer.recv_into(target)
        except BlockingIOError:  # and it would wake for every packet
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, min(len(target), _WAKE_BYTES))
            return await asyncio.get_running_loop().sock_recv_into(peer, target)


class _Encrypted:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def send(self, data: bytes | memoryview) -> None:
        if self._writer.is_closing():  # uvloop would raise what is no `OSError`
            raise ConnectionResetError("the peer closed the connection")
        self._writer.write(bytes(data))  # it may keep what it is given, and a piece is reused
        await self._writer.drain()

    async def receive_into(self, target: memoryview) -> int:
        data = await self._reader.read(len(target))
        target[: len(data)] = data
        return len(data)
