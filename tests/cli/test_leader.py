"""What a node's first rank blames when a step fails."""

import asyncio
import socket

import pytest

from batonkv.cli.flags import EngineFlags, ModelFlags, NodeFlags, ProcessFlags
from batonkv.cli.run_node import _node_settings
from batonkv.cli.supervisor.leader import Leader
from batonkv.cli.supervisor.ranks import RankGroup
from batonkv.common.errors import RankLostError
from batonkv.node.followers import link_over


@pytest.mark.parametrize(("is_lost", "blamed"), [(True, RankLostError), (False, ExceptionGroup)])
def test_a_step_that_fails_just_before_a_link_closes_is_put_down_to_that_rank(is_lost, blamed):
    process, node = ProcessFlags(), NodeFlags(tensor_parallel_size=2)
    ranks = RankGroup("model", ModelFlags(), process, EngineFlags(), node)
    ours, theirs = socket.socketpair()

    async def lead():
        settings = _node_settings("both", "model", process, node)
        async with Leader(ranks, settings, asyncio.Event()) as leader:
            leader._follow(1, await link_over(ours))
            leader.followers[1].ready.set_result(None)
            if is_lost:
                theirs.close()
            raise ExceptionGroup("steps", [RuntimeError("a collective has failed")])

    with ours, theirs, pytest.raises(blamed):
        asyncio.run(lead())
