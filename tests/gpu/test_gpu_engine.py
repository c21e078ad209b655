"""Whole engines on the Triton kernels, against transformers."""

import pytest
import torch

from batonkv.checkpoint.checkpoint import Checkpoint
from batonkv.engine.engine import load_engine
from batonkv.engine.settings import EngineSettings
from batonkv.kernels.reference import ReferenceBackend
from batonkv.protocol.generation import Sampling
from batonkv.scheduling.step import PENDING, Chunk, SampleRequest, Scored, Scoring, Step
from support.devices import DEVICE, ON_GPU
from support.families import save_family
from support.models import NEAR_TIE, ids, reference_logprobs

GREEDY = SampleRequest(Sampling(max_tokens=99, seed=0, temperature=0), choice=0, position=0)


def load(model, **settings):
    defaults = {"dtype": "float32", "device": str(DEVICE), "num_blocks": 16, "max_num_seqs": 4}
    return load_engine(Checkpoint.open(model), EngineSettings(**defaults | settings))


def assert_generates(engine, model, tolerance=NEAR_TIE):
    """Three prompts, the second in two chunks. Each step is queued before the last is read."""
    prompts, tables = [ids(15), ids(20, seed=1), ids(2, seed=2)], [[5, 2], [0, 7], [3]]

    def chunk(i, start, tokens, draw=GREEDY):
        return Chunk(i, start, tokens, tables[i], draw)

    steps = [
        [chunk(0, 0, prompts[0]), chunk(1, 0, prompts[1][:13], draw=None)],
        [chunk(0, 15, [PENDING]), chunk(1, 13, prompts[1][13:]), chunk(2, 0, prompts[2])],
        [chunk(0, 16, [PENDING]), chunk(1, 20, [PENDING]), chunk(2, 2, [PENDING])],
        [chunk(2, 3, [PENDING]), chunk(1, 21, [PENDING])],
    ]
    launched = [engine.runner.launch(Step(chunks)) for chunks in steps]
    sampled = [each for step in launched for each in step.result().sampled]
    for i, prompt in enumerate(prompts):
        output = [each.token for each in sampled if each.sequence == i]
        scores = reference_logprobs(model, prompt, output)
        assert (scores.amax(-1) - scores[range(len(output)), output]).max() <= tolerance


@pytest.mark.parametrize("enforce_eager", [False, *[True] * ON_GPU])
def test_the_triton_kernels_give_transformers_tokens(tiny_model, backend, enforce_eager):
    budget = {} if ON_GPU else {"max_num_batched_tokens": 28}
    engine = load(tiny_model, kernels="triton", enforce_eager=enforce_eager, **budget)
    assert (engine.kernels, engine.fell_back) == ("triton", False)
    assert_generates(engine, tiny_model)


def test_the_default_kernels_in_bfloat16_stay_close_to_transformers(tiny_model):
    engine = load(tiny_model, dtype="bfloat16")
    assert not engine.fell_back
    assert_generates(engine, tiny_model, tolerance=0.3)  # a random token is about 4 behind


@pytest.mark.parametrize("family", ["gemma3", "qwen3-moe"])
def test_windows_head_norms_and_experts_survive_a_capture(tmp_path, family):
    model = save_family(tmp_path, family)
    engine = load(model)
    assert not engine.fell_back
    assert_generates(engine, model)


@pytest.mark.parametrize("quantization", ["fp8", "int8"])
def test_eight_bit_weights_and_kv_pass_their_checks_and_stay_close(tiny_model, quantization):
    engine = load(tiny_model, dtype="bfloat16", quantization=quantization, kv_cache_dtype="fp8")
    assert not engine.fell_back
    assert_generates(engine, tiny_model, tolerance=1.5)


def test_copies_scores_and_penalties_give_what_the_reference_does_on_the_host(tiny_model):
    prompt, options = ids(9), {"repetition_penalty": 1.5, "frequency_penalty": 2.0, "top_p": 0.9}
    sampling = Sampling(max_tokens=9, seed=3, logit_bias={7: 3.0}, logprobs=2, **options)
    first, second = (
        SampleRequest(sampling, 0, at, history=prompt, prompt_len=9) for at in range(2)
    )
    steps = [
        Step([Chunk(0, 0, prompt, [1], first, scoring=Scoring(prompt[1:], top=2))]),
        Step([Chunk(0, 9, [PENDING], [4], second)], copies=[(1, 4)]),
    ]

    def tokens_and_scores(engine):
        launched = [engine.runner.launch(step) for step in steps]
        scored, *drawn = (each for step in launched for each in step.result().sampled)
        assert isinstance(scored, Scored)
        scores = [*scored.logprobs, *(each.logprobs for each in drawn)]
        return [each.token for each in drawn], [each.chosen for each in scores]

    tokens, scores = tokens_and_scores(load(tiny_model))
    expected = tokens_and_scores(load(tiny_model, device="cpu", kernels="reference"))
    assert (tokens, scores) == (expected[0], pytest.approx(expected[1], abs=NEAR_TIE))


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_the_pool_fills_its_share_of_the_gpu(tiny_model):
    engine = load(tiny_model, num_blocks=None, max_num_seqs=256, gpu_memory_utilization=0.4)
    assert_generates(engine, tiny_model)
    allowed = 0.4 * torch.cuda.mem_get_info()[1]
    assert allowed - 2 * 2**30 < torch.cuda.memory_reserved() < allowed
    del engine
    torch.cuda.empty_cache()


def test_a_wrong_kernel_never_serves(tiny_model, backend, monkeypatch, caplog):
    monkeypatch.setattr(type(backend), "gated_activation", lambda _, x, name: x.chunk(2, 1)[0])
    engine = load(tiny_model, kernels="triton")
    assert (engine.kernels, engine.fell_back) == ("reference", True)
    assert "SELF-CHECK FAILED for the triton kernels" in caplog.text
    assert_generates(engine, tiny_model)


def replay_old_inputs(backend, forward, largest):
    results = []

    def replay(batch):
        results.append(forward(batch))
        return results[0]

    return replay


def fail_to_capture(backend, forward, largest):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize("capture", [replay_old_inputs, fail_to_capture])
def test_a_wrong_capture_never_serves(tiny_model, monkeypatch, caplog, capture):
    monkeypatch.setattr(ReferenceBackend, "capture", capture)
    engine = load(tiny_model, kernels="reference")
    assert engine.fell_back and "SELF-CHECK FAILED for captured steps" in caplog.text
    assert_generates(engine, tiny_model)
    assert not load(tiny_model, kernels="reference", enforce_eager=True).fell_back


@pytest.mark.parametrize(
    "limits",
    [
        {"num_blocks": 1, "block_size": 1},
        {"num_blocks": 3, "block_size": 1},
        {"max_num_seqs": 1},
        {"max_num_batched_tokens": 1},
        {"max_model_len": 2},
    ],
)
def test_the_self_check_fits_the_smallest_engine(tiny_model, limits):
    assert not load(tiny_model, **limits).fell_back
