"""Models with recurrent layers, on real processes."""

import pytest

from support.fleet import fleet, token_ids
from support.hybrids import HYBRIDS, save_hybrid
from support.models import assert_greedy, assert_sampled, ids, reference_logprobs

pytestmark = pytest.mark.real
SMALL = "--max-model-len", 2048, "--max-num-batched-tokens", 32, "--max-num-seqs", 8
SPLIT = "--disaggregate", "always"


@pytest.mark.parametrize("transport", ["tcp", "nixl"])
@pytest.mark.parametrize("model_type", HYBRIDS)
def test_a_state_goes_from_two_ranks_to_one(tmp_path, model_type, transport):
    model, flags = save_hybrid(tmp_path, model_type), (*SMALL, "--kv-transport", transport)
    nodes = ("prefill", *flags, "--tensor-parallel-size", 2), ("decode", *flags)
    with fleet(model, *nodes, router_flags=SPLIT) as (front, _, decode):
        reply = front.complete(prompt := ids(100), 20, logprobs=0)
        assert decode.prompt_tokens("fetched") == 96
        assert decode.metric("batonkv_kv_transfer_blocks_total", transport=transport)
    output = token_ids(reply)
    theirs = reference_logprobs(model, prompt, output)[range(20), output].tolist()
    assert reply.json()["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx(
        theirs, abs=3e-4
    )


def test_qwen3_5_keeps_every_promise(tmp_path):
    model = save_hybrid(tmp_path, "qwen3_5_text")
    slow = *SMALL, "--kernels", "reference"  # so that a fault lands in the middle of a stream
    roles = [(role, *slow) for role in ("prefill", "decode", "decode", "decode")]
    with fleet(model, *roles, router_flags=SPLIT) as (front, prefill, *decodes):

        def total(source):
            return sum(node.prompt_tokens(source) for node in (prefill, *decodes))

        def computed_for(prompt):
            before = total("computed")
            assert_greedy(model, prompt, token_ids(front.complete(prompt)))
            return total("computed") - before

        shared = [computed_for(ids(100) + ids(50, seed)) for seed in range(1, 6)]
        assert shared == [150, 150, 54, 54, 54]
        assert computed_for(ids(100) + ids(50, seed=5) + ids(40, seed=9)) == 190 - 144

        computed, fetched, prompt = total("computed"), total("fetched"), ids(200, seed=10)
        choices = front.complete(prompt, 10, n=3, temperature=1, seed=4)
        for choice in range(3):
            assert_sampled(model, prompt, token_ids(choices, choice), 4, choice)
        assert (total("computed") - computed, total("fetched") - fetched) == (200, 192)

        for seed, fault in enumerate(["terminate", "kill"], start=11):
            with front.stream(prompt := ids(40, seed), 900, temperature=1, seed=seed) as stream:
                [victim] = [node for node in decodes if node.url == stream.read(300).decode_node]
                decodes.remove(victim)
                fetched = total("fetched")
                getattr(victim.process, fault)()
                stream.read()
            assert (
                len(stream.tokens[0]) == 900 and front.metric("batonkv_resumes_total") == seed - 10
            )
            assert_sampled(model, prompt, stream.tokens[0], seed)
            assert fault == "kill" or total("fetched") - fetched >= 256
