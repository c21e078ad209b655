"""A node's ranks on one machine: starting them, and loading the engine in each."""

import asyncio
import ipaddress
import os
import signal
import socket
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version
from typing import TYPE_CHECKING, NoReturn

from ...checkpoint.adapter import open_adapters
from ...checkpoint.checkpoint import Checkpoint
from ...common.errors import RankLostError, StartupError
from ...common.garbage import lasting
from ...common.sockets import LOOPBACK, bound_address, listen
from ...engine.settings import EngineSettings
from ...kvtransfer.disk.folder import claim_folder
from ...protocol.cluster import Role
from ..flags import EngineFlags, ModelFlags, NodeFlags, ProcessFlags, RankFlags
from ..groups import as_arguments
from ..model_flags import only, without
from .child import Child

if TYPE_CHECKING:
    from ...engine.engine import Engine
    from ...engine.pooling import PoolingEngine

# In these a node's machines may differ. Their fingerprints show whether they have the same model.
_OF_ONE_MACHINE = {
    *("node_rank", "master_addr", "master_port", "headless", "disk_cache_dir", "disk_cache_wait"),
    *("device", "threads", "gpu_memory_utilization", "node_index", "node_count"),
    *("revision", "tokenizer", "tokenizer_revision", "download_dir"),
}
_OF_THE_PROCESS = {"max_model_len", "lora_modules", "lora_dir"}  # that its engine follows


@dataclass
class RankGroup:
    model: str
    source: ModelFlags
    process: ProcessFlags
    engine: EngineFlags
    node: NodeFlags
    _children: list[Child] = field(default_factory=list)

    def common_flags(self, role: Role) -> list[str]:
        groups = without((self.source, self.engine, self.node), _OF_ONE_MACHINE)
        flags = as_arguments(*groups, *only((self.process,), _OF_THE_PROCESS))
        return [f"release {version('batonkv')}", f"role {role}", *flags]

    def check_reachable(self, listener: socket.socket) -> None:
        """Or no peer could write KV to this machine, and every hand-off would be computed again."""
        if bound_address(listener).is_loopback and not _is_loopback(self.node.master_addr):
            raise StartupError(
                f"other machines cannot reach --host {self.process.host}; use --host 0.0.0.0"
            )

    async def claim_disk(self) -> None:
        """Its flags then name the folder itself. The machines may share a volume."""
        if directory := (node := self.node).disk_cache_dir:
            directory /= f"machine-{node.node_rank}" if node.node_rank else ""
            ranks, wait_s = node.parallelism.local_ranks, node.disk_cache_wait
            own = await asyncio.to_thread(claim_folder, directory, ranks, wait_s)
            self.node = replace(node, disk_cache_dir=own)

    def open(self) -> Checkpoint:
        with lasting():  # only now: torch takes seconds, and probes must not wait
            from ...engine.opening import open_for_engine

        return open_for_engine(self.model, self.source, self._settings(), self.node.parallelism)

    def load(
        self,
        checkpoint: Checkpoint,
        rank: int = 0,
        meeting: tuple[str, int] | None = None,  # if there are other ranks
        own_host: str = LOOPBACK,
        rendezvous: socket.socket | None = None,  # the first one's, at `meeting`
    ) -> "Engine":
        process, shape, shard = self.process, self.node.parallelism, None
        names = process.served_model_name or [self.model]
        adapters = open_adapters(process.lora_modules or [], names, self.source.download_dir)
        from ...engine.engine import load_engine

        settings = self._settings()
        if meeting:
            from ...engine.execution.ranks import join_ranks, rank_settings

            settings = rank_settings(settings, rank, shape)
            shard = join_ranks(settings, rank, shape, meeting, rendezvous, own_host)
        return load_engine(checkpoint, settings, adapters, shard)

    def load_pooling(self, checkpoint: Checkpoint) -> "PoolingEngine":
        from ...engine.pooling import load_pooling_engine

        if self.process.lora_modules or self.process.lora_dir:
            raise StartupError("a pooling model takes no adapters")
        return load_pooling_engine(checkpoint, self._settings())

    def child(
        self,
        rank: int,
        model: str,
        source: ModelFlags,
        kv_port: int,
        link: socket.socket | None = None,  # to the leader, which it otherwise calls
    ) -> Child:
        """It dies with this process, as the launcher's children do."""
        own_port = kv_port and kv_port + rank % self.node.parallelism.local_ranks
        shared = replace(self.process, listen_fd=None, lifeline_fd=None, redis_url=None)
        place = RankFlags(rank, link.fileno() if link else 0)
        flags = as_arguments(source, shared, self.engine, self.node, place)
        arguments, listener = ["rank", *flags, "--", model], listen(self.process.host, own_port)
        also = [link] if link else []
        self._children.append(Child(f"rank {rank}", arguments, {**os.environ}, listener, also))
        return self._children[-1]

    def kill(self) -> None:
        """One that is frozen would not see that this process has gone."""
        for child in self._children:
            child.signal(signal.SIGKILL)

    def _settings(self) -> EngineSettings:
        length, on_demand = self.process.max_model_len, self.process.lora_dir is not None
        return EngineSettings(**asdict(self.engine), max_model_len=length, enable_lora=on_demand)


async def run_rank(child: Child) -> NoReturn:
    status, problem = await child.run()
    if problem:
        raise StartupError(f"{child.name}: {problem}")
    ending = signal.strsignal(-status) if status < 0 else f"status {status}"
    raise RankLostError(f"{child.name} has exited ({ending})")


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
