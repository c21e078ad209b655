"""Whole engines on this machine's device, held to transformers."""

import torch

from batonkv.protocol.generation import Request, Sampling

from .batch_run import BatchRun
from .devices import DEVICE, ON_GPU
from .models import NEAR_TIE, ids, reference_logprobs
from .nodes import small_engine

# Rounding can change a token's experts, so the mean counts. A random token is 2 to 4 behind.
MEAN_BEHIND = 0.4


def device_engine(model, dtype, **settings):
    engine = small_engine(model, device=str(DEVICE), dtype=dtype, **settings)
    assert not engine.fell_back and not (ON_GPU and engine.kernels == "reference")
    return engine


def assert_follows(engine, model, exactly, **limits):
    """Prompts in chunks beside streams, and then again behind their cached prefixes."""
    run, behind = BatchRun(engine, **limits), []
    greedy = Sampling(max_tokens=12, seed=0, temperature=0)
    for prompts in [ids(70), ids(3, seed=1), ids(21, seed=2)], [ids(150), ids(40, seed=2)]:
        answers = run(*(Request(prompt=prompt, sampling=greedy) for prompt in prompts))
        for prompt, tokens in zip(prompts, answers, strict=True):
            scores = reference_logprobs(model, prompt, output := [token.id for token in tokens])
            behind.append(scores.amax(-1) - scores[range(len(output)), output])
    behind = torch.cat(behind)
    assert behind.max() <= NEAR_TIE if exactly else behind.mean() <= MEAN_BEHIND, behind
    return run
