"""Where a node's blocks lie, and the transports that reach them."""

import socket
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..common.errors import StartupError
from ..engine.engine import Engine
from ..engine.execution.memory import allocate_pool
from ..kvtransfer.choice import open_transports
from ..kvtransfer.ranks import OwnRank, Ranks, RankTransport, memory_by_head
from ..kvtransfer.transport import LocalTransport, Transport
from .followers import Follower
from .settings import NodeSettings


@dataclass(frozen=True)
class Storage:
    memory: Ranks
    transports: list[Transport]
    block_bytes: int
    tier_blocks: int


def open_storage(
    engine: Engine,
    settings: NodeSettings,
    kv_listener: socket.socket,
    followers: Sequence[Follower] = (),  # all ready
) -> Storage:
    own = open_rank(engine, settings, kv_listener, ranks=1 + len(followers))
    ranks, shared = Ranks([own, *followers], engine.config.num_key_value_heads), {*own.transports}
    for ready in (follower.ready.result() for follower in followers):
        if differences := engine.fingerprint.differences(ready.fingerprint):
            raise StartupError(f"this node's ranks differ in {differences}")
        shared &= set(ready.transports)
    transports: list[Transport] = [
        LocalTransport(ranks) if name == LocalTransport.name else RankTransport(transport, ranks)
        for name, transport in own.transports.items()
        if name in shared
    ]
    block_bytes = own.memory.block_bytes * engine.config.num_key_value_heads
    return Storage(ranks, transports, block_bytes, _tier_blocks(engine, settings, len(ranks.all)))


def open_rank(
    engine: Engine, settings: NodeSettings, kv_listener: socket.socket, ranks: int
) -> OwnRank:
    pool, tier = engine.pool, None
    if tier_blocks := _tier_blocks(engine, settings, ranks):
        shape, host = (tier_blocks, *pool.shape[1:]), torch.device("cpu")
        tier = allocate_pool(shape, pool.dtype, host, flag="--host-cache-gib")
    memory = memory_by_head(pool, tier)
    transports = open_transports(
        settings.kv_transport, memory, kv_listener, settings.boot_id, settings.tls
    )
    return OwnRank(memory, transports)


def _tier_blocks(engine: Engine, settings: NodeSettings, ranks: int) -> int:
    return int(settings.host_cache_gib * 2**30 / ranks / engine.pool[0].nbytes)
