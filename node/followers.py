"""The link between a node's first rank, which leads, and each of the others, which follow.

Only the leader has a scheduler or peers to talk to. A follower runs the steps that it is sent, and
moves its own share of the KV when asked.
"""

import asyncio
import socket
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from itertools import count, islice
from typing import TYPE_CHECKING, Any

from ..checkpoint.adapter import AdapterChangedError
from ..common.errors import StartupError
from ..protocol.cluster import Fingerprint
from ..protocol.connection import Connection
from ..protocol.messages import Message
from ..protocol.ranks import KvCall, Label, LoadAdapter, PrepareGrammar
from ..protocol.transfer import Destination
from ..scheduling.step import StepResult
from .rank_link import RankLink

if TYPE_CHECKING:
    from ..engine.engine import Engine
    from ..kvtransfer.ranks import OwnRank

_LABELS_AT_ONCE = 2**16
_NODE_ENDS_S = 1.0
_Call = KvCall | LoadAdapter | PrepareGrammar


class Meet(Message, frozen=True, tag="Meet"):
    """Every rank has opened the model. This is the address of torch.distributed's store."""

    host: str
    port: int


class OnDisk(Message, frozen=True, tag="OnDisk"):
    """Some of the blocks that it has from an earlier life."""

    labels: dict[int, Label]


class Ready(Message, frozen=True, tag="Ready"):
    fingerprint: Fingerprint
    transports: list[str]
    has_disk: bool


class Run(Message, frozen=True, tag="Run"):
    changes: bytes  # from a `StepWriter`


class Done(Message, frozen=True, tag="Done"):
    """From the rank that samples, for each step."""

    result: StepResult


class RankCall(Message, frozen=True, tag="Ask"):
    id: int
    call: _Call | None  # None calls it off


class RankAnswer(Message, frozen=True, tag="Answer"):
    id: int
    result: Destination | None = None
    error: str | None = None
    is_refusal: bool = False  # any node would give that error


async def link_over(end: socket.socket) -> Connection:
    return Connection(*await asyncio.open_unix_connection(sock=end, limit=2**20))


class Follower:
    """The leader's end. It is a `Rank`."""

    def __init__(self, link: RankLink) -> None:
        self.link, self.on_disk = link, dict[int, Label]()
        self.ready: asyncio.Future[Ready] = asyncio.get_running_loop().create_future()
        self._ids, self._results = count(), deque[Future[StepResult]]()
        self._answers: dict[int, asyncio.Future[RankAnswer]] = {}

    async def listen(self) -> None:
        """Until the link closes, which ends the follower too."""
        with suppress(OSError):
            while True:
                match message := await self.link.receive(Done | RankAnswer | OnDisk | Ready):
                    case Done(result):
                        self._results.popleft().set_result(result)
                    case RankAnswer(id) if id in self._answers and not self._answers[id].done():
                        self._answers[id].set_result(message)
                    case OnDisk(labels):
                        self.on_disk |= labels
                    case Ready():
                        self.ready.set_result(message)
        self.link.connection.close()

    def run(self, changes: bytes) -> None:
        self.link.send(Run(changes))

    def next_result(self) -> Future[StepResult]:
        self._results.append(Future())
        return self._results[-1]

    async def __call__(self, call: _Call) -> Destination | None:
        id = next(self._ids)
        self._answers[id] = asyncio.get_running_loop().create_future()
        self.link.send(RankCall(id, call))
        try:
            answer = await self._answers[id]
        except asyncio.CancelledError:
            self.link.send(RankCall(id, None))
            raise
        finally:
            del self._answers[id]
        if answer.is_refusal:
            raise StartupError(answer.error)
        if answer.error is not None:
            raise ConnectionError(f"{self.link.peer}: {answer.error}")
        return answer.result


async def report_ready(link: RankLink, engine: "Engine", own: "OwnRank") -> None:
    labels = iter(own.on_disk.items())
    while some := dict(islice(labels, _LABELS_AT_ONCE)):
        link.send(OnDisk(some))
        await link.connection.flush()
    own.on_disk.clear()
    link.send(Ready(engine.fingerprint, list(own.transports), own.has_disk))


async def follow(link: RankLink, engine: "Engine", own: "OwnRank", samples: bool) -> None:
    """The follower's end. Returns when the leader is gone, and raises if a step fails."""
    from ..engine.execution.changes import StepReader

    calls, steps = dict[int, asyncio.Task[None]](), StepReader(samples)
    reports = samples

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
            refused = isinstance(error, StartupError) and not isinstance(error, AdapterChangedError)
            link.send(RankAnswer(id, error=str(error), is_refusal=refused))

    async def prepare(id: int, compiling: Future[Any]) -> None:
        with suppress(Exception):  # its first step will say why
            await asyncio.wrap_future(compiling)
        link.send(RankAnswer(id))

    async def finish(step: Future[StepResult]) -> None:
        nonlocal reports
        try:
            result = await asyncio.wrap_future(step)
        except RuntimeError:  # if a collective has lost a rank, the leader says which, and leaves
            reports = False  # or it would take the next step's tokens for this one's
            await asyncio.sleep(_NODE_ENDS_S)
            raise
        if reports:
            link.send(Done(result))

    try:
        async with asyncio.TaskGroup() as tasks:
            while True:
                match await link.receive(Run | RankCall):
                    case Run(changes):
                        tasks.create_task(finish(engine.runner.launch(steps.read(changes))))
                    case RankCall(id, LoadAdapter() as adapter):
                        assert engine.lora
                        tasks.create_task(load(id, engine.lora.load(adapter)))
                    case RankCall(id, PrepareGrammar(grammar)):
                        tasks.create_task(prepare(id, engine.grammars.prepare(grammar)))
                    case RankCall(id, call) if isinstance(call, KvCall):
                        calls[id] = tasks.create_task(answer(id, call))
                    case RankCall(id) if id in calls:
                        calls.pop(id).cancel()
    except* OSError:
        pass
