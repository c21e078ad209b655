"""Drafts change how many steps an answer takes, and nothing else."""

from random import Random

import pytest

from batonkv.kernels.cpu.backend import CpuBackend
from batonkv.protocol.generation import Request, Sampling
from batonkv.scheduling.drafts import NgramGuesser
from support.batch_run import BatchRun
from support.models import TINY_VOCAB, ids
from support.nodes import assert_same_logits, small_engine, with_nodes

FEW = [10, 11, 12]  # an output of only these repeats itself, so drafts are many, right and wrong


@pytest.fixture(scope="module")
def engine(tiny_model):
    return small_engine(tiny_model, block_size=4, num_blocks=400, max_num_seqs=24)


def repetitive(prompt, max_tokens=60, among=FEW, **options):
    options = {"seed": 0, "temperature": 0, "logit_bias": dict.fromkeys(among, 50.0)} | options
    return Request(prompt=prompt, sampling=Sampling(max_tokens=max_tokens, **options))


def plain(choices):
    return [[(t.id, t.position, t.finish_reason) for t in tokens] for tokens in choices]


def random_request(random):
    options = random.choice(
        [
            {},
            {"temperature": 0.8, "top_p": 0.9, "n": random.randint(1, 3)},
            {"repetition_penalty": 1.02, "frequency_penalty": 0.05, "presence_penalty": 0.3},
            {"stop_token_ids": frozenset(FEW[:1]), "min_tokens": random.randrange(20)},
            {"stop_token_ids": frozenset(FEW[:1]), "temperature": 1.0},
        ]
    )
    prompt = Random(random.randrange(3)).choices(FEW, k=random.randint(1, 40))
    return repetitive(prompt, random.randint(20, 40), seed=random.getrandbits(64), **options)


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_tokens_and_cached_blocks_are_the_same_with_drafts(engine, monkeypatch, as_on_a_gpu):
    monkeypatch.setattr(CpuBackend, "prefers_lone_tokens", as_on_a_gpu)
    drafted = accepted = preemptions = 0
    for seed in range(as_on_a_gpu, 16, 2):
        random = Random(seed)
        requests = [random_request(random) for _ in range(random.randint(1, 4))]
        expected = BatchRun(engine)(*requests)
        # These read whatever blocks the first round has named.
        again = [repetitive(requests[0].prompt + [t.id for t in expected[0]], 3, among=[])]
        expected += BatchRun(engine)(*again)
        limits = {"speculative_tokens": random.choice([1, 3, 8])}
        run = BatchRun(engine, random.random() < 0.7, num_blocks=random.choice([22, 400]), **limits)
        assert plain(run(*requests) + run(*again)) == plain(expected), seed
        drafted += run.scheduler.drafter.drafted
        accepted += run.scheduler.drafter.accepted
        preemptions += run.scheduler.preemptions
    assert 50 < accepted < drafted - 50 and preemptions


def test_accepted_drafts_have_their_own_logprobs_through_a_hand_off(tiny_model):
    request = repetitive(ids(30), 40, among=FEW[:2], logprobs=TINY_VOCAB)

    async def scenario(prefill, decode):
        tokens = await decode.generate(request, prefill)
        assert decode.prompt_tokens("fetched") == 29
        assert decode.node.core.scheduler.drafter.accepted > 5
        return tokens

    engines = [small_engine(tiny_model, speculative_tokens=4) for _ in range(2)]
    assert_same_logits(tiny_model, request.prompt, with_nodes(engines, scenario))


@pytest.mark.parametrize("overlap", [False, True])
def test_right_drafts_grow_to_the_limit_and_save_steps(engine, overlap):
    run = BatchRun(engine, overlap, speculative_tokens=7)
    (tokens,) = run(repetitive(ids(5), 100, among=[10]))
    assert [token.id for token in tokens] == [10] * 100
    assert max(step.num_drafts for step in run.steps) == 7 and len(run.steps) < 22


def test_a_stop_token_among_accepted_drafts_ends_the_output(engine):
    (tokens,) = BatchRun(engine)(first := repetitive(ids(9), 60, among=FEW[:2]))
    output, stopped_early = [token.id for token in tokens], 0
    for known in range(20, 50):
        stop = output[known + 1]
        request = repetitive(first.prompt + output[:known], 9, FEW[:2], stop_token_ids={stop})
        run = BatchRun(engine, speculative_tokens=4, max_num_batched_tokens=32)
        assert plain(run(request)) == plain(BatchRun(engine)(request))
        stopped_early += run.scheduler.drafter.accepted > 0
    assert stopped_early


def test_a_full_batch_gets_no_drafts(engine):
    run = BatchRun(engine, speculative_tokens=4, cheap_step_tokens=6)
    run(*(repetitive(ids(2, seed), 20 + seed, among=[10]) for seed in range(8)))
    assert any(step.num_drafts for step in run.steps)
    assert all(step.num_tokens <= 6 for step in run.steps if step.num_drafts)


def test_wrong_drafts_shorten_the_next_and_ask_for_a_longer_match():
    lookup, tokens = NgramGuesser(most=8), [*range(20), 0, 1, 2]
    assert lookup.guess(tokens) == [3, 4]
    lookup.learn(right=False)
    assert lookup.guess([*tokens, 3]) == []
    assert lookup.guess([*tokens, 3, 4]) == [5]


def test_the_longest_match_wins_over_the_latest():
    tokens = [1, 2, 3, 4, 5, 6, 70, 71, 4, 5, 6, 80, 81, 1, 2, 3, 4, 5, 6]
    assert NgramGuesser(most=2).guess(tokens) == [70, 71]
