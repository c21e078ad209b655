import asyncio
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batonkv.common.errors import ProtocolError
from batonkv.protocol.connection import VERSION, Connection, Hello, Refusal, StrangerError
from batonkv.protocol.generation import Request, Sampling
from batonkv.protocol.messages import Address, Cancel, Generate, ToNode, ToRouter, Watch
from batonkv.protocol.transfer import Offer, Pull, Settle, Want, Written

ANY_MESSAGE = ToNode | ToRouter | Watch | Want | Offer | Pull | Written | Settle | Hello
ORDER = Generate("key", Request(prompt=[1, 2], sampling=Sampling(max_tokens=4, seed=2**64 - 1)))


def framed(body):
    return len(body).to_bytes(4) + body


def receive(data):
    async def run():
        reader = asyncio.StreamReader()
        reader.feed_data(data)
        reader.feed_eof()
        writer = SimpleNamespace(get_extra_info=lambda _: None)
        return await Connection(reader, writer).receive(ANY_MESSAGE)

    return asyncio.run(run())


def mutations(body):
    places = st.tuples(st.integers(0, len(body) - 1), st.binary(max_size=3))
    return places.map(lambda change: framed(body[: change[0]] + change[1] + body[change[0] + 1 :]))


@given(st.binary() | st.binary().map(framed) | mutations(msgspec.msgpack.encode(ORDER)))
def test_any_bytes_are_a_message_or_end_the_connection(data):
    try:
        assert isinstance(receive(data), ANY_MESSAGE)
    except OSError as error:
        assert isinstance(error, ProtocolError | ConnectionResetError)


@pytest.mark.parametrize(
    "data",
    [b"\xff\xff\xff\xff", framed(b"\x82\xa1x" + b"\x91" * 200_000), b"GET / HTTP/1.1\r\n\r\n"],
)
def test_huge_deep_and_foreign_frames_are_refused(data):
    with pytest.raises(ProtocolError):
        receive(data)


def test_fields_from_a_later_release_are_ignored():
    body = msgspec.msgpack.encode({"type": "Cancel", "key": "k", "reason": "new"})
    assert receive(framed(body)) == Cancel("k")
    assert receive(framed(msgspec.msgpack.encode(ORDER))) == ORDER


def with_listener(caller):
    async def greet(reader, writer):
        connection = Connection(reader, writer)
        try:
            await connection.accept("boot", "secret")
            connection.send(await connection.receive(Cancel))
        except OSError:
            pass
        connection.close()

    async def run():
        async with await asyncio.start_server(greet, "127.0.0.1", 0) as server:
            return await caller(server.sockets[0].getsockname()[1])

    return asyncio.run(run())


def call(boot_id, secret):
    async def caller(port):
        connection = await Connection.open(Address("127.0.0.1", port, boot_id), secret)
        connection.send(Cancel("echo"))
        return await connection.receive(Cancel)

    return with_listener(caller)


def test_only_a_peer_with_the_secret_and_the_boot_id_is_heard():
    assert call("boot", "secret") == Cancel("echo")
    with pytest.raises(ProtocolError, match="BATONKV_CLUSTER_SECRET differs"):
        call("boot", "other")
    with pytest.raises(StrangerError):
        call("earlier boot", "secret")


def test_another_protocol_version_is_refused_by_name():
    async def caller(port):
        connection = Connection(*await asyncio.open_connection("127.0.0.1", port))
        connection.send(Hello(VERSION + 1))
        return await connection.receive(Refusal)

    assert f"protocol version {VERSION + 1}" in with_listener(caller).reason
