"""FP8 blocks between real processes, and through every place that keeps them."""

from importlib.util import find_spec

import pytest

from support.fleet import cached_tokens, eventually, fleet, token_ids
from support.fp8_kv import assert_rounded_alike
from support.models import ids
from support.programs import unavailable

pytestmark = pytest.mark.real

FP8 = "--kv-cache-dtype=fp8", "--num-blocks=12"


def completed(front, model, prompt):
    reply = front.complete(prompt, 20, logprobs=0)
    scores = reply.json()["choices"][0]["logprobs"]["token_logprobs"]
    logprobs = [{token: score} for token, score in zip(token_ids(reply), scores, strict=True)]
    assert_rounded_alike(model, prompt, token_ids(reply), logprobs)
    return reply


@pytest.mark.parametrize("transport", ["tcp", "nixl"])
def test_two_ranks_hand_one_byte_a_value_to_a_single_one(tiny_model, transport):
    if transport == "nixl" and not find_spec("nixl"):
        unavailable("NIXL is not installed")
    flags = *FP8, f"--kv-transport={transport}"
    nodes = ("prefill", *flags, "-tp=2"), ("decode", *flags)
    with fleet(tiny_model, *nodes, router_flags=["--disaggregate=always"]) as (front, _, decode):
        completed(front, tiny_model, ids(65))
        received = {"direction": "received", "transport": transport}
        assert decode.prompt_tokens("fetched") == 64
        assert decode.metric("batonkv_kv_transfer_bytes_total", **received) == 64 * 2 * 2 * 2 * 16
        assert decode.metric("vllm:cache_config_info", cache_dtype="fp8") == 1


def test_the_host_and_the_disk_keep_blocks_for_nodes_of_the_same_format(tiny_model, tmp_path):
    disk, first, second = f"--disk-cache-dir={tmp_path}", ids(170), ids(170, seed=1)
    with fleet(tiny_model, ("decode", *FP8, "--host-cache-gib=0.001")) as (front, _):
        replies = [completed(front, tiny_model, each) for each in (first, second, first)]
        assert [cached_tokens(reply) for reply in replies] == [0, 0, 160]
    for expected in 0, 160:
        with fleet(tiny_model, ("decode", *FP8, disk)) as (front, node):
            assert cached_tokens(completed(front, tiny_model, first)) == expected
            eventually(lambda: node.metric("batonkv_disk_cache_blocks") >= 10)
            node.process.terminate()
            assert node.process.wait() == 0
    with fleet(tiny_model, ("decode", disk)) as (front, _):
        assert cached_tokens(front.complete(first)) == 0
