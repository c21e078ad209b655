"""batonkv's own processes on loopback, for benchmarks that need real ones."""

import asyncio
import random
import socket
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from ..common.errors import StartupError

HOST = "127.0.0.1"


def free_port() -> int:
    """Below the system's own range, so that no other socket takes it while its server is down."""
    while True:
        port = random.SystemRandom().randrange(12000, 32000)
        with suppress(OSError), socket.create_server((HOST, port)):
            return port


@asynccontextmanager
async def running(*arguments: object, limit_s: float = 600) -> AsyncIterator[str]:
    """The URL of a `batonkv` command, once it is ready. It has `limit_s` for that, and to stop."""
    port = free_port()
    command = sys.executable, "-P", "-m", "batonkv.cli", *map(str, arguments), f"--port={port}"
    with tempfile.TemporaryFile("w+") as log:

        def failure(what: str) -> StartupError:
            log.seek(0)
            return StartupError(f"batonkv {arguments[0]} {what}: {log.read()[-500:]}")

        process = await asyncio.create_subprocess_exec(*command, stdout=log, stderr=log)
        try:
            try:
                async with asyncio.timeout(limit_s):
                    while not await _is_ready(url := f"http://{HOST}:{port}"):
                        if process.returncode is not None:
                            raise failure("exited")
                        await asyncio.sleep(0.05)
            except TimeoutError:
                raise failure(f"was not ready in {limit_s:g} s") from None
            yield url
        finally:
            await _stop(process, limit_s)


async def get(url: str) -> str:
    async with aiohttp.request("GET", url, raise_for_status=True) as reply:
        return await reply.text()


async def sample_sum(url: str, name: str, **labels: str) -> float:
    return sum(samples(await get(f"{url}/metrics"), name, labels))


def samples(metrics: str, name: str, labels: dict[str, str]) -> list[float]:
    """The values on a page of Prometheus metrics that have this name and these labels."""
    return [
        sample.value
        for family in text_string_to_metric_families(metrics)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    ]


async def _is_ready(url: str) -> bool:
    try:
        await get(f"{url}/ready")
    except (aiohttp.ClientError, TimeoutError):
        return False
    return True


async def _stop(process: asyncio.subprocess.Process, limit_s: float) -> None:
    for end in process.terminate, process.kill:
        with suppress(ProcessLookupError, TimeoutError):
            end()
            await asyncio.wait_for(process.wait(), limit_s)
