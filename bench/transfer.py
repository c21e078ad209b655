"""KV blocks between two processes by the TCP transport, beside bare socket copies of them.

python -m batonkv.bench.transfer
"""

import asyncio
import multiprocessing
import random
import select
import socket
import time
from multiprocessing.connection import Connection
from typing import Annotated

import numpy as np
import torch
import typer
import uvloop

from ..common.sockets import listen
from ..engine.execution.memory import allocate_pool
from ..kvtransfer.memory import KvMemory
from ..kvtransfer.tcp import TcpTransport
from .tables import Row, print_table

_HOST = "127.0.0.1"
_PIECE_BYTES = 2**20


def _pool(blocks: int, block_bytes: int, fill: int) -> torch.Tensor:
    torch.set_num_threads(1)
    return allocate_pool((blocks, block_bytes), torch.uint8, torch.device("cpu")).fill_(fill)


def _send_copy(address: tuple[str, int], data: memoryview, tuned: bool) -> None:
    """A plain copy is one call. A tuned one uses its socket as the transport does."""
    size = _PIECE_BYTES if tuned else len(data)
    with socket.create_connection(address) as peer:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, tuned)
        for start in range(0, len(data), size):
            peer.sendall(data[start : start + size])
        peer.recv(1)


def _receive_copy(listener: socket.socket, rest: memoryview, tuned: bool) -> None:
    with listener.accept()[0] as peer:
        while rest:
            if tuned:
                wake_bytes = min(len(rest), _PIECE_BYTES // 2)
                peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, wake_bytes)
                select.select([peer], [], [])
                rest = rest[peer.recv_into(rest[:_PIECE_BYTES], 0, socket.MSG_DONTWAIT) :]
            else:
                rest = rest[peer.recv_into(rest) :]
        peer.sendall(b"!")


def _receive(pipe: Connection, blocks: int, block_bytes: int) -> None:
    """For each order of blocks that the sender names, take both copies and one write."""

    async def serve() -> None:
        pool, plain = _pool(blocks, block_bytes, 0), socket.create_server((_HOST, 0))
        transport = TcpTransport(KvMemory(pool), listen(_HOST, 0))
        while order := await asyncio.to_thread(pipe.recv):
            pipe.send((plain.getsockname(), destination := transport.expect(order)))
            for tuned in False, True:
                _receive_copy(plain, pool.view(-1).numpy().data, tuned)
            await asyncio.to_thread(pipe.recv)
            await transport.forget(destination)

    uvloop.run(serve())


async def _send(pipe: Connection, blocks: int, block_bytes: int, repeats: int) -> list[Row]:
    pool, rows = _pool(blocks, block_bytes, 1), list[Row]()
    transport = TcpTransport(KvMemory(pool), listen(_HOST, 0))
    in_order = list(range(blocks))
    scattered = random.Random(0).sample(in_order, blocks)
    for name, order in ("in order", in_order), ("scattered", scattered):
        timings = []
        for _ in range(repeats):
            pipe.send(order)
            address, destination = pipe.recv()
            marks = [time.perf_counter()]
            for tuned in False, True:
                _send_copy(address, pool.view(-1).numpy().data, tuned)
                marks.append(time.perf_counter())
            await transport.write(order, destination, _HOST)
            timings.append(np.diff([*marks, time.perf_counter()]))
            pipe.send("written")
        *copies, ours = pool.nbytes / 1e9 / np.median(timings, axis=0)
        cells = (cell for rate in copies for cell in (f"{rate:.2f}", f"{ours / rate:.0%}"))
        rows.append((f"{block_bytes // 1024:,} KiB, {name}", f"{ours:.2f}", *cells))
    await transport.close()
    return rows


def main(
    block_kib: Annotated[
        list[int] | None, typer.Option(min=1, max=2**16, help="Default: 360 and 2048.")
    ] = None,
    mib: Annotated[int, typer.Option(min=1, help="In one write, as in a node's largest.")] = 128,
    repeats: Annotated[int, typer.Option(min=1)] = 15,
) -> None:
    rows: list[Row] = [("Blocks", "Transport (GB/s)", "Plain copy", "Share", "Tuned copy", "Share")]
    for kib in block_kib or (360, 2048):
        shape = max(mib * 1024 // kib, 1), kib * 1024
        ours, theirs = multiprocessing.Pipe()
        receiver = multiprocessing.Process(target=_receive, args=(theirs, *shape), daemon=True)
        receiver.start()
        theirs.close()
        rows += uvloop.run(_send(ours, *shape, repeats))
        ours.send(None)
        receiver.join()
    print_table(rows)


if __name__ == "__main__":
    typer.run(main)
