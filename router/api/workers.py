"""Threads that prepare requests, so that the event loop only passes tokens on."""

import asyncio
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from ...common.errors import RequestError

T = TypeVar("T")

_SMALL_BODY_BYTES = 16 << 10
_POOLS = (  # a name, the largest body that it takes, and its threads
    ("prepare", _SMALL_BODY_BYTES, 4),
    ("prepare-large", 1 << 20, 2),
    ("prepare-huge", math.inf, 1),
)


@dataclass
class _Pool:
    largest_body: float
    threads: ThreadPoolExecutor
    free_bytes: int
    turns: defaultdict[str, asyncio.Semaphore]  # so that a tenant's flood queues behind itself
    held: Counter[str] = field(default_factory=Counter)  # bytes, by tenant


class Workers:
    """A pool for each size of body, so that none waits behind, or is refused for, far larger ones.

    Each pool's queue is bounded by the bytes of its bodies, from the moment that they arrive.
    A tenant adds a body only while it holds less than is free, which leaves room for the next.
    """

    def __init__(self, bytes_a_pool: int) -> None:
        self._pools = [
            _Pool(
                largest,
                ThreadPoolExecutor(threads, name),
                bytes_a_pool,
                defaultdict(partial(asyncio.Semaphore, threads)),
            )
            for name, largest, threads in _POOLS
        ]

    @contextmanager
    def place(self, tenant: str = "") -> Iterator["Place"]:
        place = Place(self._pools, tenant)
        try:
            yield place
        finally:
            place.leave()


class Place:
    """One body's, in the pool that suits its size so far."""

    def __init__(self, pools: list[_Pool], tenant: str) -> None:
        self._pools, self._pool, self._bytes = pools, pools[0], 0
        self._tenant = tenant

    def hold(self, size: int) -> None:
        self.leave()
        pool = self._pool = next(pool for pool in self._pools if size <= pool.largest_body)
        size = max(size, _SMALL_BODY_BYTES)
        if size > pool.free_bytes or (self._tenant and pool.held[self._tenant] >= pool.free_bytes):
            raise RequestError("the router's queue is full", code="overloaded", status=429)
        pool.free_bytes -= size
        pool.held[self._tenant] += size
        self._bytes = size

    def leave(self) -> None:
        self._pool.free_bytes += self._bytes
        self._pool.held[self._tenant] -= self._bytes
        self._bytes = 0

    async def run(self, work: Callable[[], T]) -> T:
        async with self._pool.turns[self._tenant] if self._tenant else nullcontext():
            return await asyncio.get_running_loop().run_in_executor(self._pool.threads, work)
