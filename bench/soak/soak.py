"""Clients and faults at once, and the count of what came of them."""

import asyncio
import signal
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle
from random import Random
from statistics import median
from typing import Any

import httpx

from .background import Assignment
from .fleet import Fleet, Server
from .questions import FailedRequestError, Question

_FAULTS = "kill", "freeze", "drain", "restart redis", "kill", "pause", "drain"
_OTHER_FAULTS = "damage disk", "change role", "kill router"
_CLIENTS, _BACKGROUND_CLIENTS = 6, 2


class Soak:
    def __init__(self, fleet: Fleet, http: httpx.AsyncClient, random: Random) -> None:
        self._fleet, self._http, self._random = fleet, http, random
        self._faults: Counter[str] = Counter()
        self._failures: list[str] = []
        self._differing: list[tuple[Question, int, list[int]]] = []
        self._memory: defaultdict[str, list[float]] = defaultdict(list)
        self._requests, self._over = 0, False
        self._routers = list(fleet.routers)  # those that are up
        self._broken_connections = self._background_responses = 0

    async def run(
        self, questions: list[Question], assignments: list[Assignment], seconds: float
    ) -> dict[str, Any]:
        fleet, http = self._fleet, self._http
        await fleet.wait_whole(http)
        for question in questions:
            question.expected = await question.ask(http, fleet.routers[0].url, "undisturbed")
        for assignment in assignments:
            follower = await assignment.begin(http, fleet.routers[0].url)
            assignment.expected = await follower.read_on(http, fleet.routers[0].url)
        async with asyncio.TaskGroup() as tasks:
            for _ in range(_CLIENTS):
                tasks.create_task(self._client(questions))
            for _ in range(_BACKGROUND_CLIENTS):
                tasks.create_task(self._background_client(assignments))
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
            "resumes": await self._routers_total("batonkv_resumes_total"),
            "background_responses": self._background_responses,
            "takeovers": await self._routers_total("batonkv_background_takeovers_total"),
            "blocks_found_damaged": await fleet.nodes[-1].metric(
                http, "batonkv_disk_cache_errors_total", operation="read"
            ),
            "failed": self._failures,
            "lost_with_their_router": self._broken_connections,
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
            outputs = None
            with self._talking_to(router) as url:
                outputs = await question.ask(self._http, url, salt)
            if outputs is None:
                await asyncio.sleep(0.1)
                continue
            for choice, output in enumerate(outputs):
                if output != question.expected[choice]:
                    self._differing.append((question, choice, output))

    async def _background_client(self, assignments: list[Assignment]) -> None:
        while not self._over:
            assignment, follower, text = self._random.choice(assignments), None, None
            with self._talking_to(self._routers[-1]) as url:  # the one that gets killed
                follower = await assignment.begin(self._http, url)
            failures = len(self._failures)
            while follower and text is None and len(self._failures) == failures:
                with self._talking_to(self._random.choice(self._routers)) as url:
                    text = await follower.read_on(self._http, url)
            if text is None:
                await asyncio.sleep(0.1)
                continue
            self._background_responses += 1
            if text != assignment.expected:
                self._failures.append(f"{assignment} gave {text!r}")

    @contextmanager
    def _talking_to(self, router: Server) -> Iterator[str]:
        """Records an error, and goes on. A connection may break only if its router was killed."""
        process = router.process
        try:
            yield router.url
        except (FailedRequestError, httpx.HTTPError) as error:
            was_killed = router not in self._routers or router.process is not process
            if was_killed and isinstance(error, httpx.TransportError):
                self._broken_connections += 1
            else:
                self._failures.append(repr(error))

    async def _routers_total(self, metric: str) -> float:
        return sum([await router.metric(self._http, metric) for router in self._fleet.routers])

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
