"""A node is blamed only for its own silence, and a request only for deaths under its steps."""

import asyncio
from contextlib import closing

import pytest

from batonkv.protocol.generation import Request, Sampling
from batonkv.router.contract import Caller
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


async def read(fleet, request):
    with closing(await fleet.start(request, Caller("id", None))) as run:
        return [token async for tokens in run for token in tokens]


def test_two_deaths_fail_no_request_that_was_streaming_or_queued():
    async def scenario():
        rig.boot("prefill", 512, max_num_seqs=64)
        first, second = (rig.boot("decode", 512, max_num_seqs=128) for _ in range(2))
        fleet = await rig.router("never")
        streams = [request(i % 6, 20 + i, max_tokens=30) for i in range(40)]
        clients = asyncio.gather(*(rig.ask(fleet, each) for each in streams))
        await until(lambda: first.core.decode.totals.generated_tokens > 30)
        # Once no prompt is half done, each of its requests is streaming or queued.
        await until(lambda: all(s.sampling and s.pending for s in first.core.scheduler.admitted))
        rig.crash(first)
        await until(lambda: len(second.core.scheduler.waiting) > 15)
        await asyncio.sleep(0.1)
        rig.crash(second)
        await clients

    rig = Rig(context=128)
    rig.play(scenario())


@pytest.mark.parametrize("deaths", [2, 3])
def test_a_beam_search_outlives_two_deaths_but_not_three(deaths):
    async def scenario():
        nodes = [rig.boot("both", 64) for _ in range(4)]
        client = asyncio.create_task(read(await rig.router(), request(n=2, beam_search=True)))
        for _ in range(deaths):
            await asyncio.sleep(3)
            rig.crash(*(node for node in nodes if not node.process.dead and not node.core.idle))
        [outcome] = await asyncio.gather(client, return_exceptions=True)
        assert len(outcome) == 400 if deaths == 2 else outcome.code == "nodes_died"

    rig = Rig()
    rig.play(scenario())


@pytest.mark.parametrize(("position", "killed"), [(0, 2), (10, 3)])
def test_a_request_that_kills_its_node_fails_alone(position, killed):
    def plant(node):
        def launch(step, launch=node.engine.runner.launch):
            draws = [chunk.draw for chunk in step.chunks if chunk.draw]
            if any(draw.sampling.seed == 666 and draw.position == position for draw in draws):
                asyncio.get_running_loop().call_later(0.005, rig.crash, node)
            return launch(step)

        node.engine.runner.launch = launch
        return node

    async def scenario():
        nodes = [plant(rig.boot("both", 128, max_num_seqs=1, overlap=False)) for _ in range(5)]
        fleet = await rig.router()
        killer = asyncio.create_task(rig.ask(fleet, request(seed=666, max_tokens=20)))
        others = [rig.ask(fleet, request(3, max_tokens=20)) for _ in range(12)]
        outcome, *rest = await asyncio.gather(killer, *others, return_exceptions=True)
        assert outcome.code == "nodes_died" and not any(rest)
        assert sum(node.process.dead for node in nodes) == killed

    rig = Rig()
    rig.play(scenario())
