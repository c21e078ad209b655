"""Building a node for each replica. Routers see them as so many nodes, at one address."""

import socket
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ..engine.engine import Engine
from ..engine.execution.lockstep import Lockstep
from ..engine.execution.loop import steps_in_flight
from ..scheduling.pace import pacer_for
from .followers import Follower
from .node import Node
from .replica import Replica
from .settings import NodeSettings, new_boot_id
from .storage import open_storages

if TYPE_CHECKING:
    from ..cluster.redis_index import RedisPublisher


def open_nodes(
    engine: Engine,
    settings: NodeSettings,
    peer_listener: socket.socket,
    kv_listener: socket.socket,
    followers: Mapping[int, Follower],
    publishers: Sequence["RedisPublisher | None"],  # one for each
) -> list[Node]:
    storages = open_storages(engine, settings, kv_listener, followers)
    replicas = [Replica(engine, followers, index) for index in range(len(storages))]
    lockstep, nodes = None, []
    if len(replicas) > 1:
        depth = steps_in_flight(engine.overlap, engine.limits.stages)
        lockstep = Lockstep([each.executor for each in replicas], depth, engine.limits.stages)
    pacer = pacer_for(engine.limits, engine.warm_rates, settings.stream_gap_s)
    for storage, publisher, replica in zip(storages, publishers, replicas, strict=True):
        node = Node(engine, storage, settings, peer_listener, publisher, replica, lockstep, pacer)
        nodes.append(node)
        # Only the first is in the process that has the vision tower.
        engine = replace(engine, vision=None, limits=replace(engine.limits, tower=""))
        settings = replace(settings, boot_id=new_boot_id())
    return nodes
