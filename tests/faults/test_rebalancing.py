"""Roles that follow the load, on the production router and nodes in virtual time."""

import asyncio
from contextlib import closing
from functools import partial
from random import Random

import pytest

from batonkv.protocol.generation import Request, Sampling
from batonkv.protocol.messages import Assign
from batonkv.router.contract import Caller
from support.faults.rig import Rig, until
from support.tags import TAG_VOCAB, expected_output

NODES, CONTEXT = 6, 256
FIRST_TOKEN_S, EACH_TOKEN_S = 4.0, 0.15
LONG_PROMPTS, LONG_REPLIES, MIXED = (200, 8), (16, 100), (90, 45)  # tokens in and out


async def is_on_time(fleet, request):
    clock, tokens, first_at = asyncio.get_running_loop().time, [], None
    started = clock()
    with closing(await fleet.start(request, Caller("id", None))) as run:
        async for news in run:
            tokens += [token.id for token in news]
            first_at = first_at or clock()
    assert tokens == expected_output(request, 0, CONTEXT)
    each_s = (clock() - first_at) / (len(tokens) - 1)
    return first_at - started <= FIRST_TOKEN_S and each_s <= EACH_TOKEN_S


def replay(phases, phase_s, prefill, *, rebalance, routers=1, policy="auto", per_second=3.2):
    """The share of requests that were on time, and each phase's last count of prefill nodes."""
    rig, random, requests, splits = Rig(context=CONTEXT), Random(1), [], []

    async def scenario():
        for role in ["prefill"] * prefill + ["decode"] * (NODES - prefill):
            rig.boot(role, 256, max_num_seqs=8, max_num_batched_tokens=128, max_queued=1024)
        for _ in range(routers):
            fleet = await rig.router(policy)
            if rebalance:
                fleet.process.start(fleet.rebalance())
        clock = asyncio.get_running_loop().time
        for length, max_tokens in phases:
            ends_at = clock() + phase_s
            while clock() < ends_at:
                prompt = random.choices(range(TAG_VOCAB), k=length)
                request = Request(prompt=prompt, sampling=Sampling(max_tokens=max_tokens, seed=0))
                fleet = rig.routers[len(requests) % routers]
                requests.append(asyncio.create_task(is_on_time(fleet, request)))
                await asyncio.sleep(random.expovariate(per_second))
            splits.append(sum(view.info.role == "prefill" for view in fleet.nodes.links))
        await asyncio.gather(*requests)

    rig.play(scenario(), limit_s=5000)
    changes = sum(node.core.duty.changes for node in rig.lives)
    return sum(each.result() for each in requests) / len(requests), splits, changes


class TooSmallAGainError(Exception):
    pass


falls_short = pytest.mark.xfail(strict=True, raises=TooSmallAGainError, reason="the load is light")


@pytest.mark.real  # a sweep of several minutes
@pytest.mark.parametrize(
    ("policy", "per_second"),
    [
        pytest.param("auto", 3.2, marks=falls_short),
        pytest.param("auto", 3.6, marks=falls_short),
        ("auto", 3.8),
        ("always", 3.2),
    ],
)
def test_on_a_swinging_load_it_beats_every_fixed_split(policy, per_second):
    play = partial(replay, [LONG_PROMPTS, LONG_REPLIES], 240, policy=policy, per_second=per_second)
    unsplit, *split = (play(prefill, rebalance=False)[0] for prefill in range(NODES))
    moving = play(3, rebalance=True)[0]
    print(f"{policy}, {per_second}: {moving:.1%} against {max(split):.1%}; unsplit {unsplit:.1%}")
    assert moving > max(unsplit, *split)
    if moving <= 1.3 * max(split):
        raise TooSmallAGainError


def test_an_idle_prefill_node_generates_what_the_decode_nodes_have_no_room_for():
    """Five decode nodes are too few for this load, and the last prefill node keeps its role."""
    play = partial(replay, [LONG_REPLIES], 60, 1, per_second=4.6)
    (fixed, *_), (on_time, splits, _) = play(rebalance=False), play(rebalance=True)
    assert splits == [1] and on_time > 1.3 * fixed


def test_a_borrowed_node_keeps_a_seat_for_prompts_whatever_the_routers():
    rig, most = Rig(context=CONTEXT), 0

    async def scenario():
        nonlocal most
        lender, _ = (rig.boot(role, 256, max_num_seqs=4) for role in ("prefill", "decode"))
        for _ in range(2):
            fleet = await rig.router()
            fleet.process.start(fleet.rebalance())
        requests = []
        for turn in range(16):
            request = Request(
                prompt=[turn % TAG_VOCAB, 1], sampling=Sampling(max_tokens=200, seed=0)
            )
            requests.append(asyncio.create_task(is_on_time(rig.routers[turn % 2], request)))
            await asyncio.sleep(0.6)
            most = max(most, lender.core.load().sequences)
        await asyncio.gather(*requests)

    rig.play(scenario())
    assert most == 3


def test_a_small_node_that_stands_in_for_the_last_decode_node_cuts_no_reply_short():
    rig = Rig(block_size=4, context=64)

    async def scenario():
        small, decode = rig.boot("prefill", 6), rig.boot("decode", 16)
        fleet = await rig.router()
        (link,) = (each for view, each in fleet.nodes.links.items() if view.info == small.info)
        link.send(Assign("decode"))
        await until(lambda: link.view.info.role == "decode")
        rig.crash(decode)
        await until(lambda: len(fleet.nodes.links) == 1)
        request = Request(prompt=[1] * 20, sampling=Sampling(max_tokens=30, seed=0))
        asking = asyncio.create_task(rig.ask(fleet, request))
        await asyncio.sleep(1)
        rig.boot("decode", 16, decode.process.host)
        await asking

    rig.play(scenario())


def test_two_routers_follow_a_swing_with_no_change_to_spare():
    _, splits, changes = replay([LONG_REPLIES, LONG_PROMPTS], 120, 4, rebalance=True, routers=2)
    assert splits[0] == 1 and splits[1] >= 4
    assert changes == 3 + splits[1] - 1


def test_a_steady_load_does_not_flap():
    *_, changes = replay([MIXED], 400, 3, rebalance=True, routers=2)
    assert changes <= 1
