"""Wiring a node."""

import asyncio
import logging
import os
import socket
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from ..checkpoint.adapter_folder import AdapterFolder
from ..common.errors import StartupError
from ..common.garbage import settle_memory
from ..common.sockets import bound_address, listen
from ..node.app import NodeApp
from ..node.followers import Meet, follow, link_over, report_ready
from ..node.machines import Attach, call_leader
from ..node.metrics import ReplicaMetrics
from ..node.rank_link import RankLink
from ..node.settings import NodeSettings
from ..protocol.cluster import Role
from ..protocol.connection import SECRET_VARIABLE
from .bundle import Packer, card_of
from .certificates import cluster_tls
from .extras import import_extra
from .flags import EngineFlags, ModelFlags, NodeFlags, PortFlags, ProcessFlags, RankFlags
from .process import HttpServer, first_of, new_registry, run_process
from .supervisor.leader import Leader
from .supervisor.ranks import RankGroup
from .supervisor.worker import Worker

log = logging.getLogger(__name__)

if TYPE_CHECKING:
    from ..cluster.redis_index import RedisPublisher
    from ..engine.engine import Engine
    from ..engine.pooling import PoolingEngine


def run_node(
    role: Role,
    model: str,
    source: ModelFlags,
    process: ProcessFlags,
    engine: EngineFlags,
    node: NodeFlags,
    ports: PortFlags,
    router_flags: str = "",
) -> None:
    settings, shape = _node_settings(role, model, process, node), node.parallelism
    ranks = RankGroup(model, source, process, engine, node)
    packer = Packer.of_node(source, process, router_flags)

    async def load(leader: Leader) -> "Engine | PoolingEngine":
        nonlocal settings
        await ranks.claim_disk()
        checkpoint = await asyncio.to_thread(ranks.open)
        pack = partial(packer.pack, checkpoint)
        digest = await asyncio.to_thread(lambda: pack().digest())
        card = await asyncio.to_thread(card_of, model, source, process, digest, checkpoint.folder)
        settings = replace(settings, card=card, pack=pack, disk_folder=ranks.node.disk_cache_dir)
        if checkpoint.pooling:
            return await asyncio.to_thread(ranks.load_pooling, checkpoint)
        return await leader.load(checkpoint, ports.kv_port)

    async def lead(leader: Leader, listener: socket.socket, stop: asyncio.Event) -> None:
        peer_listener = listen(str(bound_address(listener)), ports.peer_port)
        kv_listener = listen(process.host, ports.kv_port)
        publishers = [_publisher(process) for _ in range(shape.data)]
        app = NodeApp(settings.secret, registry := new_registry())
        http = asyncio.create_task(HttpServer(app, grace_s=0).serve([listener]))
        stopping = asyncio.create_task(stop.wait())
        loading = asyncio.create_task(load(leader))
        await first_of(http, stopping, loading, leader.failure)
        if stop.is_set():
            return

        from ..engine.engine import Engine
        from ..node.pooling import PoolingNode
        from ..node.wiring import open_nodes

        if isinstance(loaded := loading.result(), Engine):
            own = replace(settings, kv_host=leader.host if shape.machines > 1 else None)
            listeners = peer_listener, kv_listener
            nodes = open_nodes(loaded, own, *listeners, leader.followers, publishers)
            registry.register(ReplicaMetrics(nodes))
            app.attach(*nodes)
            run, drains = partial(nodes[0].run, *nodes[1:]), [each.drain for each in nodes]
        else:
            app.attach(live := PoolingNode(loaded, settings, peer_listener, registry))
            run, drains = partial(live.run), [live.drain]
        settle_memory()
        running = asyncio.create_task(run())
        leader.serve()
        log.info("ready")
        await first_of(http, stopping, running, leader.failure)
        leader.drain()
        await first_of(running, asyncio.gather(*(drain() for drain in drains)), leader.failure)

    async def main(listener: socket.socket, stop: asyncio.Event) -> None:
        if not settings.secret and not bound_address(listener).is_loopback:
            raise StartupError(
                f"set {SECRET_VARIABLE} to listen on {process.host}, beyond loopback"
            )
        if node.node_rank:
            await Worker(ranks, settings, ports.kv_port).run(listener, stop)
        else:
            async with Leader(ranks, settings, stop) as leader:
                await lead(leader, listener, stop)

    name = "node" if role == "both" else role
    run_process(f"machine {node.node_rank}" if node.node_rank else name, process, main)


def run_follower(
    model: str,
    source: ModelFlags,
    process: ProcessFlags,
    engine: EngineFlags,
    node: NodeFlags,
    place: RankFlags,
) -> None:
    async def main(kv_listener: socket.socket, stop: asyncio.Event) -> None:
        """Signals do not stop it: the leader needs it until the node has drained."""
        ranks, rank = RankGroup(model, source, process, engine, node), place.rank
        settings, shape = _node_settings("both", model, process, node), node.parallelism
        checkpoint = ranks.open()
        if place.leader_fd:
            leader = await link_over(socket.socket(fileno=place.leader_fd))
        else:
            leader = await call_leader(node.master_addr, node.master_port, settings, Attach(rank))
        link = RankLink(leader, "rank 0", node.rank_timeout)
        meet = await link.receive(Meet)
        host = leader.own_host or meet.host
        loaded = ranks.load(checkpoint, rank, (meet.host, meet.port), host)
        from ..node.storage import open_rank

        kv_listener.setblocking(False)
        settings = replace(settings, kv_host=host if shape.machines > 1 else None)
        own = open_rank(loaded, settings, kv_listener, rank)
        await report_ready(link, loaded, own)
        settle_memory()
        samples = rank == shape.sampler(shape.place(rank).replica)
        work = follow(link, loaded, own, samples), link.beat_back()
        await first_of(*map(asyncio.create_task, work))

    run_process(f"rank {place.rank}", process, main)


def _publisher(process: ProcessFlags) -> "RedisPublisher | None":
    if not process.redis_url:
        return None
    import_extra("redis", "--redis-url")
    from ..cluster.redis_index import RedisPublisher

    return RedisPublisher(process.redis_url)


def _node_settings(role: Role, model: str, process: ProcessFlags, node: NodeFlags) -> NodeSettings:
    return NodeSettings(
        role=role,
        model_name=(process.served_model_name or [model])[0],
        secret=os.environ.get(SECRET_VARIABLE, "").strip(),
        kv_transport=node.kv_transport,
        host_cache_gib=node.host_cache_gib,
        disk_folder=node.disk_cache_dir,
        disk_cache_gib=node.disk_cache_gib,
        max_queued=node.max_queued_requests,
        step_timeout_s=node.step_timeout,
        stream_gap_s=node.stream_gap,
        grace_s=process.shutdown_timeout,
        tls=cluster_tls(process),
        adapter_folder=AdapterFolder(process.lora_dir) if process.lora_dir else None,
    )
