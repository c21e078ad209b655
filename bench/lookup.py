"""The time of one lookup in Redis, for fleets of several sizes. It starts a Redis of its own.

python -m batonkv.bench.lookup
"""

import asyncio
import random
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from typing import Annotated

import typer
from redis import Redis
from redis.backoff import ConstantBackoff
from redis.retry import Retry

from ..cluster.index import KEY_BYTES, Probes
from ..cluster.redis_index import RedisIndex, set_name
from ..protocol.hashing import chain_hashes, root_hash
from .processes import free_port
from .tables import Row, print_table

_FINGERPRINT = "0" * 16
_PROBES = Probes.of(chain_hashes(root_hash(), range(8192), 16), 16)
_ALL, _SYSTEM_PROMPT = len(_PROBES.keys), 32
_HELD: dict[str, Callable[[random.Random, int], int]] = {  # keys, by the node's number
    "On no node": lambda draw, node: 0,
    "Its start on all, the rest on one": lambda draw, node: _ALL if node == 9 else _SYSTEM_PROMPT,
    "Its start on half": lambda draw, node: draw.choice([0, _SYSTEM_PROMPT]),
    "Another length on each": lambda draw, node: draw.randint(1, _ALL),
}


def fill(redis: Redis, nodes: int, held: Callable[[random.Random, int], int]) -> list[str]:
    draw, commands = random.Random(0), redis.pipeline(transaction=False)
    commands.flushall()
    boot_ids = [draw.randbytes(8).hex() for _ in range(nodes)]
    for node, boot_id in enumerate(boot_ids):
        others = [draw.randbytes(KEY_BYTES) for _ in range(500)]
        commands.sadd(set_name(_FINGERPRINT, boot_id), *others, *_PROBES.keys[: held(draw, node)])
    commands.execute()
    return boot_ids


async def median_s(url: str, boot_ids: list[str], repeats: int) -> float:
    index, seconds = RedisIndex(url), []
    for _ in range(repeats):
        started = time.perf_counter()
        if not await index.lookup(_PROBES, _FINGERPRINT, boot_ids):
            raise RuntimeError("Redis did not answer in time")
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


def main(
    sizes: Annotated[list[int] | None, typer.Option("--nodes", min=1, max=16_384)] = None,
    repeats: Annotated[int, typer.Option(min=1, max=10_000)] = 200,
    redis_server: str = "redis-server",
) -> None:
    if not shutil.which(redis_server):
        raise typer.BadParameter(f"{redis_server} is not installed", param_hint="--redis-server")
    port, sizes = free_port(), sizes or [64, 256, 1024]
    url = f"redis://127.0.0.1:{port}"
    rows: list[Row] = [("8,192 tokens; median ms", *(f"{nodes:,} nodes" for nodes in sizes))]
    with tempfile.TemporaryDirectory() as folder:
        flags = "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", folder
        server = subprocess.Popen([redis_server, *flags], stdout=subprocess.DEVNULL)
        try:
            redis = Redis.from_url(url, retry=Retry(ConstantBackoff(0.1), 100))
            for label, held in _HELD.items():
                times = [asyncio.run(median_s(url, fill(redis, n, held), repeats)) for n in sizes]
                rows.append((label, *(f"{seconds * 1e3:.2f}" for seconds in times)))
        finally:
            server.kill()
            server.wait()
    print_table(rows)


if __name__ == "__main__":
    typer.run(main)
