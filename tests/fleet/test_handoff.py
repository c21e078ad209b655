"""A prefill node and a decode node, as separate processes, on each transport."""

import importlib.util
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count
from random import Random
from types import SimpleNamespace

import httpx
import openai
import psutil
import pytest

from support.fleet import GREEDY, MODEL_NAME, cached_tokens, eventually, fleet, http, token_ids
from support.models import assert_greedy, assert_sampled, ids
from support.programs import unavailable

BLOCK_BYTES = 16 * 2 * 2 * 2 * 16 * 4  # tokens, layers, k|v, heads, dim, float32
seeds = count(1)


def cold(length):
    return ids(length, seed=next(seeds))


@pytest.fixture(scope="module", params=["tcp", "nixl"])
def running(request, tiny_model):
    if request.param == "nixl" and not importlib.util.find_spec("nixl"):
        unavailable("NIXL is not installed")
    flags = "--kv-transport", request.param, "--max-num-batched-tokens", 48
    nodes = ("prefill", "--num-blocks", 40, *flags), ("decode", "--num-blocks", 64, *flags)
    with fleet(tiny_model, *nodes, router_flags=["--disaggregate=always"]) as processes:
        front, prefill, decode = processes
        yield SimpleNamespace(front=front, prefill=prefill, decode=decode, by=request.param)


@pytest.fixture
def split(running):
    """Whatever a test does, nothing may stay pinned or counted after it."""
    yield running
    eventually(lambda: running.prefill.active_blocks() == running.decode.active_blocks() == 0)
    loads = "requests", "sequences", "queued", "queued_tokens", "wanted_blocks"
    eventually(lambda: not any(n[x] for n in running.front.cluster()["nodes"] for x in loads))
    assert running.front.metric("batonkv_requests_in_flight") == 0


@contextmanager
def counting(split):
    def read():
        moved = {"transport": split.by}
        return {
            "prefill computed": split.prefill.prompt_tokens("computed"),
            "decode computed": split.decode.prompt_tokens("computed"),
            "decode fetched": split.decode.prompt_tokens("fetched"),
            "sent": split.prefill.metric(
                "batonkv_kv_transfer_bytes_total", direction="sent", **moved
            ),
            "received": split.decode.metric(
                "batonkv_kv_transfer_bytes_total", direction="received", **moved
            ),
            "prompt tokens": sum(
                node.metric("vllm:prompt_tokens_total") for node in (split.prefill, split.decode)
            ),
        }

    before, change = read(), {}
    yield change
    change |= {name: value - before[name] for name, value in read().items()}


@pytest.mark.parametrize("n", [1, 3, 8])
def test_a_cold_prompt_is_computed_once_and_shipped_once(split, tiny_model, n):
    prompt, preemptions = cold(500), split.decode.metric("vllm:num_preemptions_total")
    with counting(split) as change:
        reply = split.front.complete(prompt, 10, n=n, temperature=1, seed=7)
    assert change == {
        "prefill computed": 499,
        "decode computed": 1,
        "decode fetched": 499,
        "sent": 32 * BLOCK_BYTES,
        "received": 32 * BLOCK_BYTES,
        "prompt tokens": 500,
    }
    # The pool has room for this prompt twice, not eight times.
    assert split.decode.metric("vllm:num_preemptions_total") == preemptions
    assert split.decode.metric("batonkv_recomputed_tokens_total") == 0
    assert reply.json()["usage"]["prompt_tokens"] == 500
    assert reply.headers["x-batonkv-prefill-node"] == split.prefill.url
    assert reply.headers["x-batonkv-decode-node"] == split.decode.url
    for choice in range(n):
        assert_sampled(tiny_model, prompt, token_ids(reply, choice), 7, choice)


def test_only_the_blocks_that_the_receiver_lacks_travel(split):
    prompt = cold(100)
    assert cached_tokens(split.front.complete(prompt)) == 0  # a hand-off is no cache hit
    with counting(split) as change:
        assert cached_tokens(split.front.complete(prompt)) == 96
    assert change["received"] == BLOCK_BYTES


@pytest.mark.parametrize("length", [1, 2, 15, 16, 17, 32, 33, 49])
def test_prompts_at_the_edges_of_blocks(split, tiny_model, length):
    longer = cold(length + 1)
    for prompt in (longer[:-1], longer[:-1], longer):
        assert_greedy(tiny_model, prompt, token_ids(split.front.complete(prompt, 20)))


def test_a_prompt_too_long_for_the_prefill_pool_is_computed_by_the_decode_node(split, tiny_model):
    prompt = cold(700)
    with counting(split) as change:
        assert_greedy(tiny_model, prompt, token_ids(split.front.complete(prompt)))
    assert change["decode computed"] == 700


def test_a_reply_may_end_with_its_first_token(split):
    prompt = cold(40)
    [choice] = split.front.complete(prompt, 1).json()["choices"]
    assert (len(choice["token_ids"]), choice["finish_reason"]) == (1, "length")
    reply = split.front.complete(prompt, ignore_eos=False, logit_bias={"2": 100})
    [choice] = reply.json()["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("", "stop")


def test_requests_that_overfill_both_pools_all_finish_as_if_alone(split, tiny_model):
    prompts, before = (
        [cold(150) for _ in range(12)],
        split.decode.metric("vllm:num_preemptions_total"),
    )

    def ask(i):
        return split.front.complete(prompts[i], 200, temperature=1, seed=7, priority=-(i % 3))

    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = list(pool.map(ask, range(len(prompts))))
    assert split.decode.metric("vllm:num_preemptions_total") > before
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_sampled(tiny_model, prompt, token_ids(reply), 7)


def test_hanging_up_at_any_moment_frees_everything(split, tiny_model):
    random = Random(0)
    for _ in range(50):
        body = GREEDY | {"prompt": cold(200), "max_tokens": 500, "stream": random.random() < 0.5}
        url, patience_s = f"{split.front.url}/v1/completions", random.uniform(0.001, 0.02)
        with (
            suppress(httpx.TimeoutException),
            http.stream("POST", url, json=body, timeout=patience_s),
        ):
            time.sleep(random.uniform(0, 0.01))
    prompt = cold(200)
    assert_greedy(tiny_model, prompt, token_ids(split.front.complete(prompt)))


def test_requests_with_one_id_are_independent(split, tiny_model):
    prompt, url = cold(30), f"{split.front.url}/v1/completions"
    request = {"headers": {"x-request-id": "same"}}
    body = GREEDY | {"prompt": prompt, "max_tokens": 400}
    with ThreadPoolExecutor(1) as pool:
        with http.stream("POST", url, json=body | {"stream": True}, **request):
            other = pool.submit(http.post, url, json=body, **request)
        output = token_ids(other.result())
    assert len(output) == 400
    assert_greedy(tiny_model, prompt, output)


def test_150_streams_run_at_once(split):
    prompt = cold(20)
    with ThreadPoolExecutor(150) as pool:

        def ask(_):
            with split.front.stream(prompt, 6) as stream:
                return len(stream.read().tokens[0])

        assert list(pool.map(ask, range(150))) == [6] * 150


def test_garbage_on_a_nodes_ports_closes_that_connection_only(split):
    connections = psutil.Process(split.decode.process.pid).net_connections()
    listening = [c.laddr.port for c in connections if c.status == psutil.CONN_LISTEN]
    with split.front.stream(cold(20), 300) as stream:
        for port in listening:
            with socket.create_connection(("127.0.0.1", port)) as peer:
                peer.sendall(Random(port).randbytes(4096))
        assert len(stream.read().tokens[0]) == 300
    with counting(split) as change:
        split.front.complete(cold(100))
    assert change["decode fetched"] == 99


def test_the_official_client_chats_streamed_and_not(split):
    client = openai.OpenAI(base_url=f"{split.front.url}/v1", api_key="none", max_retries=0)
    assert [model.id for model in client.models.list()] == [MODEL_NAME]
    chat = {"model": MODEL_NAME, "messages": [{"role": "user", "content": "Hello there"}]}
    chat |= {"temperature": 0, "max_tokens": 30}
    whole = client.chat.completions.create(**chat)
    deltas = [
        c.choices[0].delta.content or ""
        for c in client.chat.completions.create(**chat, stream=True)
    ]
    assert "".join(deltas) == whole.choices[0].message.content != ""


def test_a_frozen_prefill_node_costs_time_but_not_the_answer(split, tiny_model):
    prompt = cold(100)
    split.prefill.process.send_signal(signal.SIGSTOP)
    try:
        assert_greedy(tiny_model, prompt, token_ids(split.front.complete(prompt)))
    finally:
        split.prefill.process.send_signal(signal.SIGCONT)
    assert split.decode.metric("batonkv_kv_fetches_total", outcome="timeout") == 1
    eventually(lambda: len(split.front.nodes()) == 2)
    with counting(split) as change:
        split.front.complete(cold(100))
    assert change["decode fetched"] == 99


def test_a_node_names_its_role_and_its_models_tier(split):
    assert split.decode.metric("batonkv_node_info", role="decode", tier="tuned") == 1
