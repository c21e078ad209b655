"""A router blames a node only for its own silence, and a request only for deaths under its steps."""

import asyncio

import pytest

from batonkv.protocol.generation import Request, Sampling
from support.faults.rig import Rig, until


def request(first_token=1, tokens=20, **sampling):
    sampling = Sampling(**{"max_tokens": 200, "seed": 0} | sampling)
    return Request(prompt=[first_token] + [2] * (tokens - 1), sampling=sampling)


@pytest.mark.parametrize("seed", range(4))
def test_a_router_that_was_stopped_keeps_its_nodes(seed):
    async def scenario():
        nodes = rig.boot("both", 32), rig.boot("both", 32)
        fleet = await rig.router()
        views = set(fleet.nodes.links)
        client = asyncio.create_task(rig.ask(fleet, request()))
        await until(lambda: any(node.core.decode.totals.generated_tokens for node in nodes))
        rig.stop_for(fleet.process, 6)
        await client
        assert set(fleet.nodes.links) == views

    rig = Rig(seed)
    rig.play(scenario())
