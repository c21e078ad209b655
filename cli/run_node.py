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
from ..kvtransfer.disk.folder import claim_folder
from ..node.app import NodeApp
from ..node.followers import Ready, follow, link_over
from ..node.metrics import NodeMetrics
from ..node.settings import NodeSettings
from ..protocol.cluster import Role
from ..protocol.connection import SECRET_VARIABLE
from .bundle import Packer, card_of
from .certificates import cluster_tls
from .extras import import_extra
from .flags import EngineFlags, ModelFlags, NodeFlags, PortFlags, ProcessFlags, RankFlags
from .process import HttpServer, first_of, new_registry, run_process
from .supervisor.ranks import RankGroup

log = logging.getLogger(__name__)

if TYPE_CHECKING:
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
    settings = _node_settings(role, model, process, node)
    ranks = RankGroup(model, source, process, engine, node)
    packer = Packer.of_node(source, process, router_flags)

    async def load() -> "Engine | PoolingEngine":
        nonlocal settings
        if directory := node.disk_cache_dir:
            size, wait_s = node.tensor_parallel_size, node.disk_cache_wait
            own = await asyncio.to_thread(claim_folder, directory, size, wait_s)
            settings = replace(settings, disk_folder=own)
            ranks.node = replace(node, disk_cache_dir=own)
        checkpoint = await asyncio.to_thread(ranks.open)
        pack = partial(packer.pack, checkpoint)
        digest = await asyncio.to_thread(lambda: pack().digest())
        card = await asyncio.to_thread(card_of, model, source, process, digest, checkpoint.folder)
        settings = replace(settings, card=card, pack=pack)
        if checkpoint.pooling:
            return await asyncio.to_thread(ranks.load_pooling, checkpoint)
        return await ranks.lead(checkpoint, ports.kv_port)

    async def main(listener: socket.socket, stop: asyncio.Event) -> None:
        if not settings.secret and not bound_address(listener).is_loopback:
            raise StartupError(
                f"set {SECRET_VARIABLE} to listen on {process.host}, beyond loopback"
            )
        peer_listener = listen(process.host, ports.peer_port)
        kv_listener = listen(process.host, ports.kv_port)
        publisher = None
        if process.redis_url:
            import_extra("redis", "--redis-url")
            from ..cluster.redis_index import RedisPublisher

            publisher = RedisPublisher(process.redis_url)

        app = NodeApp(settings.secret, registry := new_registry())
        http = asyncio.create_task(HttpServer(app, grace_s=0).serve([listener]))
        stopping = asyncio.create_task(stop.wait())
        loading = asyncio.create_task(load())
        await first_of(http, stopping, loading)
        if stop.is_set():
            return

        from ..engine.engine import Engine
        from ..node.node import Node
        from ..node.pooling import PoolingNode
        from ..node.storage import open_storage

        live: Node | PoolingNode
        if isinstance(loaded := loading.result(), Engine):
            storage = open_storage(loaded, settings, kv_listener, ranks.followers)
            live = Node(loaded, storage, settings, peer_listener, publisher, ranks.followers)
            registry.register(NodeMetrics(live))
        else:
            live = PoolingNode(loaded, settings, peer_listener, registry)
        settle_memory()
        running = asyncio.create_task(live.run())
        app.attach(live)
        log.info("ready")
        await first_of(http, stopping, running, *ranks.watchers)
        await first_of(running, asyncio.create_task(live.drain()), *ranks.watchers)

    run_process("node" if role == "both" else role, process, main)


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
        ranks = RankGroup(model, source, process, engine, node)
        loaded = ranks.load(ranks.open(), place)
        from ..node.storage import open_rank

        kv_listener.setblocking(False)
        settings = _node_settings("both", model, process, node)
        own = open_rank(loaded, settings, kv_listener, node.tensor_parallel_size, place.rank)
        link = await link_over(socket.socket(fileno=place.leader_fd))
        settle_memory()
        link.send(Ready(loaded.fingerprint, list(own.transports)))
        await follow(link, loaded.runner.launch, own, loaded.lora)

    run_process(f"rank {place.rank}", process, main)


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
        grace_s=process.shutdown_timeout,
        tls=cluster_tls(process),
        adapter_folder=AdapterFolder(process.lora_dir) if process.lora_dir else None,
    )
