"""The link between a node's first rank, which leads, and each of the others, which follow.

Only the leader has a scheduler or peers to talk to. A follower runs the steps that it is sent, and
moves its own share of the KV when asked.
"""

import asyncio
import socket
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from itertools import count
from typing import TYPE_CHECKING, Any

from ..protocol.cluster import Fingerprint
from ..protocol.connection import Connection
from ..protocol.messages import Message
from ..protocol.ranks import KvCall, LoadAdapter
from ..protocol.transfer import Destination
from ..scheduling.step import Step

if TYPE_CHECKING:
    from ..engine.execution.lora import Adapters
    from ..kvtransfer.ranks import Rank


class Ready(Message, frozen=True, tag="Ready"):
    fingerprint: Fingerprint
    transports: list[str]


class Run(Message, frozen=True, tag="Run"):
    step: Step


class RankCall(Message, frozen=True, tag="Ask"):
    id: int
    call: KvCall | LoadAdapter | None  # None calls it off


class RankAnswer(Message, frozen=True, tag="Answer"):
    id: int
    result: Destination | None = None
    error: str | None = None


async def link_over(end: socket.socket) -> Connection:
    return Connection(*await asyncio.open_unix_connection(sock=end, limit=2**20))


class Follower:
    """The leader's end. It is a `Rank`."""

    def __init__(self, rank: int, link: Connection) -> None:
        self.ready: asyncio.Future[Ready] = asyncio.get_running_loop().create_future()
        self._rank, self._link, self._ids = rank, link, count()
        self._answers: dict[int, asyncio.Future[RankAnswer]] = {}

    async def listen(self) -> None:
        """Until the link closes, which ends the follower too."""
        with suppress(OSError):
            while True:
                match message := await self._link.receive(Ready | RankAnswer):
                    case Ready():
                        self.ready.set_result(message)
                    case RankAnswer(id) if id in self._answers and not self._answers[id].done():
                        self._answers[id].set_result(message)
        self._link.close()

    def run(self, step: Step) -> None:
        self._link.send(Run(step.for_followers()))

    async def __call__(self, call: KvCall | LoadAdapter) -> Destination | None:
        id = next(self._ids)
        self._answers[id] = asyncio.get_running_loop().create_future()
        self._link.send(RankCall(id, call))
        try:
            answer = await self._answers[id]
        except asyncio.CancelledError:
            self._link.send(RankCall(id, None))
            raise
        finally:
            del self._answers[id]
        if answer.error is not None:
            raise ConnectionError(f"rank {self._rank}: {answer.error}")
        return answer.result


async def follow(
    link: Connection,
    launch: Callable[[Step], Future[Any]],
    own: "Rank",
    lora: "Adapters | None" = None,
) -> None:
    """The follower's end. Returns when the leader is gone, and raises if a step fails."""
    calls: dict[int, asyncio.Task[None]] = {}

    async def answer(id: int, call: KvCall) -> None:
        try:
            link.send(RankAnswer(id, await own(call)))
        except OSError as error:
            link.send(RankAnswer(id, error=str(error)))
        calls.pop(id, None)

    async def load(id: int, loading: Future[None]) -> None:
        try:
            await asyncio.wrap_future(loading)
            link.send(RankAnswer(id))
        except Exception as error:  # it fails only the adapter's requests
            link.send(RankAnswer(id, error=str(error)))

    async def finish(step: Future[Any]) -> None:
        await asyncio.wrap_future(step)

    try:
        async with asyncio.TaskGroup() as tasks:
            while True:
                match await link.receive(Run | RankCall):
                    case Run(step):
                        tasks.create_task(finish(launch(step)))
                    case RankCall(id, LoadAdapter() as adapter):
                        assert lora
                        tasks.create_task(load(id, lora.load(adapter)))
                    case RankCall(id, call) if isinstance(call, KvCall):
                        calls[id] = tasks.create_task(answer(id, call))
                    case RankCall(id) if id in calls:
                        calls.pop(id).cancel()
    except* OSError:
        pass
