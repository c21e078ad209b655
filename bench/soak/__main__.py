"""Run the soak, print what happened as JSON, and exit with 1 if any promise was broken."""

import asyncio
import json
import shutil
import signal
import tempfile
from pathlib import Path
from random import Random
from typing import Annotated, Any

import httpx
import typer

from ...checkpoint.checkpoint import Checkpoint
from ...checkpoint.config import ModelConfig
from ...checkpoint.files import find_model
from ...common.errors import StartupError
from .background import Assignment
from .fleet import Fleet
from .questions import Question
from .soak import Soak

_MAX_MEMORY_GROWTH = 1.05


def main(
    model: str,
    seconds: Annotated[float, typer.Option(min=1)] = 600,
    seed: int = 0,
    max_tokens: Annotated[int, typer.Option(min=1, max=1024)] = 64,
    kv_transport: str = "tcp",
    redis_server: str = "redis-server",
    logs: Annotated[Path | None, typer.Option(help="Default: a new temporary folder.")] = None,
) -> None:
    """Under load, in float32: kill, freeze and drain nodes, change roles, damage the disk cache,
    and kill routers and Redis."""
    if not shutil.which(redis_server):
        raise typer.BadParameter(f"{redis_server} is not installed", param_hint="--redis-server")
    try:
        checkpoint = Checkpoint.open(find_model(model, weights=True))
    except StartupError as error:
        raise typer.BadParameter(str(error), param_hint="MODEL") from None
    config = checkpoint.config
    random, logs = Random(seed), logs or Path(tempfile.mkdtemp(prefix="batonkv-soak-"))
    logs.mkdir(parents=True, exist_ok=True)
    questions = [Question.make(random, config.vocab_size, max_tokens) for _ in range(16)]
    assignments = [Assignment.make(random, max_tokens) for _ in range(4)]
    blocks = 3 * (200 + max_tokens) // 16  # few enough for evictions and preemptions
    flags = ["--dtype=float32", "--threads=1", f"--num-blocks={blocks}"]
    flags += ["--max-num-batched-tokens=96", f"--kv-transport={kv_transport}"]
    is_known = isinstance(config, ModelConfig)
    token_bytes = checkpoint.family_config.kv_bytes_per_token("float32") if is_known else 2**16
    disk_bytes = 10 * blocks * 16 * token_bytes  # soon full, like the pools
    flags += [f"--disk-cache-gib={disk_bytes / 2**30}"]

    async def run(fleet: Fleet) -> dict[str, Any]:
        async with httpx.AsyncClient(trust_env=False, timeout=300) as http:
            return await Soak(fleet, http, random).run(questions, assignments, seconds)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    fleet = Fleet(model, flags, redis_server, logs)
    try:
        report = asyncio.run(run(fleet))
    finally:
        fleet.close()
    print(json.dumps(report | {"logs": str(logs)}, indent=2))
    grew = max(report["memory_growth"].values()) > _MAX_MEMORY_GROWTH
    raise typer.Exit(int(any((report["failed"], report["wrong"], report["leaked_blocks"], grew))))


if __name__ == "__main__":
    typer.run(main)
