"""Where a node's blocks lie, and the transports that reach them."""

import socket
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import torch

from ..checkpoint.cache_layout import CacheLayout
from ..checkpoint.parallelism import Parallelism
from ..common.errors import StartupError
from ..engine.engine import Engine
from ..engine.execution.memory import allocate_pool
from ..kvtransfer.choice import open_transports
from ..kvtransfer.disk.file import DiskFile, Layout
from ..kvtransfer.disk.keeper import saved_blocks, whole_blocks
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


def open_storages(
    engine: Engine,
    settings: NodeSettings,
    kv_listener: socket.socket,
    followers: Mapping[int, Follower],  # by rank, and all ready
) -> list[Storage]:
    """One for each replica."""
    assert engine.layout
    own = open_rank(engine, settings, kv_listener)
    shared, has_disk = {*own.transports}, own.has_disk
    for ready in (follower.ready.result() for follower in followers.values()):
        if differences := engine.fingerprint.differences(ready.fingerprint):
            raise StartupError(f"this node's ranks differ in {differences}")
        shared, has_disk = shared & set(ready.transports), has_disk and ready.has_disk
    storages = []
    for replica in range(engine.node.data):
        members = [followers[rank] if rank else own for rank in engine.node.of_replica(replica)]
        ranks = Ranks([*members], engine.layout.lanes, _stages(engine))
        transports: list[Transport] = [
            LocalTransport(ranks) if name == LocalTransport.name else RankTransport(each, ranks)
            for name, each in own.transports.items()
            if name in shared
        ]
        tier_blocks = _blocks_in(settings.host_cache_gib, engine)
        storage = Storage(ranks, transports, engine.layout.page_bytes(), tier_blocks)
        if has_disk:
            found = iter(saved_blocks([each.on_disk for each in members]))
            blocks = _blocks_in(settings.disk_cache_gib, engine)
            storage = replace(storage, disk_blocks=blocks, on_disk=found)
        for each in members:
            each.on_disk.clear()
        storages.append(storage)
    return storages


def open_rank(
    engine: Engine, settings: NodeSettings, kv_listener: socket.socket, rank: int = 0
) -> OwnRank:
    pool, tier = engine.pool, None
    if tier_blocks := _blocks_in(settings.host_cache_gib, engine):
        shape, host = (tier_blocks, *pool.shape[1:]), torch.device("cpu")
        tier = allocate_pool(shape, pool.dtype, host, flag="--host-cache-gib")
    layout = _disk_layout(engine, settings, rank)
    memory = memory_by_head(pool, tier, DiskFile(layout) if layout else None)
    transports = open_transports(
        settings.kv_transport, memory, kv_listener, settings.boot_id, settings.tls, settings.kv_host
    )
    return OwnRank(memory, transports, whole_blocks(layout, pool.shape[1]) if layout else {})


def _stages(engine: Engine) -> list[CacheLayout]:
    assert engine.layout
    return [engine.layout.of_stage(layers) for layers in engine.node.stages(engine.config)]


def _bytes_on_all_ranks(engine: Engine) -> int:
    """Of a block for each replica."""
    node = engine.node
    return node.data * node.tensor * sum(each.page_bytes(node.tensor) for each in _stages(engine))


def _blocks_in(gib: float, engine: Engine) -> int:
    return int(gib * 2**30 / _bytes_on_all_ranks(engine))


def _disk_layout(engine: Engine, settings: NodeSettings, rank: int) -> Layout | None:
    if not settings.disk_folder:
        return None
    node, block, identity = engine.node, engine.pool[0], engine.fingerprint.digest()
    if not (blocks := _blocks_in(settings.disk_cache_gib, engine)):
        least = _bytes_on_all_ranks(engine)
        raise StartupError(f"--disk-cache-gib is less than a block, {least:,} bytes")
    if node != Parallelism(node.tensor):  # its place on its machine does not say what it holds
        identity += f" {node.place(rank)} of {node.tensor} in {node.stages(engine.config)}"
    place = rank % node.local_ranks, node.local_ranks
    return Layout(settings.disk_folder, identity, *place, blocks * len(block), block[0].nbytes)
