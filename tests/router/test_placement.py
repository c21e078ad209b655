from collections import Counter

import pytest

from batonkv.bench.simulator.fleet import view_of
from batonkv.cluster.index import Probes
from batonkv.protocol.cluster import Load, Rates
from batonkv.protocol.generation import Request, Sampling
from batonkv.protocol.hashing import chain_hashes, root_hash
from batonkv.router.dispatch import candidates, commit
from batonkv.router.placement import PlacementQuery, place
from batonkv.scheduling.settings import SchedulerSettings
from support.models import ids

RATES = Rates(compute_tokens_per_s=2000, fetch_tokens_per_s=40_000, decode_step_s=0.01)


def node(name, role, num_blocks=10_000, rates=RATES, **load):
    limits = SchedulerSettings(num_blocks, 16, 8192, 256, 512)
    return view_of(name, role, limits, Load(rates=rates, **load))


def send(nodes, prompt, held=None, disaggregate="auto", output_tokens=64):
    """Place a request and count it against its nodes, as a router does."""
    (group,) = candidates(nodes, len(prompt), len(prompt) + output_tokens, under_way=False)
    probes = Probes.of(chain_hashes(root_hash(), prompt[:-1], 16), 16)
    query = PlacementQuery(len(prompt), 1, output_tokens, probes, held or {})
    placement = place(query, group.generators, group.prefillers, group.holders, disaggregate)
    request = Request(prompt=prompt, sampling=Sampling(max_tokens=output_tokens, seed=0))
    commit("key", request, None, query, placement)
    (placement.prefill or placement.decode).node.promise(probes.keys)
    return placement


def pair(**prefill_load):
    return [node("p", "prefill", **prefill_load), node("d", "decode")]


@pytest.mark.parametrize(
    ("tokens", "held", "disaggregate", "reason"),
    [
        (200, {}, "auto", "prefilled"),
        (900, {}, "auto", "prefilled"),
        (8, {}, "auto", "computed"),
        (900, {"d": 896}, "auto", "cached"),
        (8, {}, "always", "prefilled"),
        (900, {}, "never", "computed"),
    ],
)
def test_only_a_prompt_that_would_stall_streams_goes_through_a_prefill_node(
    tokens, held, disaggregate, reason
):
    assert send(pair(), ids(tokens), held, disaggregate).reason == reason


def test_swamped_prefill_nodes_are_bypassed():
    assert send(pair(queued_tokens=20_000), ids(500)).reason == "computed"


def test_running_streams_are_worth_a_longer_wait_for_a_prefill_node():
    nodes = [node("p", "prefill", queued_tokens=20_000), node("d", "decode", sequences=100)]
    assert send(nodes, ids(500)).reason == "prefilled"


@pytest.mark.parametrize("warm", [{}, {"p0": 496}])
def test_a_hot_prefix_spreads(warm):
    nodes = [*(node(f"p{i}", "prefill") for i in range(3)), node("d", "decode")]
    placements = [send(nodes, ids(500) + ids(40, seed), warm) for seed in range(1, 61)]
    jobs = Counter(each.prefill.node.boot_id for each in placements if each.prefill)
    assert set(jobs) == {"p0", "p1", "p2"}
    assert max(jobs.values()) <= 30


def test_an_idle_repeat_goes_to_the_warm_node():
    placement = send([node(name, "both") for name in "abc"], ids(500), {"b": 496})
    assert (placement.decode.node.boot_id, placement.reason) == ("b", "cached")


def test_a_repeat_is_fetched_from_a_warm_node_that_is_busy():
    nodes = [node("a", "both"), node("b", "both", queued_tokens=4000)]
    decode = send(nodes, ids(500), {"b": 496}).decode
    assert (decode.node.boot_id, decode.holder.boot_id, decode.reused_tokens) == ("a", "b", 496)


def test_a_repeat_is_computed_again_when_the_link_is_slower_than_that():
    slow_link = Rates(2000, 500, 0.01)
    nodes = [node("a", "both", rates=slow_link), node("b", "both", queued_tokens=4000)]
    assert send(nodes, ids(500), {"b": 496}).reason == "computed"


def test_a_prompt_that_is_being_computed_draws_its_twin():
    nodes = [node(name, "both") for name in "ab"]
    first, twin = send(nodes, ids(500)), send(nodes, ids(500))
    assert twin.decode.node is first.decode.node


def test_a_faster_node_gets_more_of_a_burst():
    nodes = [node("slow", "both"), node("fast", "both", rates=Rates(8000, 40_000, 0.01))]
    chosen = Counter(send(nodes, ids(300, seed)).decode.node.boot_id for seed in range(40))
    assert chosen["fast"] > 2 * chosen["slow"] > 0


def test_each_role_caches_prompts_in_proportion_to_its_memory():
    kept = [
        send([node("p", "prefill", 30_000), node("d", "decode")], ids(300, seed)).prefill_keeps
        for seed in range(400)
    ]
    assert sum(kept) / len(kept) == pytest.approx(0.75, abs=0.06)


def test_the_decode_node_caches_a_turn_that_is_mostly_reply():
    for seed in range(20):
        placement = send(pair(), ids(300, seed), output_tokens=400)
        assert placement.prefill
        assert not placement.prefill_keeps
