from batonkv.bench.simulator.fleet import view_of
from batonkv.cluster.index import Probes
from batonkv.protocol.cluster import HeldAdapters, Load, Rates
from batonkv.protocol.generation import Request, Sampling
from batonkv.router.dispatch import candidates, commit
from batonkv.router.placement import PlacementQuery, place
from batonkv.scheduling.settings import SchedulerSettings


def node(name, role="decode", held="", spare_slots=4, **load):
    adapters = HeldAdapters(tuple(held), spare_slots, load_s=0.2)
    load = Load(rates=Rates(2000, 40_000, 0.01), held_adapters=adapters, **load)
    return view_of(name, role, SchedulerSettings(10_000, 16, 8192, 256, 512), load)


def send(nodes, adapter):
    """The names of its prefill node, if it has one, and of its decode node."""
    (group,) = candidates(nodes, 8, 72, under_way=False)
    query = PlacementQuery(8, 1, 64, Probes.of([], 16), {}, adapter=adapter)
    placement = place(query, group.generators, group.prefillers, group.holders, "always")
    request = Request(prompt=[5] * 8, sampling=Sampling(max_tokens=64, seed=0))
    commit("key", request, None, query, placement)
    return "".join(plan.node.boot_id for plan in (placement.prefill, placement.decode) if plan)


def test_both_roles_go_to_the_nodes_that_hold_the_adapter():
    nodes = [node("p", "prefill", "a"), node("q", "prefill", "b"), node("d", held="b")]
    nodes.append(node("e", held="a"))
    assert [send(nodes, name) for name in "aabba"] == ["pe", "pe", "qd", "qd", "pe"]


def test_a_load_counts_before_the_node_has_reported_it():
    nodes = [node("d"), node("e")]
    assert [send(nodes, name) for name in "aabbab"] == [*"ddeede"]


def test_a_popular_adapter_spreads():
    nodes = [node("d", held="a"), node("e")]
    chosen = [send(nodes, "a") for _ in range(40)]
    assert chosen[:10] == ["d"] * 10 and chosen.count("e") > 15


def test_a_node_with_a_spare_slot_is_worth_some_crowding():
    assert send([node("d", held="bc", spare_slots=0), node("e", sequences=9)], "a") == "e"
