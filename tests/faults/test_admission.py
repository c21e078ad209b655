"""Requests wait in the router until a node has room. Each test also checks every token."""

import asyncio
import functools
from random import Random
from unittest.mock import patch

import pytest
from msgspec.structs import replace

from batonkv.common.errors import RequestError
from batonkv.protocol.generation import Request, Sampling
from batonkv.router.contract import Caller
from batonkv.router.room import Room
from support.faults.rig import Rig, played, until
from support.tags import TAG_VOCAB


@pytest.fixture
def rig():
    return Rig(block_size=4, context=256)


def request(length, seed, max_tokens=20, priority=0, n=1):
    prompt = Random(seed).choices(range(TAG_VOCAB), k=length)
    sampling = Sampling(max_tokens=max_tokens, seed=0, n=n)
    return Request(prompt=prompt, sampling=sampling, priority=priority)


async def ending_order(rig, fleet, **requests):
    """The names of requests, sent in this order. Those whose names start alike are one party."""
    ended, callers = [], {name[0]: Caller(name[0], None) for name in requests}

    async def ask(name):
        await rig.ask(fleet, requests[name], caller=callers[name[0]])
        ended.append(name)

    await asyncio.gather(*map(ask, requests))
    return ended


@pytest.mark.parametrize("admitting", [True, False])
@played
async def test_an_overloaded_split_fleet_computes_each_prompt_once(rig, admitting, monkeypatch):
    if not admitting:
        monkeypatch.setattr(Room, "takes", lambda room, ticket: True)
    roles = "prefill", "decode", "decode"
    cores = [rig.boot(role, 128, max_num_batched_tokens=256).core for role in roles]
    fleet = await rig.router()
    await asyncio.gather(*(rig.ask(fleet, request(100, seed, 60)) for seed in range(40)))
    counts = [core.scheduler.cache.counts for core in cores]
    twice = sum(each.prompt["computed"] for each in counts) - 40 * 100
    assert sum(core.receiver.discarded_tokens for core in cores) == pytest.approx(twice, rel=0.05)
    twice += sum(each.recomputed for each in counts)
    assert twice < 0.02 * 40 * 100 if admitting else twice > 0.3 * 40 * 100


@played
async def test_requests_that_fit_do_not_wait_even_if_only_by_sharing_a_prefix(rig):
    node = rig.boot("both", 64, max_num_batched_tokens=256)
    fleet = await rig.router()
    shared = request(160, 0, max_tokens=8)
    requests = [replace(shared, prompt=[*shared.prompt, i]) for i in range(6)]
    clients = asyncio.gather(*(rig.ask(fleet, each) for each in requests))
    await until(lambda: len(node.core.scheduler.admitted) == 6 or clients.done())
    assert not clients.done()
    await clients


@played
async def test_the_queue_goes_by_priority_and_a_long_prompt_is_not_overtaken(rig):
    rig.boot("both", 32)
    sent = {"a": request(40, 0), "b": request(100, 1), "c": request(8, 2, 2)}
    sent |= {"d": request(100, 3, priority=1), "e": request(100, 4)}
    order = await ending_order(rig, await rig.router(), **sent)
    assert order[0] == "a" and order[-2:] == ["e", "d"]


@pytest.mark.parametrize("routers", [1, 2])
@played
async def test_an_urgent_request_does_not_wait_for_those_that_it_may_preempt(rig, routers):
    node = rig.boot("both", 64, max_num_batched_tokens=256)
    first, *_, last = [await rig.router() for _ in range(routers)] * 2
    idler = asyncio.create_task(rig.ask(first, request(120, 0, 60, priority=1)))
    equal = asyncio.create_task(rig.ask(last, request(8, 1, 60)))
    await until(lambda: node.core.decode.totals.generated_tokens > 10)
    await rig.ask(last, request(140, 2, 2))
    assert not idler.done() and not equal.done() and node.core.scheduler.preemptions == 1
    await asyncio.gather(idler, equal)


@pytest.mark.parametrize("wide", [request(8, 0, n=8), request(200, 0, 1)], ids=["seats", "prompts"])
@played
async def test_a_request_of_many_prompts_takes_turns_with_its_equals(rig, wide):
    rig.boot("both", 1024, max_num_seqs=16)
    prompts = [request(len(wide.prompt), seed).prompt for seed in range(16)]
    sent = {f"wide {i}": replace(wide, prompt=prompt) for i, prompt in enumerate(prompts)}
    order = await ending_order(rig, await rig.router(), **sent, other=request(8, 99, 1))
    assert order.index("other") <= 3


@played
async def test_a_request_of_many_prompts_is_not_starved_by_a_stream_of_others(rig):
    rig.boot("both", 64, max_num_seqs=2)
    fleet = await rig.router()

    async def loop():
        while not wide.done():
            await rig.ask(fleet, request(8, 0, 5))

    prompts = {f"wide {i}": request(8, i, 5) for i in range(6)}
    wide = asyncio.create_task(ending_order(rig, fleet, **prompts))
    async with asyncio.timeout(60):
        await asyncio.gather(wide, *(loop() for _ in range(6)))


@played
async def test_a_request_that_only_a_full_node_can_hold_keeps_no_one_from_the_others(rig):
    rig.boot("both", 64, max_num_seqs=1), rig.boot("both", 16)
    sent = {"a": request(100, 0), "b": request(100, 1), "c": request(8, 2, 2)}
    assert await ending_order(rig, await rig.router(), **sent) == ["c", "a", "b"]


@played
async def test_past_the_nodes_queue_limits_a_request_gets_a_429_at_once(rig):
    nodes = [rig.boot("both", 64, max_num_seqs=1, max_queued=2) for _ in range(2)]
    fleet = await rig.router()
    running = asyncio.gather(*(rig.ask(fleet, request(8, seed)) for seed in range(2)))
    await until(lambda: all(node.core.decode.totals.generated_tokens for node in nodes))
    runs = [await fleet.start(request(8, 0), Caller("id", None)) for _ in range(4)]
    assert fleet.describe()["waiting"] == 4
    with pytest.raises(RequestError, match="queue is full") as refusal:
        await fleet.start(request(8, 0), Caller("id", None))
    assert refusal.value.status == 429
    assert not fleet.metrics.finished["abort"].collect()[0].samples[0].value
    runs.pop().close()  # a client that hangs up gives its place back
    await rig.ask(fleet, request(8, 0))
    await running
    for run in runs:
        run.close()


@played
async def test_only_a_client_that_has_had_nothing_is_turned_away_by_the_queue_timeout(rig):
    nodes = [rig.boot("both", 64, max_num_seqs=1) for _ in range(2)]
    fleet = await rig.router(queue_timeout_s=1)
    sent = {name: request(8, 0, 60) for name in ("other", "wide 1", "wide 2")}
    served = asyncio.create_task(ending_order(rig, fleet, **sent))
    await until(lambda: all(node.core.decode.totals.generated_tokens for node in nodes))
    rig.crash(nodes[0])  # its request waits for longer than the time-out, too
    late = asyncio.create_task(fleet.start(request(8, 1), Caller("id", None)))
    assert await until(late.done) == pytest.approx(1, abs=0.01)
    assert (late.exception().status, late.exception().code) == (429, "overloaded")
    assert len(await served) == 3


@pytest.mark.parametrize("queue_timeout_s", [None, 0.5])
@played
async def test_an_accepted_clients_next_prompt_waits_out_any_overload(rig, queue_timeout_s):
    node = rig.boot("both", 64, max_num_seqs=1, max_queued=1)
    fleet = await rig.router(queue_timeout_s=queue_timeout_s)
    running = asyncio.create_task(rig.ask(fleet, request(8, 0, 60)))
    await until(lambda: node.core.decode.totals.generated_tokens)
    accepted = (Caller("id", None, accepted=True) for _ in range(3))
    await asyncio.gather(running, *(rig.ask(fleet, request(8, 1), caller=c) for c in accepted))


@played
async def test_waiting_requests_get_a_503_when_no_node_is_left(rig):
    node = rig.boot("both", 64, max_num_seqs=1)
    fleet = await rig.router(node_wait_s=2)
    clients = [asyncio.create_task(rig.ask(fleet, request(8, seed))) for seed in range(3)]
    await until(lambda: node.core.decode.totals.generated_tokens)
    rig.crash(node)
    errors = await asyncio.gather(*clients, return_exceptions=True)
    assert [error.status for error in errors] == [503] * 3


@played
async def test_a_nodes_queue_time_includes_the_wait_in_the_router(rig):
    node, waits_s = rig.boot("both", 64, max_num_seqs=1), []
    node.core.decode.on_queue_time = waits_s.append
    await ending_order(rig, await rig.router(), a=request(8, 0, 60), b=request(8, 1))
    assert waits_s[0] < 0.1 and waits_s[1] > 2


def test_at_five_times_its_capacity_a_split_fleet_keeps_its_throughput():
    def replies_per_s(load):
        """Of 80 requests; and the share of their prompts that was computed twice."""

        async def scenario():
            roles = "prefill", "decode", "decode"
            cores = [rig.boot(role, 128, max_num_batched_tokens=256).core for role in roles]
            fleet, clock = await rig.router(), asyncio.get_running_loop().time
            started = clock()
            await load(
                lambda seed: rig.ask(fleet, request(100, seed, Random(seed).randint(20, 80)))
            )
            counts = [core.scheduler.cache.counts for core in cores]
            twice = sum(each.prompt["computed"] + each.recomputed for each in counts) - 80 * 100
            result.extend([80 / (clock() - started), twice / (80 * 100)])

        rig, result = Rig(block_size=4, context=256), []
        rig.play(scenario())
        return result

    async def in_turns(clients, ask):
        async def client():
            for seed in seeds:
                await ask(seed)

        seeds = iter(range(80))
        await asyncio.gather(*(client() for _ in range(clients)))

    async def at_rate(per_s, ask):
        async with asyncio.TaskGroup() as clients:
            for seed in range(80):
                clients.create_task(ask(seed))
                await asyncio.sleep(1 / per_s)

    # Of 6, 8 and 12 clients, these numbers do best. Without admission, 12 keep a computed prompt
    # ready for each gap, and compute 15% twice.
    own, _ = replies_per_s(functools.partial(in_turns, 8))
    with patch.object(Room, "takes", lambda room, ticket: True):
        unadmitted, _ = replies_per_s(functools.partial(in_turns, 12))
    overloaded, twice = replies_per_s(functools.partial(at_rate, 5 * max(own, unadmitted)))
    print(
        f"{overloaded / own:.1%} and {overloaded / unadmitted:.1%} of the peaks; {twice:.1%} twice"
    )
    assert twice < 0.02 and overloaded > 0.9 * own and overloaded > 0.8 * unadmitted
