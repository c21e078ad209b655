"""Nodes die, freeze and drain under running streams, and the client sees nothing of it."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from support.fleet import Server, eventually, fleet, serve, wait_linked
from support.models import assert_greedy, assert_sampled, ids, save_tiny_model

SLOW = "--kernels=reference", "--threads=1"
TOKENS = 150


@pytest.fixture(scope="module")
def slow_model(tmp_path_factory):
    """Deep enough, on the reference kernels, for a fault to land in the middle of a stream."""
    return save_tiny_model(tmp_path_factory.mktemp("slow"), num_hidden_layers=10)


@pytest.fixture(scope="module")
def launched(slow_model):
    flags = "--prefill=1", "--decode=2", "--disaggregate=always", "--log-format=json"
    with serve(slow_model, *flags, *SLOW, "--max-num-batched-tokens=32") as server:
        yield server


@pytest.fixture
def server(launched):
    wait_linked(launched, 3)  # the launcher restarts whatever the last test ended
    return launched


def resumes(server, cause):
    return server.metric("batonkv_resumes_total", cause=cause)


CODE_SCHEMA = {
    "type": "object",
    "properties": {"code": {"type": "string", "pattern": "^[a-f]{80}$"}},
    "required": ["code"],
    "additionalProperties": False,
}
KINDS = [
    {"seed": 7, "n": 3},
    {"seed": 8, "repetition_penalty": 1.3, "frequency_penalty": 0.5, "logprobs": 1},
    {"seed": 11, "logit_bias": {67: 9, 68: 9}, "bad_words": ["aaa", "bab"]},  # 67 is "a"
    {
        "seed": 9,
        "structured_outputs": {"regex": "([a-f]{3}-[0-9]){30}"},
        "stop": "!",
        "ignore_eos": False,
    },
    {
        "seed": 10,
        "messages": [{"role": "user", "content": "Hi"}],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": CODE_SCHEMA}}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "ignore_eos": False,
    },
]


def test_a_killed_nodes_streams_go_on_as_if_nothing_had_happened(server):
    def start(stack):
        streams = [server.stream(ids(40), TOKENS, temperature=1, **options) for options in KINDS]
        return [stack.enter_context(stream) for stream in streams]

    def finish(streams):
        return [(s.read().tokens, s.texts, s.finish_reasons, s.error) for s in streams]

    with ExitStack() as stack:
        undisturbed, before = finish(start(stack)), resumes(server, "died")
    assert all(error is None and reasons for _, _, reasons, error in undisturbed)
    assert len(json.loads(undisturbed[-1][1][0])["code"]) == 80

    victim, peer = (server.child_at(node.url) for node in server.nodes("decode"))
    with ExitStack() as stack:
        peer.suspend()  # so that every stream starts on the victim, whatever the measured rates
        try:
            wait_linked(server, 2)
            streams = [stream.read(3) for stream in start(stack)]
            victim.kill()
        finally:
            peer.resume()
        assert finish(streams) == undisturbed
    assert resumes(server, "died") - before == len(KINDS)


def test_a_frozen_node_is_given_up_and_later_taken_back(server, slow_model):
    with server.stream(prompt := ids(30, seed=1), TOKENS, temperature=1, seed=3) as stream:
        frozen = server.child_at(stream.read(5).decode_node)
        frozen.suspend()
        try:
            stream.read()
        finally:
            frozen.resume()
    assert len(stream.tokens[0]) == TOKENS
    assert_sampled(slow_model, prompt, stream.tokens[0], 3)
    assert resumes(server, "frozen") == 1
    wait_linked(server, 3)
    eventually(lambda: Server(stream.decode_node).active_blocks() == 0)
    assert frozen.is_running()


def test_a_draining_node_hands_over_its_streams_with_their_kv(server, slow_model):
    with server.stream(prompt := ids(300, seed=2), 1500) as stream:
        [peer] = [n for n in server.nodes("decode") if n.url != stream.read(20).decode_node]
        [prefill] = server.nodes("prefill")
        computed = peer.prompt_tokens("computed") + prefill.prompt_tokens("computed")
        leaving = server.child_at(stream.decode_node)
        leaving.terminate()
        eventually(lambda: not leaving.is_running())
        assert peer.metric("vllm:num_requests_running") == 1  # it did not wait for the stream
        stream.read(TOKENS)
        again = peer.prompt_tokens("computed") + prefill.prompt_tokens("computed") - computed
        assert again <= 16  # the partly filled last block
    assert_greedy(slow_model, prompt, stream.tokens[0])
    assert resumes(server, "drained") == 1

    line = eventually(lambda: [x for x in server.log().splitlines() if '["drained"]' in x])
    story = json.loads(line[0])
    assert [placement["decode"] for placement in story["placements"]] == [
        stream.decode_node,
        peer.url,
    ]
    assert story["placements"][1]["holder"] == stream.decode_node
    assert {"id", "queue_s", "prefill_s", "transfer_s", "decode_s", "preemptions"} <= story.keys()


def test_a_prefill_node_that_dies_half_way_is_a_cache_miss(server, slow_model):
    def streamed(prompt):
        with server.stream(prompt, 4) as stream:
            return stream.read().tokens[0]

    # The reply's headers name the nodes, but a fast machine is nearly done by the time they come.
    (prefill,) = (server.child_at(each.url) for each in server.nodes("prefill"))
    fetched = {each: each.prompt_tokens("fetched") for each in server.nodes("decode")}
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(streamed, prompt := ids(1500, seed=3))
        (decode,) = eventually(
            lambda: [each for each in fetched if each.prompt_tokens("fetched") > fetched[each]]
        )
        prefill.kill()
    assert_greedy(slow_model, prompt, reply.result())
    assert decode.metric("batonkv_kv_fetches_total", outcome="broken") == 1
    eventually(lambda: decode.active_blocks() == 0)


def test_as_nodes_run_out_roles_cover_queues_refuse_and_streams_end_with_an_error(slow_model):
    limits = "--max-num-seqs=1", "--max-queued-requests=1"
    nodes = ("prefill", *SLOW, *limits), ("decode", *SLOW)
    # Under `auto`, measured rates decide on a hand-off, and so on what the prefill node computes.
    flags = "--node-wait=0.5", "--disaggregate=never"
    with fleet(slow_model, *nodes, router_flags=flags) as (front, prefill, decode):
        with front.stream(prompt := ids(20), 2000) as stream:
            stream.read(3)
            decode.kill()
            eventually(lambda: prefill.metric("vllm:generation_tokens_total") > 10)

            with front.stream(ids(20, seed=1), 2000):  # takes the one place in the queue
                refused = front.post("/v1/completions", prompt=ids(100, seed=2))
            assert (refused.status_code, refused.headers["retry-after"].isdigit()) == (429, True)
            assert prefill.prompt_tokens("computed") == len(prompt)

            stream.read(len(stream.tokens[0]) + 30)
            prefill.kill()
            stream.read()
        assert stream.error["code"] == "no_node" and not stream.finish_reasons
        assert_greedy(slow_model, prompt, stream.tokens[0])
        assert front.post("/v1/completions", prompt=prompt).status_code == 503
        assert not front.is_ready()


def test_a_router_finishes_its_streams_before_the_launcher_stops_everything(server):
    children = server.children()
    with server.stream(ids(20), TOKENS) as stream:
        stream.read(3)
        server.process.send_signal(signal.SIGTERM)
        assert len(stream.read().tokens[0]) == TOKENS
    assert server.process.wait() == 0
    assert not any(child.is_running() for child in children)
