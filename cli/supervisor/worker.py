"""A machine other than a node's first. It only keeps its ranks, and never loads torch itself."""

import asyncio
import logging
import socket
from contextlib import suppress

from ...common.errors import RankLostError, StartupError
from ...node.app import ProbedApp
from ...node.machines import Admit, Drain, Ending, Join, call_leader
from ...node.rank_link import RankLink
from ...node.settings import NodeSettings
from ..process import HttpServer, first_of, new_registry
from .ranks import RankGroup, run_rank

log = logging.getLogger(__name__)

_LAST_WORDS_S = 1.0


class Worker:
    def __init__(self, ranks: RankGroup, settings: NodeSettings, kv_port: int) -> None:
        self._ranks, self._settings, self._kv_port = ranks, settings, kv_port
        self._link: RankLink | None = None
        self._is_leaving = False

    async def run(self, listener: socket.socket, stop: asyncio.Event) -> None:
        """Returns once the node has drained, or if it is stopped before it has joined."""
        self._ranks.check_reachable(listener)
        app = ProbedApp(new_registry(), self._why_not_ready)
        http = asyncio.create_task(HttpServer(app, grace_s=0).serve([listener]))
        joining, stopping = asyncio.create_task(self._join()), asyncio.create_task(stop.wait())
        await first_of(http, stopping, joining)
        if not joining.done():
            return
        link = self._link = joining.result()
        stopping.add_done_callback(lambda _: link.send(Drain()))
        hearing = asyncio.create_task(self._hear(link))
        try:
            await first_of(
                http, hearing, *map(asyncio.create_task, [link.beat_back(), self._keep()])
            )
        except StartupError as error:
            if not hearing.done():
                link.send(Ending(str(error)))
                await asyncio.wait([hearing], timeout=_LAST_WORDS_S)
            raise
        finally:
            self._ranks.kill()

    async def _join(self) -> RankLink:
        flags = self._ranks.node
        join = Join(flags.node_rank, self._ranks.common_flags(self._settings.role))
        while True:
            leader = await call_leader(flags.master_addr, flags.master_port, self._settings, join)
            with suppress(OSError):  # it is just leaving, and another will come
                if isinstance(answer := await leader.receive(Admit | Ending), Ending):
                    raise StartupError(answer.problem)
                log.info("joined the node at %s", leader.peer_host)
                return RankLink(leader, "machine 0", flags.rank_timeout)

    async def _hear(self, link: RankLink) -> None:
        try:
            while isinstance(message := await link.receive(Drain | Ending), Drain):
                self._is_leaving = True
        except OSError:
            raise RankLostError(f"{link.peer} is gone") from None
        if message.problem:
            raise StartupError(message.problem)

    async def _keep(self) -> None:
        """Each rank opens the model itself. They share one download."""
        await (group := self._ranks).claim_disk()
        count = group.node.parallelism.local_ranks
        own = range(group.node.node_rank * count, (group.node.node_rank + 1) * count)
        children = [group.child(rank, group.model, group.source, self._kv_port) for rank in own]
        await asyncio.gather(*map(run_rank, children))

    def _why_not_ready(self) -> str:
        if not (self._link and self._link.is_beating.is_set()):
            return "the node is starting"
        return "the node is shutting down" if self._is_leaving else ""
