"""Real processes on gloo. The same nodes also serve an adapter and drafts, end to end."""

import json
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import psutil
import pytest

from support.adapters import peft_reference, save_adapter
from support.families import save_family
from support.fleet import (
    MODEL_NAME,
    cached_tokens,
    eventually,
    free_port,
    http,
    node,
    router,
    token_ids,
    wait_linked,
)
from support.models import NEAR_TIE, assert_greedy, ids, save_tiny_model

SMALL = "--max-model-len", 512, "--max-num-batched-tokens", 32
LONG = {"logit_bias": {"10": 50, "11": 50}, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """Every way of slicing at once: head norms, biases, a plain MLP, experts, an odd vocabulary."""
    model = save_family(tmp_path_factory.mktemp("model"), "qwen3-moe", attention_bias=True)
    options = {"target_modules": ["q_proj", "v_proj", "o_proj"], "modules_to_save": ["lm_head"]}
    adapter = save_adapter(model, tmp_path_factory.mktemp("adapter"), **options)
    rare = save_adapter(model, tmp_path_factory.mktemp("rare"), 1, target_modules=["k_proj"])
    flags = *SMALL, f"--lora-modules=tuned={adapter}", "--speculative-tokens", 3
    split = *flags, "--tensor-parallel-size", 2
    kv_port = free_port()
    with ExitStack() as stack:
        prefill = {
            1: node("prefill", model, *flags, f"--lora-modules=rare={rare}"),
            2: node("prefill", model, *split, "--kv-port", kv_port),
        }
        decode = {
            1: node("decode", model, *flags),
            2: node("decode", model, *split, "--num-blocks", 32, "--host-cache-gib", 0.01),
        }
        for process in [stack.enter_context(p) for p in (*prefill.values(), *decode.values())]:
            process.wait_ready()
        yield SimpleNamespace(
            model=model, adapter=adapter, prefill=prefill, decode=decode, kv_port=kv_port
        )


@contextmanager
def front_of(world, *nodes, flags=()):
    with router(world.model, nodes, "--disaggregate", "always", *flags) as front:
        wait_linked(front, len(nodes))
        yield front


@pytest.fixture(scope="module")
def single(world):
    with front_of(world, world.decode[1], flags=[f"--lora-modules=alias={world.adapter}"]) as front:
        yield front


def assert_tuned(world, prompt, output):
    scores = peft_reference(world.adapter)(world.model, prompt, output)
    assert (scores.amax(-1) - scores[range(len(output)), output]).max() <= NEAR_TIE


@pytest.mark.parametrize("sizes", [(2, 2), (1, 2), (2, 1)], ids=str)
def test_nodes_of_any_two_sizes_give_the_single_rank_tokens(world, single, sizes):
    prefill, decode = world.prefill[sizes[0]], world.decode[sizes[1]]
    prompt, fetched = ids(70, seed=str(sizes)), decode.prompt_tokens("fetched")
    sampled = {"temperature": 1, "seed": 7, "n": 2, "repetition_penalty": 1.2, "cache_salt": "s"}
    with front_of(world, prefill, decode) as front:
        greedy, seeded = front.complete(prompt, 20), front.complete(prompt, 20, **sampled)
        tuned = front.complete(prompt, 20, model="tuned")
    assert decode.prompt_tokens("fetched") - fetched == 3 * 69
    assert_greedy(world.model, prompt, token_ids(greedy))
    assert_tuned(world, prompt, token_ids(tuned))
    alone = single.complete(prompt, 20, **sampled | {"cache_salt": "nothing is shared"})
    assert [token_ids(seeded, i) for i in (0, 1)] == [token_ids(alone, i) for i in (0, 1)]


def test_adapters_are_listed_chosen_by_name_and_cached_by_their_weights(world, single):
    cards = http.get(f"{single.url}/v1/models").json()["data"]
    parents = {MODEL_NAME: None, "tuned": MODEL_NAME, "alias": MODEL_NAME}
    assert {card["id"]: card["parent"] for card in cards} == parents
    prompt = ids(40, seed=1)
    base, tuned, alias = (single.complete(prompt, model=name) for name in parents)
    assert [cached_tokens(reply) for reply in (base, tuned, alias)] == [0, 0, 32]
    assert token_ids(alias) == token_ids(tuned) != token_ids(base)
    assert tuned.json()["model"] == "tuned"
    assert_tuned(world, prompt, token_ids(tuned))
    assert single.post("/v1/completions", model="other", prompt=[5]).status_code == 404


def test_an_adapters_requests_go_only_to_the_nodes_that_have_it(world):
    with front_of(world, world.prefill[1], world.prefill[2], world.decode[1]) as front:
        headers = front.complete(ids(40), model="rare").headers
    assert headers["x-batonkv-decode-node"] == world.prefill[1].url
    assert "x-batonkv-prefill-node" not in headers


def test_drafts_grammars_scores_and_the_host_tier_work_across_ranks(world, single):
    decode, prompt = world.decode[2], ids(200, seed=2)
    with front_of(world, decode) as front:
        for options in LONG, {"structured_outputs": {"regex": "[ab]{9}"}, "ignore_eos": False}:
            split, whole = (each.complete([5, 6], 60, **options) for each in (front, single))
            assert token_ids(split) == token_ids(whole)
        assert decode.metric("vllm:spec_decode_num_accepted_tokens_total") > 0

        split, whole = (
            each.complete(ids(40, seed=3), 1, echo=True, logprobs=1).json()["choices"][0]
            for each in (front, single)
        )
        scores = [choice["logprobs"]["token_logprobs"][1:] for choice in (split, whole)]
        assert scores[0] == pytest.approx(scores[1], abs=1e-3)

        saved = decode.metric("batonkv_host_cache_blocks")
        front.complete(prompt)
        eventually(lambda: decode.metric("batonkv_host_cache_blocks") >= saved + 12)
        front.complete(ids(500, seed=4), 1)  # the whole pool
        assert_greedy(world.model, prompt, token_ids(front.complete(prompt)))
    restored = {"direction": "received", "transport": "host"}
    assert decode.metric("batonkv_kv_transfer_blocks_total", **restored) == 12


def test_ranks_listen_on_loopback_and_on_the_ports_after_the_first(world):
    leader = psutil.Process(world.prefill[2].process.pid)
    for rank, process in enumerate([leader, *leader.children()]):
        listening = [c.laddr for c in process.net_connections() if c.status == "LISTEN"]
        assert {address.ip for address in listening} == {"127.0.0.1"}
        assert world.kv_port + rank in {address.port for address in listening}
    assert rank == 1


def test_the_general_tier_serves_an_adapter_with_its_own_head_across_ranks(tmp_path):
    model = save_tiny_model(tmp_path / "model", "phi")  # its head has a bias
    adapter = save_adapter(model, tmp_path / "adapter", modules_to_save=["lm_head"])
    general, prompt = SimpleNamespace(model=model, adapter=adapter), ids(40)
    with node("decode", model, *SMALL, f"--lora-modules=tuned={adapter}", "-tp", 2) as split:
        split.wait_ready()
        with front_of(general, split) as front:
            base, tuned = (front.complete(prompt, 20, model=name) for name in (MODEL_NAME, "tuned"))
        assert "general tier" in split.log()
    assert_greedy(model, prompt, token_ids(base))
    assert_tuned(general, prompt, token_ids(tuned))


def test_a_size_that_does_not_divide_the_heads_is_refused(world):
    with node("decode", world.model, "-tp", 3) as process:
        assert process.process.wait() == 2
        assert "these can: 1, 2, 4, 8" in process.log()


# The last two tests use the split nodes up.
def test_when_a_rank_dies_its_node_exits_and_the_stream_goes_on_elsewhere(world, single):
    doomed, body = world.decode[2], {"prompt": [7, 8], "max_tokens": 400, "temperature": 0} | LONG
    expected, output = token_ids(single.post("/v1/completions", **body)), []
    (rank,) = doomed.children()
    generated = world.prefill[1].metric("vllm:generation_tokens_total")
    with front_of(world, doomed, world.prefill[1]) as front:
        with http.stream("POST", f"{front.url}/v1/completions", json=body | {"stream": True}) as s:
            for line in s.iter_lines():
                if line.startswith("data: {"):
                    if not output:
                        rank.kill()
                    output += json.loads(line[6:])["choices"][0].get("token_ids") or []
        assert output == expected
    assert doomed.process.wait() == 1
    assert world.prefill[1].metric("vllm:generation_tokens_total") > generated


def test_ranks_do_not_outlive_their_node(world):
    (rank,) = world.prefill[2].children()
    world.prefill[2].kill()
    eventually(lambda: not rank.is_running() or rank.status() == psutil.STATUS_ZOMBIE)
