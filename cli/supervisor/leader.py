"""A node's first rank: it gathers the others, here and on other machines, and watches them."""

import asyncio
import logging
import socket
from collections.abc import Coroutine
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn, Self

from ...checkpoint.checkpoint import Checkpoint
from ...checkpoint.opening import pinned
from ...common.errors import RankLostError, StartupError
from ...common.sockets import LOOPBACK, listen
from ...node.followers import Follower, Meet, link_over
from ...node.machines import Door, Drain, Ending
from ...node.rank_link import RankLink
from ...node.settings import NodeSettings
from ...protocol.connection import Connection
from .ranks import RankGroup, run_rank

if TYPE_CHECKING:
    from ...engine.engine import Engine

log = logging.getLogger(__name__)

_LAST_WORDS_S = 1.0


class Leader:
    """Leaving its context ends every other process of the node."""

    def __init__(self, ranks: RankGroup, settings: NodeSettings, stop: asyncio.Event) -> None:
        self.followers: dict[int, Follower] = {}
        self.failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.host = LOOPBACK  # at which the other ranks reach this one
        self._ranks, self._stop, self._shape = ranks, stop, ranks.node.parallelism
        self._door = Door(self._shape, ranks.common_flags(settings.role), settings)
        self._workers: dict[RankLink, asyncio.Task[Any]] = {}
        self._tasks: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        if self._shape.machines > 1:
            flags = self._ranks.node
            listener = listen(self._ranks.process.host, flags.master_port)
            self._ranks.check_reachable(listener)
            await self._door.open(listener)
            log.info("waiting at port %d for the node's other machines", flags.master_port)
            for machine in self._door.machines:
                self._watch(self._hear_worker(machine))
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        # A step's collective can fail before a link shows which rank has left.
        if self.followers and isinstance(error, ExceptionGroup) and error.subgroup(RuntimeError):
            await asyncio.wait([self.failure], timeout=_LAST_WORDS_S)
        elif self._workers and (error is None or isinstance(error, StartupError)):
            for link in self._workers:
                link.send(Ending(str(error or "")))
            await asyncio.wait(self._workers.values(), timeout=_LAST_WORDS_S)
        self._ranks.kill()
        if isinstance(error, ExceptionGroup) and self.failure.done():
            self.failure.result()

    async def load(self, checkpoint: Checkpoint, kv_port: int) -> "Engine":
        """Await `failure` beside it."""
        if self._shape.ranks == 1:
            return await asyncio.to_thread(self._ranks.load, checkpoint)
        await self._gather(checkpoint, kv_port)
        rendezvous = listen(self.host, 0)
        meeting = self.host, rendezvous.getsockname()[1]
        for follower in self.followers.values():
            follower.link.send(Meet(*meeting))
        try:
            place = 0, meeting, self.host, rendezvous
            engine = await asyncio.to_thread(self._ranks.load, checkpoint, *place)
        except RuntimeError:  # a collective has failed, and the rank that left may know why
            await asyncio.sleep(2 * _LAST_WORDS_S)
            raise
        await asyncio.gather(*(each.ready for each in self.followers.values()))
        return engine

    def serve(self) -> None:
        for link in *self._workers, *(each.link for each in self.followers.values()):
            self._watch(link.beat())

    def drain(self) -> None:
        for link in self._workers:
            link.send(Drain())

    async def _gather(self, checkpoint: Checkpoint, kv_port: int) -> None:
        model, source = str(checkpoint.folder), pinned(self._ranks.source, checkpoint)
        for rank in range(1, self._shape.local_ranks):
            ours, theirs = socket.socketpair()
            self._watch(run_rank(self._ranks.child(rank, model, source, kv_port, theirs)))
            self._follow(rank, await link_over(ours))
        for rank, arrival in self._door.ranks.items():
            self._follow(rank, connection := await arrival)
            self.host = connection.own_host

    def _follow(self, rank: int, connection: Connection) -> None:
        follower = self.followers[rank] = Follower(self._link(connection, f"rank {rank}"))

        async def hear() -> NoReturn:
            await follower.listen()
            if not follower.ready.done():  # whoever started it may know why
                await asyncio.sleep(_LAST_WORDS_S)
            raise RankLostError(f"rank {rank} is gone")

        self._watch(hear())

    async def _hear_worker(self, machine: int) -> NoReturn:
        link = self._link(await self._door.machines[machine], f"machine {machine}")
        task = asyncio.current_task()
        assert task
        self._workers[link] = task
        with suppress(OSError):
            while isinstance(message := await link.receive(Drain | Ending), Drain):
                self._stop.set()
            raise StartupError(f"{link.peer}: {message.problem}")
        raise RankLostError(f"{link.peer} is gone")

    def _link(self, connection: Connection, peer: str) -> RankLink:
        return RankLink(connection, peer, self._ranks.node.rank_timeout)

    def _watch(self, work: Coroutine[Any, Any, Any]) -> None:
        async def until_it_fails() -> None:
            try:
                await work
            except Exception as error:
                if not self.failure.done():
                    self.failure.set_exception(error)

        self._tasks.append(asyncio.create_task(until_it_fails()))
