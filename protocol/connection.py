"""Length-prefixed msgpack frames over TCP, between processes that share the cluster's secret."""

import asyncio
import hmac
from collections.abc import Callable, Collection
from functools import cache
from typing import Any

import msgspec

from ..common.errors import ProtocolError
from ..common.tls import Tls
from .messages import Address, Message

VERSION = 1
INFO_PATH = f"/internal/v{VERSION}/info"
SECRET_VARIABLE = "BATONKV_CLUSTER_SECRET"

HANDSHAKE_TIMEOUT_S = 5.0
_MAX_HELLO_BYTES = 1024
_MAX_FRAME_BYTES = 64 * 2**20
_MAX_UNSENT_BYTES = 2 * _MAX_FRAME_BYTES  # a peer that stops reading is cut off here

_encode = msgspec.msgpack.Encoder().encode
_decoder: Callable[[Any], msgspec.msgpack.Decoder[Any]] = cache(msgspec.msgpack.Decoder)


class Hello(Message, frozen=True, tag="Hello"):
    version: int
    boot_id: str = ""  # of the node that the caller means
    proof: str = ""


class Welcome(Message, frozen=True, tag="Welcome"):
    pass


class Refusal(Message, frozen=True, tag="Refusal"):
    reason: str
    stranger: bool = False


class StrangerError(ProtocolError):
    """Another process answers at the address, so the one that was meant has exited."""


def proof_of(secret: str, subject: str) -> str:
    """Shows one listener that we hold the secret, without giving it away."""
    return hmac.new(secret.encode(), subject.encode(), "sha256").hexdigest()


def is_proof(proof: str, secret: str, subject: str) -> bool:
    return hmac.compare_digest(proof.encode(errors="replace"), proof_of(secret, subject).encode())


class Connection:
    """Every failure, a malformed frame included, is an `OSError`."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.peer_host: str = (writer.get_extra_info("peername") or [""])[0]
        self.own_host: str = (writer.get_extra_info("sockname") or [""])[0]

    @classmethod
    async def open(cls, address: Address, secret: str, tls: Tls | None = None) -> "Connection":
        async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
            context = tls.calling if tls else None
            connection = cls(
                *await asyncio.open_connection(address.host, address.port, ssl=context)
            )
            try:
                connection.send(Hello(VERSION, address.boot_id, proof_of(secret, address.boot_id)))
                answer = await connection.receive(Welcome | Refusal, _MAX_HELLO_BYTES)
                if isinstance(answer, Refusal):
                    raise (StrangerError if answer.stranger else ProtocolError)(answer.reason)
            except BaseException:
                connection.close()
                raise
        return connection

    async def accept(self, boot_id: str, secret: str, others: Collection[str] = ()) -> str:
        """Returns the boot id that the caller means: that one, or one of those at the same port."""
        async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
            hello: Hello = await self.receive(Hello, _MAX_HELLO_BYTES)
        if hello.version != VERSION:
            refusal = Refusal(f"protocol version {hello.version} is not this node's, {VERSION}")
        elif hello.boot_id != boot_id and hello.boot_id not in others:
            refusal = Refusal("another node has this address now", stranger=True)
        elif not is_proof(hello.proof, secret, hello.boot_id):
            refusal = Refusal(f"{SECRET_VARIABLE} differs")
        else:
            self.send(Welcome())
            return hello.boot_id
        self.send(refusal)
        raise ProtocolError(refusal.reason)

    def send(self, message: Message) -> None:
        """Never waits. If the peer is gone, `receive` says so."""
        self._write(_encode(message))

    def send_if_it_fits(self, message: Message) -> bool:
        """For a message that may be past the limit, at which the peer would hang up."""
        if fits := len(body := _encode(message)) <= _MAX_FRAME_BYTES:
            self._write(body)
        return fits

    async def flush(self) -> None:
        """Wait until little is left unsent."""
        await self._writer.drain()

    def _write(self, body: bytes) -> None:
        transport = self._writer.transport
        if transport.get_write_buffer_size() > _MAX_UNSENT_BYTES:
            transport.abort()
        if not transport.is_closing():
            transport.write(len(body).to_bytes(4) + body)

    async def receive(self, kind: Any, max_bytes: int = _MAX_FRAME_BYTES) -> Any:
        try:
            size = int.from_bytes(await self._reader.readexactly(4))
            if size > max_bytes:
                raise ProtocolError(f"a frame of {size} bytes is past the limit, {max_bytes}")
            return _decoder(kind).decode(await self._reader.readexactly(size))
        except asyncio.IncompleteReadError:
            raise ConnectionResetError("the peer closed the connection") from None
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ProtocolError(f"malformed frame: {str(error)[:200]!r}") from None

    def close(self) -> None:
        self._writer.close()
