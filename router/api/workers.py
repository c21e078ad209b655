"""Threads that prepare requests, so that the event loop only passes tokens on."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ...common.errors import RequestError

T = TypeVar("T")


class WorkerPool:
    """Its queue is bounded by the bytes that wait in it."""

    def __init__(self, name: str, threads: int, max_bytes: int) -> None:
        self._threads = ThreadPoolExecutor(threads, name)
        self._free_bytes = max_bytes

    async def run(self, work: Callable[[], T], size: int) -> T:
        if size > self._free_bytes:
            raise RequestError("the router's queue is full", code="overloaded", status=429)
        self._free_bytes -= size
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        finally:
            self._free_bytes += size
