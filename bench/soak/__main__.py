"""Run the soak, print what happened as JSON, and exit with 1 if any promise was broken."""

import asyncio
import json
import shutil
import signal
import tempfile
import time
from collections import Counter, defaultdict
from itertools import cycle
from pathlib import Path
from random import Random
from statistics import median
from typing import Annotated, Any

import httpx
import typer

from ...checkpoint.checkpoint import Checkpoint
from ...checkpoint.config import ModelConfig
from ...checkpoint.files import find_model
from ...common.errors import StartupError
from .fleet import Fleet
from .questions import FailedRequestError, Question

_FAULTS = "kill", "freeze", "drain", "restart redis", "kill", "pause", "drain"
_OTHER_FAULTS = "damage disk", "change role", "kill router"
_CLIENTS = 6
_MAX_MEMORY_GROWTH = 1.05


class Soak:
    def __init__(self, fleet: Fleet, http: httpx.AsyncClient, random: Random) -> None:
        self._fleet, self._http, self._random = fleet, http, random
        self._faults: Counter[str] = Counter()
        self._failures: list[str] = []
        self._differing: list[tuple[Question, int, list[int]]] = []
        self._memory: defaultdict[str, list[float]] = defaultdict(list)
        self._requests, self._over = 0, False
        self._routers = list(fleet.routers)  # those that are up
        self._lost_with_router = 0

    async def run(self, questions: list[Question], seconds: float) -> dict[str, Any]:
        fleet, http = self._fleet, self._http
        await fleet.wait_whole(http)
        for question in questions:
            question.expected = await question.ask(http, fleet.routers[0].url, "undisturbed")
        async with asyncio.TaskGroup() as tasks:
            for _ in range(_CLIENTS):
                tasks.create_task(self._client(questions))
            await self._disturb(until=time.monotonic() + seconds)
            self._over = True
        url = fleet.routers[0].url
        ties = [
            await question.differs_at_a_near_tie(http, url, choice, output)
            for question, choice, output in self._differing
        ]
        return {
            "requests": self._requests,
            "faults": dict(self._faults),
            "resumes": sum([await r.metric(http, "batonkv_resumes_total") for r in fleet.routers]),
            "blocks_found_damaged": await fleet.nodes[-1].metric(
                http, "batonkv_disk_cache_errors_total", operation="read"
            ),
            "failed": self._failures,
            "lost_with_their_router": self._lost_with_router,
            "near_ties": sum(ties),
            "wrong": len(ties) - sum(ties),
            "leaked_blocks": await self._leaked_blocks(),
            "memory_growth": {name: _growth(samples) for name, samples in self._memory.items()},
        }

    async def _client(self, questions: list[Question]) -> None:
        random = self._random
        while not self._over:
            question, router = random.choice(questions), random.choice(self._routers)
            salt = random.choice(["shared", f"cold {random.random()}"])
            self._requests += 1
            process = router.process
            try:
                outputs = await question.ask(self._http, router.url, salt)
            except (FailedRequestError, httpx.HTTPError) as error:
                was_killed = router not in self._routers or router.process is not process
                if was_killed and isinstance(error, httpx.TransportError):
                    self._lost_with_router += 1
                else:
                    self._failures.append(repr(error))
                await asyncio.sleep(0.1)
                continue
            for choice, output in enumerate(outputs):
                if output != question.expected[choice]:
                    self._differing.append((question, choice, output))

    async def _disturb(self, until: float) -> None:
        fleet, random = self._fleet, self._random
        # One node is only ever frozen, so that its memory can be followed to the end.
        *mortal, survivor = fleet.nodes
        victims = cycle(mortal[::-1])
        for fault in cycle(_FAULTS + _OTHER_FAULTS):
            await asyncio.sleep(random.uniform(0.5, 3))
            for server in (survivor, *fleet.routers[:-1]):
                resident = await server.metric(self._http, "process_resident_memory_bytes")
                self._memory[server.name].append(resident)
            if time.monotonic() > until:
                return
            self._faults[fault] += 1
            match fault:
                case "kill" | "drain":
                    by = signal.SIGKILL if fault == "kill" else signal.SIGTERM
                    victim = next(victims) if fault == "kill" else random.choice(mortal)
                    await victim.restart(by, down_s=0)
                case "freeze" | "pause":  # long enough to be given up, or not
                    await random.choice(fleet.nodes).freeze(6 if fault == "freeze" else 1.5)
                case "damage disk":
                    fleet.damage_the_disk(random)
                case "change role":
                    await fleet.change_a_role(self._http, random)
                case "kill router":
                    await self._routers.pop().restart(signal.SIGKILL, down_s=0)
                case _:
                    await fleet.redis.restart(signal.SIGKILL, down_s=random.uniform(0, 3))
            await fleet.wait_whole(self._http)
            self._routers = list(fleet.routers)

    async def _leaked_blocks(self) -> float:
        for _ in range(150):  # longer than a lease
            nodes = self._fleet.nodes
            active = [
                await n.metric(self._http, "batonkv_kv_blocks", state="active") for n in nodes
            ]
            if not any(active):
                break
            await asyncio.sleep(0.1)
        return sum(active)


def _growth(samples: list[float]) -> float:
    """The last quarter against the second: the first fills pools and caches."""
    quarter = max(len(samples) // 4, 1)
    early = median(samples[quarter : 2 * quarter] or samples)
    return round(median(samples[-quarter:]) / early, 3) if early else 1.0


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
    blocks = 3 * (200 + max_tokens) // 16  # few enough for evictions and preemptions
    flags = ["--dtype=float32", "--threads=1", f"--num-blocks={blocks}"]
    flags += ["--max-num-batched-tokens=96", f"--kv-transport={kv_transport}"]
    is_known = isinstance(config, ModelConfig)
    token_bytes = checkpoint.family_config.kv_bytes_per_token("float32") if is_known else 2**16
    disk_bytes = 10 * blocks * 16 * token_bytes  # soon full, like the pools
    flags += [f"--disk-cache-gib={disk_bytes / 2**30}"]

    async def run(fleet: Fleet) -> dict[str, Any]:
        async with httpx.AsyncClient(trust_env=False, timeout=300) as http:
            return await Soak(fleet, http, random).run(questions, seconds)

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
