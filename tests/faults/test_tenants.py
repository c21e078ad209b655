"""Tenants share the production router and nodes, in virtual time. Every token is checked."""

import asyncio
from contextlib import asynccontextmanager
from itertools import count
from random import Random

import pytest

from batonkv.common.errors import RequestError
from batonkv.protocol.generation import Request, Sampling
from batonkv.router.tenancy.bill import Account
from support.faults.rig import Rig, played, tenants_caller, until
from support.tags import TAG_VOCAB

_SEEDS = count()
FLEETS = {  # roles, blocks and seats: each runs out of something else first
    "seats": (["both"], 1024, 4),
    "blocks": (["prefill", "decode", "decode"], 64, 16),
    "prompts": (["prefill", "decode"], 8192, 256),
}


@pytest.fixture
def rig():
    return Rig(block_size=4, context=256)


def request(length=40, max_tokens=20, priority=0, n=1, seed=None, **fields):
    prompt = Random(next(_SEEDS) if seed is None else seed).choices(range(TAG_VOCAB), k=length)
    sampling = Sampling(max_tokens=max_tokens, seed=0, n=n)
    return Request(prompt=prompt, sampling=sampling, priority=priority, **fields)


async def start_fleet(rig, kind, max_queued=1024):
    roles, blocks, seats = FLEETS[kind]
    for role in roles:
        rig.boot(role, blocks, max_num_seqs=seats, max_queued=max_queued)
    return await rig.router()


@asynccontextmanager
async def flood(rig, fleet, name, clients, asked=request, **terms):
    """Each client sends its next request when its last has ended. Yields the tenant's account."""

    async def client():
        while True:
            await rig.ask(fleet, asked(), caller=tenants_caller(name, account, **terms))

    account = Account()
    tasks = [asyncio.create_task(client()) for _ in range(clients)]
    yield account
    assert not any(task.done() for task in tasks)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


async def seconds_for(rig, fleet, asked, name="quiet", **terms):
    clock = asyncio.get_running_loop().time
    started = clock()
    await rig.ask(fleet, asked, caller=tenants_caller(name, **terms))
    return clock() - started


def served(account):
    return account.prompt_tokens + account.output_tokens


async def ratio_over(seconds, one, other):
    before = served(one), served(other)
    await asyncio.sleep(seconds)
    return (served(one) - before[0]) / (served(other) - before[1])


@pytest.mark.parametrize("kind", FLEETS)
@played
async def test_a_flood_of_500_delays_anothers_first_token_by_one_request_at_most(rig, kind):
    fleet = await start_fleet(rig, kind)
    idle_s = await seconds_for(rig, fleet, request(max_tokens=1))
    running_s = await seconds_for(rig, fleet, request())
    async with flood(rig, fleet, "loud", 500, lambda: request(priority=-1)):
        waits_s = []
        for _ in range(8):
            await asyncio.sleep(rig.random.uniform(0, 2))
            waits_s.append(await seconds_for(rig, fleet, request(max_tokens=1)))
        assert fleet.queue.admission.shares.waiting_of("loud") > 400
    print(f"{kind}: idle {idle_s:.2f} s, a request {running_s:.2f} s, worst {max(waits_s):.2f} s")
    assert max(waits_s) < 3 * idle_s + running_s


@pytest.mark.parametrize("kind", FLEETS)
@pytest.mark.parametrize("light", [{}, {"length": 80, "max_tokens": 5}, {"n": 4}], ids=str)
@played
async def test_flooding_tenants_get_tokens_by_their_weights(rig, kind, light):
    fleet = await start_fleet(rig, kind)
    async with (
        flood(rig, fleet, "heavy", 40, weight=3) as three,
        flood(rig, fleet, "light", 80, lambda: request(**light)) as one,
    ):
        await asyncio.sleep(5)
        ratio = await ratio_over(40, three, one)
    print(f"{kind} {light}: {ratio:.2f}")
    assert ratio == pytest.approx(3, rel=0.15)


@played
async def test_a_latecomer_has_saved_nothing_up_whatever_waits_at_another_priority(rig):
    fleet = await start_fleet(rig, "seats")
    async with (
        flood(rig, fleet, "early", 20) as early,
        flood(rig, fleet, "batch", 20, min_priority=1) as batch,
    ):
        await asyncio.sleep(30)
        async with flood(rig, fleet, "late", 20) as late:
            assert await ratio_over(20, late, early) == pytest.approx(1, rel=0.15)
    assert served(batch) == 0


@played
async def test_a_tenant_with_one_wide_request_at_a_time_keeps_its_debt(rig):
    fleet = await start_fleet(rig, "seats")
    async with (
        flood(rig, fleet, "narrow", 20) as narrow,
        flood(rig, fleet, "wide", 1, lambda: request(n=4, max_tokens=200)) as wide,
    ):
        assert await ratio_over(300, wide, narrow) == pytest.approx(1, rel=0.15)


@played
async def test_a_priority_that_the_file_allows_goes_before_every_share(rig):
    fleet = await start_fleet(rig, "seats")
    async with (
        flood(rig, fleet, "urgent", 20, lambda: request(priority=-5), min_priority=-1) as urgent,
        flood(rig, fleet, "plain", 20, weight=100) as plain,
    ):
        await asyncio.sleep(10)
    assert served(urgent) > 500 and served(plain) == 0


@played
async def test_a_tenant_that_fills_the_queue_is_the_one_turned_away(rig):
    fleet = await start_fleet(rig, "seats", max_queued=8)
    runs = []

    async def places_for(name, **terms):
        before = len(runs)
        with pytest.raises(RequestError, match="queue is full"):
            while True:
                caller = tenants_caller(name, **terms)
                runs.append(await fleet.start(request(max_tokens=99), caller))
                await asyncio.sleep(0.5 * (len(runs) <= 4))
        return len(runs) - before

    assert await places_for("loud") == 4 + 8
    assert await places_for("quiet", weight=3) == 6
    for run in runs:
        run.close()


@played
async def test_kv_is_shared_only_within_a_group_whatever_salt_is_sent(rig):
    fleet = await start_fleet(rig, "prompts")

    async def reuses(name, cache_salt="", **terms):
        caller = tenants_caller(name, **terms)
        await rig.ask(fleet, request(seed=0, cache_salt=cache_salt), caller=caller)
        return caller.bill.account.cached_tokens > 0

    assert [await reuses("a"), await reuses("a"), await reuses("a", "own")] == [False, True, False]
    for name, salt in ("b", ""), ("b", "tenant:a:"), ("b", "a"), ("ao", "wn"):
        assert not await reuses(name, salt)
    assert await reuses("c", kv_group="a")


@played
async def test_a_request_that_fails_over_is_charged_once(rig):
    fleet = await start_fleet(rig, "blocks")
    caller = tenants_caller("a", account := Account())
    client = asyncio.create_task(rig.ask(fleet, request(max_tokens=30, n=2), caller=caller))
    await until(lambda: account.output_tokens > 10)
    rig.crash(next(n for n in rig.lives if n.core.decode.totals.generated_tokens))
    await client
    assert (account.prompt_tokens, account.output_tokens, account.unsettled) == (40, 60, 100)


@played
async def test_a_prompt_that_reached_no_node_is_refunded(rig):
    fleet = await start_fleet(rig, "seats")
    caller = tenants_caller("a", account := Account())
    caller.bill.prepaid = 6 * 40
    runs = [await fleet.start(request(max_tokens=99), caller) for _ in range(6)]
    for run in runs:
        run.close()
    caller.bill.close()
    assert account.prompt_tokens == 4 * 40
    assert account.unsettled == account.output_tokens - 2 * 40
