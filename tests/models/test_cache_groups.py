"""A model with full, window and state layers on a real engine, against one unbroken chunk."""

import pytest
import torch

from batonkv.checkpoint.adapter import Adapter
from batonkv.protocol.generation import Request, Sampling
from support.adapters import save_adapter
from support.batch_run import BatchRun
from support.families import save_family
from support.models import ids
from support.nodes import scored_request, small_engine, with_nodes
from support.toy_hybrid import save_toy_hybrid, toy_engine


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_toy_hybrid(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="module")
def engine(folder):
    return toy_engine(folder, speculative_tokens=3)


@pytest.fixture(scope="module")
def check(folder):
    """One block holds a whole sequence here, so nothing is dropped, saved or resumed."""
    sizes = {"block_size": 256, "num_blocks": 1, "max_num_batched_tokens": 256}
    whole = toy_engine(folder, kernels="reference", keep_whole_windows=True, **sizes)

    def check(prompt, tokens):
        output = [token.id for token in tokens]
        scoring = Sampling(max_tokens=1, seed=0, prompt_logprobs=0)
        [[first]] = BatchRun(whole)(Request(prompt=prompt + output, sampling=scoring))
        expected = [each.chosen for each in first.prompt_logprobs[-len(output) :]]
        ours = [token.logprobs.chosen for token in tokens]
        torch.testing.assert_close(ours, expected, rtol=0, atol=3e-4)

    return check


def test_the_toy_has_every_kind(engine):
    assert [group.kind for group in engine.limits.groups] == ["window", "state"]


def test_chunks_hits_and_preemption_change_nothing(engine, check):
    run = BatchRun(engine, num_blocks=14, speculative_tokens=0)
    prompts = [ids(70) + ids(9 * seed, seed) for seed in range(1, 5)] + [ids(5, seed=9)]
    for prompt, tokens in zip(prompts, run(*(scored_request(p, 60) for p in prompts)), strict=True):
        check(prompt, tokens)
    assert run.scheduler.preemptions and run.scheduler.cache.counts.prompt["local"]


@pytest.mark.parametrize("beam_search", [False, True])
def test_choices_and_beams_have_states_of_their_own(engine, check, beam_search):
    sampling = Sampling(max_tokens=20, seed=1, n=3, logprobs=0, beam_search=beam_search)
    choices = BatchRun(engine)(Request(prompt=ids(45), sampling=sampling))
    assert len({tuple(token.id for token in tokens) for tokens in choices}) == 3
    for tokens in choices:
        check(ids(45), tokens)


def test_a_wrong_draft_leaves_no_trace_in_a_state(engine, check):
    few = dict.fromkeys([7, 8], 30.0)  # so that guesses are often right, and often wrong
    sampling = Sampling(max_tokens=80, seed=0, logprobs=0, logit_bias=few)
    run = BatchRun(engine)
    [tokens] = run(Request(prompt=ids(20), sampling=sampling))
    assert 0 < run.scheduler.drafter.accepted < run.scheduler.drafter.drafted
    check(ids(20), tokens)


@pytest.mark.parametrize(("length", "fetched"), [(9, 0), (97, 96), (110, 96)])
def test_a_hand_off_is_at_the_last_block_boundary(folder, engine, check, length, fetched):
    async def scenario(prefill, decode):
        check(ids(length), await decode.generate(scored_request(ids(length)), prefill))
        assert decode.prompt_tokens("fetched") == prefill.prompt_tokens("computed") == fetched

    with_nodes([toy_engine(folder), engine], scenario)


@pytest.mark.parametrize(("family", "kv"), [("gemma3", "fp8"), ("mistral", "auto")])
def test_freed_windows_answer_as_whole_ones_with_an_adapter_and_drafts(tmp_path, family, kv):
    model = save_family(tmp_path / "model", family, num_hidden_layers=5)
    adapter = Adapter.open(save_adapter(model, tmp_path / "adapter", target_modules=["k_proj"]))
    few = dict.fromkeys([7, 8], 30.0)
    sampling = Sampling(max_tokens=50, seed=0, logprobs=0, logit_bias=few)
    requests = [
        Request(
            prompt=ids(90) + ids(7, seed), sampling=sampling, adapter=adapter.digest * (seed % 2)
        )
        for seed in range(4)
    ]
    scores = []
    for whole in True, False:
        settings = {"kv_cache_dtype": kv, "keep_whole_windows": whole, "speculative_tokens": 3}
        run = BatchRun(small_engine(model, {"name": adapter}, **settings))
        scores.append([[token.logprobs.chosen for token in each] for each in run(*requests)])
        assert bool(run.scheduler.settings.groups) != whole
        assert run.scheduler.drafter.accepted and run.scheduler.cache.counts.prompt["local"]
    torch.testing.assert_close(*scores, rtol=0, atol=3e-4)
