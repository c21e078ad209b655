"""A router asks a node for its blocks only while Redis lacks them."""

import asyncio
from types import SimpleNamespace

from batonkv.protocol.generation import Request, Sampling
from support.faults.rig import Rig


def test_a_node_that_redis_lacks_is_heard_directly_until_it_is_back():
    def request(token):
        return Request(prompt=[token] * 200, sampling=Sampling(max_tokens=2, seed=0))

    async def lookup(probes, fingerprint, boot_ids):
        return {boot_id: 0 for boot_id in boot_ids if boot_id not in lacking}

    async def scenario():
        nodes = [rig.boot("both", 128) for _ in range(3)]
        fleet = await rig.router(redis=SimpleNamespace(lookup=lookup))
        await rig.ask(fleet, request(1))
        (holder,) = (node for node in nodes if node.core.decode.totals.prompt_tokens)
        lacking.add(holder.info.boot_id)
        await rig.ask(fleet, request(2))
        assert fleet.nodes.index._held.keys() == lacking
        await rig.ask(fleet, request(1))
        assert sum(node.core.decode.totals.cached_tokens for node in nodes) == 192

        lacking.clear()
        await asyncio.sleep(31)
        await rig.ask(fleet, request(3))
        assert not fleet.nodes.index._held

    rig, lacking = Rig(), set()
    rig.play(scenario())
