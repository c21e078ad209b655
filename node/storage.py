"""Where a node's blocks lie, and the transports that reach them."""

import socket
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from ..common.errors import StartupError
from ..engine.engine import Engine
from ..engine.execution.memory import allocate_pool
from ..kvtransfer.choice import open_transports
from ..kvtransfer.disk.file import DiskFile, Layout
from ..kvtransfer.disk.keeper import saved_blocks
from ..kvtransfer.ranks import OwnRank, Ranks, RankTransport, memory_by_head
from ..kvtransfer.transport import LocalTransport, Transport
from ..protocol.hashing import BlockHash
from .followers import Follower
from .settings import NodeSettings


@dataclass(frozen=True)
class Storage:
    memory: Ranks
    transports: list[Transport]
    block_bytes: int
    tier_blocks: int
    disk_blocks: int = 0
    on_disk: Iterable[tuple[int, BlockHash, int]] = ()  # from an earlier life; read once


def open_storage(
    engine: Engine,
    settings: NodeSettings,
    kv_listener: socket.socket,
    followers: Sequence[Follower] = (),  # all ready
) -> Storage:
    own = open_rank(engine, settings, kv_listener, ranks=1 + len(followers))
    ranks, shared = Ranks([own, *followers], engine.lanes), {*own.transports}
    for ready in (follower.ready.result() for follower in followers):
        if differences := engine.fingerprint.differences(ready.fingerprint):
            raise StartupError(f"this node's ranks differ in {differences}")
        shared &= set(ready.transports)
    transports: list[Transport] = [
        LocalTransport(ranks) if name == LocalTransport.name else RankTransport(transport, ranks)
        for name, transport in own.transports.items()
        if name in shared
    ]
    block_bytes = own.memory.block_bytes * engine.lanes
    storage = Storage(
        ranks, transports, block_bytes, _tier_blocks(engine, settings, len(ranks.all))
    )
    if layout := _disk_layout(engine, settings, 0, len(ranks.all)):
        heads = len(ranks.heads[0])
        found = iter(saved_blocks(layout, heads))
        return replace(storage, disk_blocks=layout.units // heads, on_disk=found)
    return storage


def open_rank(
    engine: Engine, settings: NodeSettings, kv_listener: socket.socket, ranks: int, rank: int = 0
) -> OwnRank:
    pool, tier = engine.pool, None
    if tier_blocks := _tier_blocks(engine, settings, ranks):
        shape, host = (tier_blocks, *pool.shape[1:]), torch.device("cpu")
        tier = allocate_pool(shape, pool.dtype, host, flag="--host-cache-gib")
    layout = _disk_layout(engine, settings, rank, ranks)
    memory = memory_by_head(pool, tier, DiskFile(layout) if layout else None)
    transports = open_transports(
        settings.kv_transport, memory, kv_listener, settings.boot_id, settings.tls
    )
    return OwnRank(memory, transports)


def _tier_blocks(engine: Engine, settings: NodeSettings, ranks: int) -> int:
    return int(settings.host_cache_gib * 2**30 / ranks / engine.pool[0].nbytes)


def _disk_layout(engine: Engine, settings: NodeSettings, rank: int, ranks: int) -> Layout | None:
    if not settings.disk_folder:
        return None
    block, fingerprint = engine.pool[0], engine.fingerprint.digest()
    if not (blocks := int(settings.disk_cache_gib * 2**30 / ranks / block.nbytes)):
        raise StartupError(f"--disk-cache-gib is less than a block, {block.nbytes * ranks:,} bytes")
    units = blocks * len(block)
    return Layout(settings.disk_folder, fingerprint, rank, ranks, units, block[0].nbytes)
