"""A hybrid model's promises, on production routers and nodes whose KV is tags."""

import asyncio

import pytest

from batonkv.protocol.generation import Request, Sampling
from batonkv.protocol.groups import Group
from support.driver import tokens
from support.faults.rig import Rig, played, until

WINDOW, STATE = Group("window", pages=2, reach=3), Group("state", pages=5, reach=1)


@pytest.fixture
def rig():
    rig = Rig()
    rig.groups = WINDOW, STATE
    return rig


def request(prompt, max_tokens=4, **sampling):
    return Request(prompt=prompt, sampling=Sampling(max_tokens=max_tokens, seed=0, **sampling))


def counted(rig, origin):
    return sum(node.core.scheduler.cache.counts.prompt[origin] for node in rig.lives)


async def computed_for(rig, fleet, prompt):
    before = counted(rig, "computed")
    await rig.ask(fleet, request(prompt))
    await asyncio.sleep(1)
    return counted(rig, "computed") - before


@pytest.mark.parametrize("policy", ["always", "auto", "never"])
@played
async def test_a_next_turn_and_a_third_sharer_are_hits_wherever_they_go(rig, policy):
    for role in ("prefill", "prefill", "decode", "decode"):
        rig.boot(role, 128)
    fleet = await rig.router(policy)
    shared = [
        await computed_for(rig, fleet, tokens(100) + tokens(50, seed)) for seed in range(1, 6)
    ]
    assert shared == [150, 150, 54, 54, 54]
    next_turn = tokens(100) + tokens(50, seed=5) + tokens(40, seed=9)
    assert await computed_for(rig, fleet, next_turn) == 190 - 144


@played
async def test_three_choices_take_one_transfer_of_a_window_and_a_snapshot(rig):
    rig.boot("prefill", 64)
    decode = rig.boot("decode", 64)
    await rig.ask(await rig.router(), request(tokens(200), 10, n=3))
    assert decode.core.receiver.outcomes == {"complete": 1}
    assert decode.client.received_blocks.total() == 12 + 3 * WINDOW.pages + STATE.pages
    assert counted(rig, "computed") == 200


@pytest.mark.parametrize(
    ("fault", "pages"), [("drain", 16 + 3 * WINDOW.pages + STATE.pages), ("kill", 0)]
)
@played
async def test_a_stream_outlives_its_node_and_a_drain_brings_the_newest_snapshot(rig, fault, pages):
    nodes = [rig.boot("both", 64), rig.boot("both", 64)]
    asking = asyncio.create_task(rig.ask(await rig.router(), request(tokens(40), 330)))
    await until(lambda: any(s.computed > 300 for n in nodes for s in n.core.scheduler.admitted))
    serving, other = sorted(nodes, key=lambda node: node.core.idle)
    if fault == "drain":
        await serving.process.start(serving.drain())
    rig.crash(serving)
    await asking
    assert other.client.received_blocks.total() == pages


@played
async def test_a_tail_comes_back_from_host_memory(rig):
    node = rig.boot("both", 10, tier_blocks=400)
    fleet = await rig.router()
    for seed in range(4):
        await computed_for(rig, fleet, tokens(150, seed))
    assert await computed_for(rig, fleet, tokens(150)) == 150 - 144
    assert node.client.received_blocks["host"]


@played
async def test_a_router_lets_in_as_many_as_their_windows_leave_room_for(rig):
    rig.groups = (Group("window", pages=9, reach=1),)
    node = rig.boot("both", 40)  # one such prompt, if every layer kept every token
    fleet = await rig.router()
    asks = asyncio.gather(*(rig.ask(fleet, request(tokens(600, seed), 80)) for seed in range(3)))
    await until(lambda: asks.done() or len(node.core.scheduler.admitted) == 3)
    assert len(node.core.scheduler.admitted) == 3
    await asks
    assert not node.core.scheduler.preemptions
