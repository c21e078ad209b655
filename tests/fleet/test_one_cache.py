"""The fleet as one cache: two routers, a real Redis, and the nodes' counters as proof."""

import signal
from contextlib import ExitStack, contextmanager
from itertools import count
from types import SimpleNamespace

import pytest

from batonkv.cluster.redis_index import set_name
from batonkv.protocol.cluster import Fingerprint
from support.fleet import cached_tokens, eventually, fleet, node, router, token_ids, wait_linked
from support.models import assert_greedy, ids
from support.redis import PASSWORD, RedisServer

seeds = count(1)


def cold(length):
    return ids(length, seed=next(seeds))


@pytest.fixture(scope="module")
def shared(tiny_model):
    with ExitStack() as stack:
        redis = stack.enter_context(RedisServer())
        flags = "--redis-url", redis.url
        roles = "prefill", "prefill", "decode", "decode"
        nodes = [stack.enter_context(node(role, tiny_model, *flags)) for role in roles]
        routers = [
            stack.enter_context(router(tiny_model, nodes, *flags, f"--disaggregate={mode}"))
            for mode in ("always", "auto")
        ]
        for front in routers:
            wait_linked(front, len(nodes))
        routers[0].complete(cold(100))  # Redis starts late, and nothing waits for it
        assert routers[0].cluster()["index"] == "redis (down)"
        redis.start()
        yield SimpleNamespace(redis=redis, nodes=nodes, routers=routers, model=tiny_model)


def sets(shared):
    nodes = shared.routers[0].cluster()["nodes"]
    return {set_name(Fingerprint(**n["fingerprint"]).digest(), n["boot_id"]) for n in nodes}


def wait_indexed(shared):
    """Until every router uses Redis, and Redis has heard all that the nodes hold."""
    for front in shared.routers:
        eventually(lambda f=front: f.complete(cold(20), 1) and f.cluster()["index"] == "redis")

    def caught_up():
        held = sum(n.metric("batonkv_kv_blocks", state="cached") for n in shared.nodes)
        return sum(shared.redis.client.scard(name) - 1 for name in sets(shared)) == held

    eventually(caught_up)


@contextmanager
def computed_in(nodes):
    total = SimpleNamespace(tokens=-sum(n.prompt_tokens("computed") for n in nodes))
    yield total
    total.tokens += sum(n.prompt_tokens("computed") for n in nodes)


def assert_a_repeat_is_reused(shared, prompt, front):
    with computed_in(shared.nodes) as computed:
        reply = front.complete(prompt)
    assert (cached_tokens(reply), computed.tokens) == (len(prompt) - 4, 4)
    assert_greedy(shared.model, prompt, token_ids(reply))


@pytest.mark.parametrize("first", [0, 1])
def test_a_prompt_is_computed_once_whichever_router_gets_it(shared, first):
    shared.routers[first].complete(prompt := cold(804))
    for front in shared.routers * 2:
        wait_indexed(shared)
        assert_a_repeat_is_reused(shared, prompt, front)


def test_the_next_turn_reuses_what_the_decode_node_generated(shared):
    always = shared.routers[0]
    history = cold(200)
    history += token_ids(always.complete(history, 600)) + cold(50)
    wait_indexed(shared)
    with computed_in(shared.nodes) as computed:
        reply = always.complete(history)
    assert "x-batonkv-prefill-node" in reply.headers
    assert 50 <= computed.tokens <= 50 + 16
    assert_greedy(shared.model, history, token_ids(reply))


def test_tenants_with_different_salts_share_nothing(shared):
    prompt, hits = cold(404), []
    for salt in ("a", "b", None, "a"):
        wait_indexed(shared)
        hits.append(cached_tokens(shared.routers[1].complete(prompt, cache_salt=salt)))
    assert hits == [0, 0, 0, 400]


@pytest.mark.parametrize("fault", ["flush", "restart", "rollback", "freeze"])
def test_requests_go_on_and_the_index_heals(shared, fault):
    redis, front = shared.redis, shared.routers[1]
    wait_indexed(shared)
    if fault == "rollback":
        redis.client.save()
    front.complete(prompt := cold(804))
    wait_indexed(shared)
    if fault == "flush":
        redis.client.flushall()
    elif fault == "freeze":
        redis.process.send_signal(signal.SIGSTOP)
    else:
        redis.stop()
    assert_greedy(shared.model, other := cold(100), token_ids(front.complete(other)))
    if fault == "freeze":
        assert_a_repeat_is_reused(shared, prompt, front)  # the nodes now tell the router directly
        redis.process.send_signal(signal.SIGCONT)
    elif fault != "flush":
        redis.start()
    wait_indexed(shared)
    assert_a_repeat_is_reused(shared, prompt, shared.routers[0])


def test_while_redis_is_full_nodes_say_so_and_prompts_are_still_found(shared):
    front = shared.routers[1]
    wait_indexed(shared)
    shared.redis.client.config_set("maxmemory", 1)
    try:
        eventually(lambda: not any(n.metric("batonkv_redis_up") for n in shared.nodes))
        eventually(lambda: not shared.redis.client.exists(*sets(shared)))
        shared.routers[0].complete(prompt := cold(804))
        front.complete(cold(100))
        assert front.cluster()["index"] == "redis (down)"
        assert_a_repeat_is_reused(shared, prompt, front)
    finally:
        shared.redis.client.config_set("maxmemory", 0)
    wait_indexed(shared)


def test_a_restarted_node_is_a_stranger_and_its_entries_expire(shared):
    wait_indexed(shared)
    before, old = sets(shared), shared.nodes[2]
    old.kill()
    flags = "--redis-url", shared.redis.url
    with node("decode", shared.model, *flags, port=old.port).wait_ready() as reborn:
        eventually(lambda: len(sets(shared) - before) == 1)
        [gone] = before - sets(shared)
        assert shared.redis.client.ttl(gone) != -1
        prompts = (cold(100) for _ in count())
        eventually(
            lambda: shared.routers[0].complete(next(prompts)) and reborn.prompt_tokens("fetched")
        )
        eventually(lambda: not shared.redis.client.exists(gone))


def test_no_log_shows_the_password(shared):
    logs = [process.log() for process in shared.nodes + shared.routers]
    assert all("Redis at 127.0.0.1" in log for log in logs[:5])
    assert not any(PASSWORD in log for log in logs)


def test_an_evicted_prefix_returns_from_the_host_tier(tiny_model):
    roles = [(role, "--num-blocks=32", "--host-cache-gib=0.01") for role in ("prefill", "decode")]
    with fleet(tiny_model, *roles, router_flags=["--disaggregate=always"]) as (server, *nodes):
        for prompt in (evicted := cold(404)), cold(500):
            server.complete(prompt)
            saved = 25 if prompt is evicted else 25 + 31
            eventually(
                lambda n=saved: all(x.metric("batonkv_host_cache_blocks") == n for x in nodes)
            )
        with computed_in(nodes) as computed:
            reply = server.complete(evicted)
        assert (cached_tokens(reply), computed.tokens) == (400, 4)
        assert sum(n.metric("batonkv_kv_transfer_bytes_total", transport="host") for n in nodes)
    assert_greedy(tiny_model, evicted, token_ids(reply))
