"""Blocks over NIXL. Only writes are used: a reader that dies can crash the process it reads."""

import asyncio
import gc
import time
import weakref
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec.structs import replace
from nixl import _bindings as nixl  # only this layer can keep the progress thread from spinning

from ..kernels.device import bind_thread
from ..protocol.ranks import Spans
from ..protocol.transfer import Destination
from .memory import KvMemory
from .transport import Transport

_PROGRESS_DELAY_US = 10_000
_FORGET_PEER_AFTER_S = 600.0
_T = TypeVar("_T")


class Endpoint(msgspec.Struct, frozen=True):
    agent: str
    metadata: bytes
    address: int
    num_blocks: int
    on_gpu: bool
    device: int
    spans: Spans = None  # of the blocks of one write
    block_bytes: int = 0  # with `spans`; else they are as large as the writer's


class NixlTransport(Transport):
    name = "nixl"

    def __init__(self, memory: KvMemory, boot_id: str) -> None:
        self._block_bytes = memory.block_bytes
        # An agent is not thread-safe.
        self._thread = ThreadPoolExecutor(1, "nixl", bind_thread, (memory.pool.device,))
        self._last_write: dict[str, float] = {}  # of each peer whose metadata is loaded
        self._writes: Counter[str] = Counter()
        self._memory, self._names = memory, (f"batonkv-{boot_id}-{life}" for life in count())
        self._agent, self._endpoint = self._thread.submit(self._register).result()

    def expect(self, blocks: list[int], spans: Spans = None) -> Destination:
        return Destination(self.name, msgspec.msgpack.encode(self._cut(spans)), blocks)

    async def write(
        self, blocks: list[int], destination: Destination, caller_host: str, spans: Spans = None
    ) -> None:
        try:
            peer = msgspec.msgpack.decode(destination.endpoint, type=Endpoint)
            request = await self._call(self._prepare, blocks, spans, peer, destination.blocks)
        except Exception as error:  # NIXL's errors share no narrower base
            raise ConnectionError(f"NIXL cannot reach the receiver: {error}") from None
        failed, delay_s = True, 0.0005
        try:
            status = await self._call(self._agent.postXferReq, request)
            while status == nixl.NIXL_IN_PROG:  # for ever, if the peer is frozen
                await asyncio.sleep(delay_s)
                delay_s = min(delay_s * 1.1, 0.1)
                status = await self._call(self._agent.getXferStatus, request)
            failed = False
        except Exception as error:
            raise ConnectionError(f"the NIXL write failed: {error}") from None
        finally:
            self._thread.submit(self._finish, request, peer.agent, failed)

    def _cut(self, spans: Spans) -> Endpoint:
        return replace(self._endpoint, spans=spans, block_bytes=self._block_bytes)

    async def _call(self, function: Callable[..., _T], *arguments: Any) -> _T:
        return await asyncio.wrap_future(self._thread.submit(function, *arguments))

    async def fence(self) -> None:
        """Peers' connections and keys belong to the agent, and end with it."""
        old = weakref.ref(self._agent)
        try:
            while not await self._call(self._replace_agent):
                await asyncio.sleep(0.01)
        except Exception as error:
            raise ConnectionError(f"NIXL cannot start a new agent: {error}") from None
        while old():  # a failed write's traceback may hold it
            await asyncio.sleep(1)
            await self._call(gc.collect)

    def _replace_agent(self) -> bool:
        """Only between our own writes, whose end nothing could report afterwards."""
        if self._writes:
            return False
        self._agent, self._endpoint = self._register()
        self._last_write.clear()
        return True

    def _register(self) -> tuple[Any, Endpoint]:
        memory, name, config = self._memory, next(self._names), nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, _PROGRESS_DELAY_US
        agent = nixl.nixlAgent(name, config)
        agent.createBackend("UCX", {})
        pool = memory.pool
        address, device = pool.data_ptr(), pool.device.index or 0
        region = [(address, pool.numel(), device, "")]
        agent.registerMem(nixl.nixlRegDList(_segment(pool.is_cuda), region))
        metadata = agent.getLocalMD()
        return agent, Endpoint(name, metadata, address, memory.num_blocks, pool.is_cuda, device)

    def _prepare(self, blocks: list[int], spans: Spans, peer: Endpoint, targets: list[int]) -> int:
        if peer.agent not in self._last_write:
            for agent, at in list(self._last_write.items()):
                if time.monotonic() - at > _FORGET_PEER_AFTER_S:
                    self._forget_peer(agent)
            self._agent.loadRemoteMD(peer.metadata)
        self._last_write[peer.agent] = time.monotonic()
        ours, theirs = self._ranges(self._cut(spans), blocks), self._ranges(peer, targets)
        sides = zip((self._endpoint, peer), joined(ours, theirs), strict=True)
        lists = (nixl.nixlXferDList(_segment(side.on_gpu), rows) for side, rows in sides)
        request: int = self._agent.createXferReq(nixl.NIXL_WRITE, *lists, peer.agent)
        self._writes[peer.agent] += 1
        return request

    def _ranges(self, endpoint: Endpoint, blocks: list[int]) -> Any:
        if max(blocks) >= endpoint.num_blocks:
            raise ValueError("a block lies outside the pool")
        size = endpoint.block_bytes if endpoint.spans else self._block_bytes
        spans = endpoint.spans or [(0, size)] * len(blocks)
        rows = [
            (endpoint.address + block * size + start, stop - start, endpoint.device)
            for block, (start, stop) in zip(blocks, spans, strict=True)
        ]
        return np.array(rows, dtype=np.uint64)

    def _finish(self, request: int, agent: str, failed: bool) -> None:
        with suppress(Exception):
            self._agent.releaseXferReq(request)
        self._writes -= Counter([agent])
        if failed:  # the next write connects afresh
            self._forget_peer(agent)

    def _forget_peer(self, agent: str) -> None:
        if not self._writes[agent] and agent in self._last_write:
            del self._last_write[agent]
            with suppress(Exception):  # NIXL drops a disconnected peer by itself
                self._agent.invalidateRemoteMD(agent)


def joined(ours: Any, theirs: Any) -> tuple[Any, Any]:
    """Rows of address, length and device. Those that are neighbours on both sides become one.

    NIXL starts a copy for each row, and one head of one block is a small one.
    """
    if ours.shape != theirs.shape:
        raise ValueError("the two sides have different numbers of blocks")
    gaps = [rows[1:, 0] != rows[:-1, 0] + rows[:-1, 1] for rows in (ours, theirs)]
    firsts = np.flatnonzero(np.append(True, gaps[0] | gaps[1]))
    runs = ours[firsts], theirs[firsts]
    for run, rows in zip(runs, (ours, theirs), strict=True):
        run[:, 1] = np.add.reduceat(rows[:, 1], firsts)
    return runs


def _segment(on_gpu: bool) -> Any:
    return nixl.VRAM_SEG if on_gpu else nixl.DRAM_SEG
