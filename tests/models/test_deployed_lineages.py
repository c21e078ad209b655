"""Each lineage's whole distribution against transformers', in float32."""

import functools

import pytest

from batonkv.checkpoint.checkpoint import Checkpoint
from batonkv.engine.engine import load_engine
from batonkv.engine.settings import EngineSettings
from support.batch_run import BatchRun
from support.fleet import fleet, token_ids
from support.lineages import LINEAGES, on_ranks, save_lineage
from support.models import ids, reference_logprobs
from support.nodes import assert_same_logits, scored_request, small_engine, with_nodes

pytestmark = pytest.mark.parametrize("name", LINEAGES)
PROMPT = ids(49)  # two chunks, and more than two windows


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda name: save_lineage(tmp_path_factory.mktemp(name), name))


def test_in_chunks_in_a_mixed_batch_and_after_preemption(saved, name, caplog):
    engine = small_engine(saved(name))
    assert engine.tier == "tuned" and not engine.fell_back
    assert "one kernel at a time" not in caplog.text
    run = BatchRun(engine, num_blocks=9)
    prompts = [ids(33) + ids(9 * seed, seed) for seed in range(1, 4)] + [ids(5, seed=9)]
    for prompt, tokens in zip(prompts, run(*(scored_request(p, 40) for p in prompts)), strict=True):
        assert_same_logits(saved(name), prompt, tokens)
    assert run.scheduler.preemptions and run.scheduler.cache.counts.prompt["local"]


def test_through_a_hand_off(saved, name):
    async def scenario(prefill, decode):
        tokens = await decode.generate(scored_request(PROMPT), prefill)
        assert decode.prompt_tokens("fetched") == len(PROMPT) - 1
        return tokens

    engines = [small_engine(saved(name)) for _ in range(2)]
    assert_same_logits(saved(name), PROMPT, with_nodes(engines, scenario))


def test_on_two_ranks_with_the_reference_kernels(saved, name):
    checkpoint, sizes = Checkpoint.open(saved(name)), {"num_blocks": 16, "max_model_len": 128}
    settings = EngineSettings(
        dtype="float32",
        device="cpu",
        kernels="reference",
        threads=1,
        max_num_seqs=2,
        max_num_batched_tokens=32,
        **sizes,
    )

    def work(shard):
        engine = load_engine(checkpoint, settings, shard=shard)
        return BatchRun(engine, overlap=False)(scored_request(PROMPT))[0]

    for tokens in on_ranks(2, work):
        assert_same_logits(saved(name), PROMPT, tokens)


@pytest.mark.real
@pytest.mark.parametrize("transport", ["tcp", "nixl"])
def test_from_two_real_ranks_to_one(tmp_path, name, transport):
    # Ranks that outnumber only some layers' KV heads have pages that no other number shares.
    heads = {"num_key_value_heads": 4, "num_global_key_value_heads": 2} if name == "gemma4" else {}
    model = save_lineage(tmp_path, name, **heads)
    flags = "--max-model-len=128", "--max-num-batched-tokens=32", f"--kv-transport={transport}"
    nodes = ("prefill", *flags, "-tp=2"), ("decode", *flags)
    with fleet(model, *nodes, router_flags=["--disaggregate=always"]) as (front, _, decode):
        reply = front.complete(PROMPT, 20, logprobs=0)
        assert decode.prompt_tokens("fetched") == len(PROMPT) - 1
        assert decode.metric("batonkv_kv_transfer_blocks_total", transport=transport)
    output, scores = token_ids(reply), reply.json()["choices"][0]["logprobs"]["token_logprobs"]
    expected = reference_logprobs(model, PROMPT, output)[range(len(output)), output]
    assert scores == pytest.approx(expected.tolist(), abs=3e-4)
