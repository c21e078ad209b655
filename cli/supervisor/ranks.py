"""Loading a node's engine in each of its ranks. The node's own process is the first."""

import asyncio
import os
import signal
import socket
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, NoReturn

from ...checkpoint.adapter import open_adapters
from ...checkpoint.checkpoint import Checkpoint
from ...checkpoint.opening import pinned
from ...common.errors import StartupError
from ...common.sockets import listen
from ...engine.settings import EngineSettings
from ...node.followers import Follower, link_over
from ..flags import EngineFlags, ModelFlags, NodeFlags, ProcessFlags, RankFlags
from ..groups import as_arguments
from ..process import first_of
from .child import Child

if TYPE_CHECKING:
    from ...engine.engine import Engine
    from ...engine.pooling import PoolingEngine

_LAST_WORDS_S = 1.0


@dataclass
class RankGroup:
    model: str
    source: ModelFlags
    process: ProcessFlags
    engine: EngineFlags
    node: NodeFlags
    followers: list[Follower] = field(default_factory=list)
    watchers: list[asyncio.Task[NoReturn]] = field(default_factory=list)  # raise if one exits

    async def lead(self, checkpoint: Checkpoint, kv_port: int) -> "Engine":
        """Start the other ranks. The result's runner takes them through each of its steps."""
        if self.node.tensor_parallel_size == 1:
            return await asyncio.to_thread(self.load, checkpoint, RankFlags())
        rendezvous = listen("127.0.0.1", 0)
        first = RankFlags(rendezvous_port=rendezvous.getsockname()[1])
        for rank in range(1, self.node.tensor_parallel_size):
            kv_listener = listen(self.process.host, kv_port and kv_port + rank)
            await self._start(replace(first, rank=rank), checkpoint, kv_listener)
        loading = asyncio.create_task(asyncio.to_thread(self.load, checkpoint, first, rendezvous))
        try:
            await first_of(loading, *self.watchers)
        except RuntimeError:  # a collective has failed, and the rank that left may know why
            await first_of(*self.watchers, asyncio.create_task(asyncio.sleep(_LAST_WORDS_S)))
            raise
        await first_of(asyncio.gather(*(each.ready for each in self.followers)), *self.watchers)
        loading.result().runner.followers += [each.run for each in self.followers]
        return loading.result()

    def open(self) -> Checkpoint:
        from ...engine.opening import open_for_engine  # torch takes seconds; probes must not wait

        ranks = self.node.tensor_parallel_size
        return open_for_engine(self.model, self.source, self._settings(), ranks)

    def _settings(self) -> EngineSettings:
        length, on_demand = self.process.max_model_len, self.process.lora_dir is not None
        return EngineSettings(**asdict(self.engine), max_model_len=length, enable_lora=on_demand)

    def load(
        self, checkpoint: Checkpoint, place: RankFlags, rendezvous: socket.socket | None = None
    ) -> "Engine":
        process, size, shard = self.process, self.node.tensor_parallel_size, None
        names = process.served_model_name or [self.model]
        adapters = open_adapters(process.lora_modules or [], names, self.source.download_dir)
        from ...engine.engine import load_engine

        settings = self._settings()
        if size > 1:
            from ...engine.execution.ranks import join_ranks, rank_settings

            settings = rank_settings(settings, place.rank, size)
            shard = join_ranks(settings, place.rank, size, place.rendezvous_port, rendezvous)
        return load_engine(checkpoint, settings, adapters, shard)

    def load_pooling(self, checkpoint: Checkpoint) -> "PoolingEngine":
        from ...engine.pooling import load_pooling_engine

        if self.process.lora_modules or self.process.lora_dir:
            raise StartupError("a pooling model takes no adapters")
        return load_pooling_engine(checkpoint, self._settings())

    async def _start(
        self, place: RankFlags, checkpoint: Checkpoint, kv_listener: socket.socket
    ) -> None:
        """It dies with this process, as the launcher's children do."""
        ours, theirs = socket.socketpair()
        shared = replace(self.process, listen_fd=None, lifeline_fd=None, redis_url=None)
        place = replace(place, leader_fd=theirs.fileno())
        flags = as_arguments(pinned(self.source, checkpoint), shared, self.engine, self.node, place)
        arguments = ["rank", *flags, "--", str(checkpoint.folder)]
        child = Child(f"rank {place.rank}", arguments, {**os.environ}, kv_listener, also=[theirs])
        self.followers.append(Follower(place.rank, await link_over(ours)))
        self.watchers.append(asyncio.create_task(_watch(child, self.followers[-1])))


async def _watch(child: Child, follower: Follower) -> NoReturn:
    running = asyncio.create_task(child.run())
    await first_of(running, asyncio.create_task(follower.listen()))
    status, problem = await running
    if problem:
        raise StartupError(f"{child.name}: {problem}")
    ending = signal.strsignal(-status) if status < 0 else f"status {status}"
    raise ChildProcessError(f"{child.name} has exited ({ending})")
