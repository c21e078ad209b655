import asyncio
import importlib.util
import secrets
from contextlib import asynccontextmanager

import msgspec
import pytest
import torch
import uvloop

from batonkv.common.sockets import listen
from batonkv.common.tls import Tls
from batonkv.kvtransfer.choice import open_transports
from batonkv.kvtransfer.memory import KvMemory
from batonkv.kvtransfer.tcp import Endpoint
from batonkv.protocol.transfer import Destination
from support.certificates import issue
from support.fleet import NIXL_ON_LOOPBACK
from support.programs import unavailable

HOST = "127.0.0.1"


@pytest.fixture(params=["tcp", "nixl"])
def name(request, monkeypatch):
    if request.param == "nixl" and not importlib.util.find_spec("nixl"):
        unavailable("NIXL is not installed")
    for variable, value in NIXL_ON_LOOPBACK.items():
        monkeypatch.setenv(variable, value)
    return request.param


class Side:
    def __init__(self, name, pool, tls):
        self.pool = pool
        self.all = open_transports(name, KvMemory(pool), listen(HOST, 0), secrets.token_hex(4), tls)
        [self.transport] = [transport for transport in self.all if transport.name == name]


@asynccontextmanager
async def pair(name, values_per_block=1000, tls=None):
    pool = torch.randn(12, values_per_block, generator=torch.Generator().manual_seed(0)).bfloat16()
    holder, receiver = Side(name, pool, tls), Side(name, torch.zeros_like(pool), tls)
    try:
        yield holder, receiver
    finally:
        for transport in holder.all + receiver.all:
            await transport.close()


@pytest.mark.parametrize("values_per_block", [3, 1000, 700_001])
def test_blocks_land_where_they_were_asked_for_and_nowhere_else(name, values_per_block):
    sources, targets = [7, 0, 1, 2, 11], [3, 4, 9, 0, 11]

    async def run():
        async with pair(name, values_per_block) as (holder, receiver):
            await holder.transport.write(sources, receiver.transport.expect(targets), HOST)
            expected = torch.zeros_like(holder.pool)
            expected[targets] = holder.pool[sources]
            assert torch.equal(receiver.pool, expected)

    asyncio.run(run())


def test_writes_run_side_by_side_in_both_directions(name):
    async def run():
        async with pair(name) as (a, b):
            b.pool[6:] = 1
            first_half = a.pool[:6].clone()
            await asyncio.gather(
                *(a.transport.write([i], b.transport.expect([i]), HOST) for i in range(6)),
                *(b.transport.write([i], a.transport.expect([i]), HOST) for i in range(6, 12)),
            )
            assert torch.equal(a.pool, b.pool) and torch.equal(b.pool[:6], first_half)

    asyncio.run(run())


def test_a_malformed_destination_fails_that_write_alone(name):
    async def run():
        async with pair(name) as (holder, receiver):
            with pytest.raises(ConnectionError):
                await holder.transport.write([0], Destination(name, b"\xc1junk", [0]), HOST)
            await holder.transport.write([0], receiver.transport.expect([1]), HOST)
            assert torch.equal(receiver.pool[1], holder.pool[0])

    asyncio.run(run())


@pytest.mark.parametrize("name", ["nixl"], indirect=True)
def test_nixl_copies_neighbours_as_one(name, monkeypatch):
    from batonkv.kvtransfer.nixl import nixl

    counts, make = [], nixl.nixlXferDList
    monkeypatch.setattr(
        nixl, "nixlXferDList", lambda kind, rows: counts.append(len(rows)) or make(kind, rows)
    )
    sources, targets = [0, 1, 2, 3, 4, 8, 9], [5, 6, 7, 0, 1, 2, 3]

    async def run():
        async with pair(name) as (holder, receiver):
            await holder.transport.write(sources, receiver.transport.expect(targets), HOST)
            assert torch.equal(receiver.pool[targets], holder.pool[sources])

    asyncio.run(run())
    assert counts == [3, 3]


@pytest.mark.parametrize("name", ["nixl"], indirect=True)
def test_no_write_passes_a_fence_and_later_ones_arrive(name, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")  # as between machines

    async def run():
        async with pair(name) as (holder, receiver):
            await holder.transport.write([0], receiver.transport.expect([0]), HOST)
            await receiver.transport.write([0], holder.transport.expect([11]), HOST)
            stale = receiver.transport.expect([1])
            await receiver.transport.fence()
            for _ in "on the old connection", "on a new one":
                with pytest.raises(ConnectionError):
                    await holder.transport.write([1], stale, HOST)
            await holder.transport.write([2], receiver.transport.expect([2]), HOST)
            await receiver.transport.write([2], holder.transport.expect([10]), HOST)
            assert not receiver.pool[1].any()
            assert torch.equal(holder.pool[10:], holder.pool[[2, 0]])

    asyncio.run(run())


def endpoint_of(destination):
    return msgspec.msgpack.decode(destination.endpoint, type=Endpoint)


def test_tcp_reports_one_flipped_bit():
    async def run():
        async with pair("tcp") as (holder, receiver):
            destination = receiver.transport.expect([0])
            real = endpoint_of(destination)

            async def damage(reader, writer):
                data = bytearray(await reader.readexactly(16 + holder.pool[0].nbytes + 8))
                data[100] ^= 1
                answer, onward = await asyncio.open_connection(HOST, real.port)
                onward.write(data)
                writer.write(await answer.read(1))

            async with await asyncio.start_server(damage, HOST, 0) as proxy:
                detour = Endpoint(HOST, proxy.sockets[0].getsockname()[1], real.ticket)
                destination = Destination("tcp", msgspec.msgpack.encode(detour), [0])
                with pytest.raises(ConnectionError, match="intact"):
                    await holder.transport.write([0], destination, HOST)

    asyncio.run(run())


def test_tcp_writes_nothing_without_a_live_ticket():
    async def run():
        async with pair("tcp") as (holder, receiver):
            destination = receiver.transport.expect([0])
            await receiver.transport.forget(destination)
            with pytest.raises(ConnectionError):
                await holder.transport.write([0], destination, HOST)
            assert not receiver.pool.any()

    asyncio.run(run())


def test_tcp_stops_a_write_half_way():
    async def run():
        async with pair("tcp") as (_, receiver):
            destination = receiver.transport.expect([0, 1])
            endpoint, block = endpoint_of(destination), b"\x3f" * receiver.pool[0].nbytes
            reader, writer = await asyncio.open_connection(HOST, endpoint.port)
            writer.write(endpoint.ticket + block)
            while not receiver.pool[0].all():
                await asyncio.sleep(0.01)
            await receiver.transport.forget(destination)
            assert await reader.read() == b""
            writer.write(block)
            await asyncio.sleep(0.05)
            assert not receiver.pool[1].any()

    asyncio.run(run())


def test_under_tls_a_write_can_be_called_off_and_the_next_arrives(tmp_path):
    issue(tmp_path)
    tls = Tls("", *(tmp_path / name for name in ("tls.crt", "tls.key", "ca.crt")))
    blocks = list(range(12))

    async def run():
        async with pair("tcp", 2_000_001, tls) as (holder, receiver):
            destination = receiver.transport.expect(blocks)
            write = asyncio.create_task(holder.transport.write(blocks, destination, HOST))
            while not receiver.pool[0, :8].any():
                await asyncio.sleep(0)
            await receiver.transport.forget(destination)
            with pytest.raises(OSError):
                await write
            assert not receiver.pool[-1].any()
            await holder.transport.write(blocks, receiver.transport.expect(blocks), HOST)
            assert torch.equal(receiver.pool, holder.pool)

    uvloop.run(run())
