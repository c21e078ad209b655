"""Faults at exact moments of a hand-off. Each also checks every token, and that pools empty."""

import asyncio
import functools
from random import Random

import pytest

from batonkv.protocol.generation import Request, Sampling
from batonkv.protocol.messages import Cancel, Failure
from batonkv.router.contract import Caller
from batonkv.scheduling.sequence import State
from support.faults.rig import Rig, until
from support.tags import TAG_VOCAB


@pytest.fixture(params=["tcp", "nixl"])
def rig(request):
    return Rig(one_sided=request.param == "nixl")


def played(scenario):
    @functools.wraps(scenario)
    def test(rig, **parameters):
        rig.play(scenario(rig, **parameters))

    return test


def request(length, seed=0, max_tokens=16, priority=0, **options):
    prompt = Random(seed).choices(range(TAG_VOCAB), k=length)
    sampling = Sampling(max_tokens=max_tokens, seed=0, **options)
    return Request(prompt=prompt, sampling=sampling, priority=priority)


def asking(rig, fleet, *arguments, **options):
    return asyncio.create_task(rig.ask(fleet, request(*arguments, **options)))


def is_writing(node):
    return any(fetch.writing for fetch in node.core.receiver.fetches)


def counts(node):
    return node.core.scheduler.cache.counts.prompt


STAGES = {
    "queued": lambda p, d: p.core.scheduler.waiting,
    "mid-prefill": lambda p, d: any(s.computed for s in p.core.scheduler.admitted if s.priority),
    "prefilled": lambda p, d: any(s.final and len(s.blocks) == 4 for s in p.core.holder.pins),
    "mid-transfer": lambda p, d: any(
        f.writing and f.sequence.priority for f in d.core.receiver.fetches
    ),
    "decoding": lambda p, d: any(
        len(s.tokens) > 66 and s.priority for s in d.core.scheduler.admitted
    ),
}


@pytest.mark.parametrize("stage", STAGES)
@played
async def test_cancelling_twice_at_any_stage_frees_both_pools(rig, stage):
    prefill, decode = rig.boot("prefill", 16, max_num_seqs=1), rig.boot("decode", 32)
    fleet = await rig.router()
    ahead = asking(rig, fleet, 100, seed=1)
    await asyncio.sleep(0.02)
    run = await fleet.start(request(64, priority=1), Caller("id", None))
    await until(lambda: STAGES[stage](prefill, decode))
    key = run._attempt.key
    run.close()
    await asyncio.sleep(0.01)
    for node in prefill, decode:
        node.core.handle(Cancel(key), 0.0)
    await ahead
    assert await until(rig.is_empty) < 0.5


@played
async def test_blocks_under_a_stalled_write_return_once_its_holder_is_dead(rig):
    prefill, decode = rig.boot("prefill", 32), rig.boot("decode", 32)
    fleet = await rig.router()
    rig.network.write_delay_s = 1000
    for seed in range(5):
        client = asking(rig, fleet, 100, seed)
        await until(lambda: is_writing(decode))
        await asyncio.sleep(0.1)  # or the cancel may reach the holder before the pull does
        client.cancel()
        await asyncio.sleep(0.5)
        assert bool(decode.pool.num_active) == ("nixl" in decode.info.transports)
        rig.crash(prefill)
        assert await until(lambda: decode.pool.num_available == 32) < 3
        prefill = rig.boot("prefill", 32, prefill.process.host)
        await rig.linked()


@pytest.mark.parametrize("vanishes", [True, False])
def test_a_holder_is_fenced_off_if_its_address_has_vanished_but_not_if_it_is_frozen(vanishes):
    async def scenario():
        prefill, decode = rig.boot("prefill", 32), rig.boot("decode", 64 if vanishes else 80)
        fleet, receiver = await rig.router(), decode.core.receiver
        rig.network.write_delay_s = 3
        clients = [asking(rig, fleet, 40, seed) for seed in range(2)]
        await until(lambda: sum(bool(fetch.writing) for fetch in receiver.fetches) == 2)
        await asyncio.sleep(0.1)
        prefill.process.frozen, rig.network.vanished = (
            True,
            {prefill.process.host} if vanishes else (),
        )
        await asyncio.gather(*clients)
        assert len(receiver.quarantine) == 2
        await asyncio.sleep(20)
        rig.network.vanished = {prefill.process.host}  # a frozen one's backlog fills up
        await asyncio.sleep(70)
        fences = decode.client._transports["nixl"].fences
        assert (fences, len(receiver.quarantine)) == ((1, 0) if vanishes else (0, 2))

        rig.network.write_delay_s = 0
        reader = asking(rig, fleet, 900, seed=2, max_tokens=100)  # in the blocks that were freed
        await until(lambda: any(s.computed >= 900 for s in decode.core.scheduler.admitted))
        rig.network.vanished = ()
        prefill.process.thaw()
        await reader

    rig = Rig()
    rig.play(scenario())


@played
async def test_a_late_write_lands_in_no_live_block(rig):
    _, decode = rig.boot("prefill", 32), rig.boot("decode", 16)
    fleet = await rig.router()
    rig.network.write_delay_s = 3
    client = asking(rig, fleet, 200)
    await until(lambda: is_writing(decode))
    await asyncio.sleep(0.1)
    client.cancel()
    rig.network.write_delay_s = 0
    await asking(rig, fleet, 200, seed=1, max_tokens=50)


def test_a_full_quarantine_falls_back_on_tcp_and_no_request_waits_for_it():
    async def scenario():
        _, decode, spare = rig.boot("prefill", 64), rig.boot("decode", 16), rig.boot("decode", 16)
        fleet = await rig.router()
        spare.process.frozen, rig.network.write_delay_s = True, 100
        await until(lambda: len(fleet.nodes.links) == 2)
        while decode.core.receiver.quarantined_blocks < 4:
            client = asking(rig, fleet, 100, rig.random.random())
            await until(lambda: is_writing(decode))
            await asyncio.sleep(0.1)
            client.cancel()
            await asyncio.sleep(0.1)
        rig.network.write_delay_s = 0
        await asking(rig, fleet, 100)
        assert dict(decode.client.received_blocks) == {"tcp": 7}

        needs_all = asking(rig, fleet, 240)
        await until(lambda: decode.core.scheduler.waiting)
        spare.process.thaw()
        assert await until(needs_all.done, 0.1) < 20
        await needs_all

    rig = Rig()
    rig.play(scenario())


@played
async def test_a_job_that_is_preempted_after_its_receiver_has_reserved(rig):
    prefill, decode = rig.boot("prefill", 14), rig.boot("decode", 20)
    fleet = await rig.router()
    relaxed = asking(rig, fleet, 200)
    await until(lambda: any(s.state is State.LOADING for s in decode.core.scheduler.admitted))
    await asyncio.gather(relaxed, asking(rig, fleet, 80, seed=1, priority=-1))
    assert prefill.core.scheduler.preemptions == 1
    assert decode.core.receiver.outcomes == {"short": 1, "complete": 1}


@played
async def test_a_refusal_after_the_prefill_unpins_at_once(rig):
    prefill, decode = rig.boot("prefill", 16), rig.boot("decode", 16)
    fleet = await rig.router()
    decode.process.frozen = True
    client = asking(rig, fleet, 64)
    await until(lambda: any(pin.final for pin in prefill.core.holder.pins))
    [pinned] = prefill.core.holder.pins
    decode.core.leaving = True
    decode.process.thaw()
    assert await until(lambda: pinned.ended) < 0.1
    await client


@played
async def test_a_receiver_that_pauses_past_the_lease_recomputes(rig):
    prefill, decode = rig.boot("prefill", 8), rig.boot("decode", 32)
    client = asking(rig, await rig.router(silence_s=1000), 100)
    await until(lambda: decode.core.receiver.fetches and prefill.core.scheduler.admitted)
    decode.process.frozen = True
    await until(lambda: not prefill.core.holder.pins)
    prefill.pool.release(prefill.pool.allocate(8))  # as other prompts would
    decode.process.thaw()
    await client
    assert counts(decode)["computed"] == 100


@played
async def test_requests_that_fit_the_decode_pool_only_one_at_a_time(rig):
    _, decode = rig.boot("prefill", 16), rig.boot("decode", 8)
    fleet = await rig.router()
    await asyncio.gather(asking(rig, fleet, 64), asking(rig, fleet, 64, seed=1))
    assert counts(decode)["fetched"] > 0


@played
async def test_a_hand_off_that_waits_past_its_lease_still_comes_from_the_cache(rig):
    _, decode = rig.boot("prefill", 64), rig.boot("decode", 32, max_num_seqs=1)
    one, other = await rig.router(), await rig.router()  # one alone would keep the second back
    first = asking(rig, one, 20, max_tokens=400)
    await until(lambda: decode.core.scheduler.admitted)
    await asyncio.gather(first, asking(rig, other, 100, seed=1))
    assert decode.core.receiver.outcomes["expired"] == 1
    assert counts(decode)["computed"] == 1 + 4


@played
async def test_a_frozen_node_is_given_up_within_five_seconds(rig):
    nodes = rig.boot("both", 32), rig.boot("both", 32)
    client = asking(rig, await rig.router(), 20, max_tokens=100)
    await asyncio.sleep(1)
    busy, idle = sorted(nodes, key=lambda node: node.core.idle)
    busy.process.frozen = True
    assert await until(lambda: idle.core.decode.totals.generated_tokens) < 5
    await client
    busy.process.thaw()


@played
async def test_a_long_step_is_not_taken_for_a_frozen_node(rig):
    node = rig.boot("both", 32)
    fleet = await rig.router()
    node.engine.runner.busy_until = 60
    await asking(rig, fleet, 20)
    assert len(fleet.nodes.links) == 1 and counts(node)["computed"] == 20
    assert not any(counter._value.get() for counter in fleet.metrics.resumes.values())


@pytest.mark.parametrize("loss", ["crash", "cut"])
@played
async def test_only_deaths_without_progress_fail_a_request(rig, loss):
    nodes = [rig.boot("both", 32) for _ in range(3)]
    client = asking(rig, await rig.router(), 400)
    for _ in range(2 if loss == "crash" else 6):
        await asyncio.sleep(0.3)
        [busy] = [node for node in nodes if not node.process.dead and not node.core.idle]
        rig.crash(busy) if loss == "crash" else rig.network.reset(busy.process)
    [outcome] = await asyncio.gather(client, return_exceptions=True)
    assert outcome.code == "nodes_died" if loss == "crash" else outcome is None


@pytest.mark.parametrize("peer_blocks", [8, 64])
@played
async def test_a_drain_takes_seconds_if_a_peer_has_room_and_else_finishes_the_work(
    rig, peer_blocks
):
    leaving, peer = rig.boot("both", 64, grace_s=60), rig.boot("both", peer_blocks)
    fleet = await rig.router()
    peer.core.leaving = True
    await asyncio.sleep(0.5)
    client = asking(rig, fleet, 200, max_tokens=400)
    await until(lambda: leaving.core.decode.totals.generated_tokens > 20)
    peer.core.leaving = False
    seconds = await until(leaving.process.start(leaving.drain()).done)
    rig.crash(leaving)
    await client
    if peer_blocks == 64:
        assert seconds < 3 and counts(peer) == {"computed": 0, "local": 0, "fetched": 200}
    else:
        assert leaving.core.decode.totals.generated_tokens == 400


@played
async def test_a_client_that_never_reads_holds_no_blocks_and_delays_no_one(rig):
    node = rig.boot("both", 8)
    fleet = await rig.router()
    unread = await fleet.start(request(20, max_tokens=100), Caller("id", None))
    await asking(rig, fleet, 100, seed=1)
    await until(lambda: node.core.idle and not node.pool.num_active)
    assert [len(tokens) async for tokens in unread] == [100]
    unread.close()


@played
async def test_a_reply_pauses_while_its_client_is_far_behind(rig):
    node = rig.boot("both", 64)
    fleet = await rig.router(max_unread=60)
    totals, asked = node.core.decode.totals, request(20, max_tokens=200, n=2, logprobs=2)
    client = asyncio.create_task(rig.ask(fleet, asked, reading_s=10))
    await asyncio.sleep(9)
    assert 20 < totals.generated_tokens < 30 and not node.pool.num_active
    await client
    assert fleet.metrics.resumes["paused"]._value.get() > 10


@played
async def test_a_choice_can_be_stopped_while_its_reply_is_paused(rig):
    node = rig.boot("both", 64, max_num_seqs=2)
    fleet = await rig.router(max_unread=10)
    run = await fleet.start(request(20, max_tokens=30, n=2), Caller("id", None))
    await until(lambda: node.core.decode.totals.generated_tokens and node.core.idle)
    run.stop_choice(0)
    assert [token.position async for tokens in run for token in tokens] == list(range(30))
    run.close()


@played
async def test_open_ended_requests_spread_over_pools_of_nearly_equal_size(rig):
    nodes = rig.boot("both", 40), rig.boot("both", 39), rig.boot("both", 20)
    fleet = await rig.router()
    fleet.queue.admission.replies.tokens = 50  # so that all six have room
    runs = [await fleet.start(request(20, seed, 10_000), Caller("id", None)) for seed in range(6)]
    assert {run.decode_node for run in runs} == {f"http://{n.process.host}" for n in nodes[:2]}
    for run in runs:
        run.close()


@pytest.mark.parametrize("refusing_s", [3, 1000])
@played
async def test_the_only_node_is_asked_again_after_a_refusal_but_not_for_ever(rig, refusing_s):
    node = rig.boot("both", 32)
    client = asking(rig, await rig.router(), 20, max_tokens=200)
    await until(lambda: node.core.decode.totals.generated_tokens)
    for _ in range(refusing_s * 100):
        for key in list(node.core.decode.generations.active):
            node.core.decode.fail(key, Failure("unable", "as under a quarantine"))
        if client.done():
            break
        await asyncio.sleep(0.01)
    [outcome] = await asyncio.gather(client, return_exceptions=True)
    assert outcome is None if refusing_s == 3 else outcome.code == "no_node"


@played
async def test_an_idle_node_that_drains_is_not_taken_for_dead(rig):
    node = rig.boot("both", 32)
    [view] = (await rig.router()).nodes.links

    async def drain_and_exit():
        await node.drain()
        rig.crash(node)

    node.process.start(drain_and_exit())
    await until(lambda: not rig.routers[0].nodes.links)
    assert view.load.leaving


@played
async def test_nodes_that_die_before_taking_a_request_do_not_fail_it(rig):
    nodes = [rig.boot("both", 32) for _ in range(3)]
    fleet = await rig.router()
    for node in nodes:
        node.process.frozen = True
    client = asking(rig, fleet, 20)
    for _ in range(2):
        await asyncio.sleep(0.3)
        [host] = [view.address.host for view, link in fleet.nodes.links.items() if link.listeners]
        rig.crash(rig.nodes[host])
    for node in nodes:
        node.process.thaw()
    await client
