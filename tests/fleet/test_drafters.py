"""Each kind of drafter on real processes: on two ranks, after a hand-off and after a failover."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.drafters import save_eagle3, save_with_mtp
from support.fleet import fleet, node, router, token_ids, wait_linked
from support.machines import machines
from support.models import assert_greedy, assert_sampled, ids, save_tiny_model

SMALL = "--max-model-len", 1024, "--max-num-batched-tokens", 32, "--max-num-seqs", 8
ACCEPTED = "vllm:spec_decode_num_accepted_tokens_total"
TWO_TOKENS = {"logit_bias": {"10": 50, "11": 50}}


def served_with(folder, kind):
    if kind == "small":
        return (model := save_tiny_model(folder)), f"-sc.model={model}"
    if kind == "eagle3":
        head = save_eagle3(folder, "speculators")
        return head.model, f"-sc.model={head.config['model']}"
    return save_with_mtp(folder, kind).model, "-sc.method=mtp"


@pytest.mark.real
@pytest.mark.parametrize("kind", ["small", "eagle3", "deepseek_v3", "qwen3_5_moe_text"])
def test_a_drafter_keeps_every_promise(tmp_path, kind):
    model, flag = served_with(tmp_path, kind)
    nodes = ("prefill", *SMALL), ("decode", *SMALL, flag, "-tp", 2), ("decode", *SMALL, flag)
    with fleet(model, *nodes[:2], router_flags=("--disaggregate", "always")) as (front, _, split):
        ours = front.complete(prompt := ids(100), 40, **TWO_TOKENS)
        assert split.prompt_tokens("fetched") >= 96 and split.metric(ACCEPTED) > 0
        assert split.metric("vllm:spec_decode_num_drafts_total") > 0
        assert split.metric("batonkv_draft_seconds_total") > 0
        assert_greedy(model, prompt, token_ids(front.complete(prompt, 20)))
        grammar = {"structured_outputs": {"regex": "(ab|ba){9}"}, "ignore_eos": False}
        text = front.complete(prompt, 30, **grammar).json()["choices"][0]["text"]
        assert re.fullmatch("(ab|ba){9}", text)

    slow = *nodes[2], "--kernels", "reference"  # so that the fault lands in the middle of a stream
    with fleet(model, slow, slow) as (front, *decodes):
        with front.stream(prompt, 600, temperature=1, seed=3) as stream:
            [victim] = [node for node in decodes if node.url == stream.read(50).decode_node]
            victim.process.kill()
            stream.read()
        assert len(stream.tokens[0]) == 600 and front.metric("batonkv_resumes_total") == 1
        assert_sampled(model, prompt, stream.tokens[0], 3)
        [heir] = [node for node in decodes if node is not victim]
        assert heir.metric("vllm:spec_decode_num_draft_tokens_total") > 0
        assert token_ids(front.complete(prompt, 40, **TWO_TOKENS)) == token_ids(ours)


@pytest.mark.real
def test_replicas_on_two_machines_draft_after_a_hand_off(tmp_path):
    model, flag = served_with(tmp_path, "deepseek_v3")
    replicas = *SMALL, flag, "-dp=2", "-ep", "--rank-timeout=60"
    with (
        node("prefill", model, *SMALL) as prefill,
        machines("decode", model, 2, *replicas) as (leader, _),
        router(model, [prefill, leader], "--disaggregate=always", "--node-timeout=60") as front,
    ):
        leader.wait_ready()
        wait_linked(front, 3)
        prompts = [ids(60, seed) for seed in range(8)]
        with ThreadPoolExecutor(8) as threads:
            replies = list(threads.map(lambda prompt: front.complete(prompt, 60), prompts))
        for prompt, reply in zip(prompts, replies, strict=True):
            assert_greedy(model, prompt, token_ids(reply))
        assert leader.prompt_tokens("fetched") == 8 * 59
        assert all(leader.metric("batonkv_draft_seconds_total", engine=each) for each in "01")
