"""Latent attention's Triton kernels against the reference."""

from dataclasses import replace

import pytest
import torch

from batonkv.kernels import latent_choice
from batonkv.kernels.latent import LatentKernels, Norm, Rotary
from batonkv.kernels.scattered import scattered_batch
from support.devices import assert_near, random_tensor
from support.latent import assert_trials_agree, odd_sizes


@pytest.mark.real
@pytest.mark.parametrize(
    ("model_type", "dtype", "fp8", "tolerance"),
    [("deepseek_v32", torch.float32, False, 1e-4), ("mistral4", torch.float16, True, 5e-2)],
)
def test_the_self_checks_trials_match(backend, model_type, dtype, fp8, tolerance):
    assert_trials_agree(backend, odd_sizes(model_type), tolerance, dtype, fp8, block_size=5)


@pytest.mark.parametrize("affine", [False, True])
def test_latents_and_index_keys_are_stored_and_queries_turned(backend, dtype, affine):
    batch, blocks = scattered_batch([(5, 2)], device=backend.device)
    batch.slots[0] = -1
    rotary = Rotary(random_tensor(5, 6), not affine, 22, 0 if affine else 16)
    norm = Norm(22, 1e-6, random_tensor(2, 22)) if affine else Norm(16, 1e-6)

    def run(ops):
        cache, x = random_tensor(blocks, 16, 22, dtype=dtype), random_tensor(2, 44, dtype=dtype)
        ops.store(x[:, :22].contiguous(), norm, rotary, cache, batch)
        return cache, ops.turn(x, rotary._replace(gains=random_tensor(5)), batch)

    both = run(latent_choice.latent_kernels(backend)), run(LatentKernels(backend))
    for ours, theirs in zip(*both, strict=True):
        assert_near(ours, theirs)


def _attended(ops, batch, blocks, top_k=None):
    rows, chosen = len(batch.slots), None
    matrices = ops.pack(random_tensor(3, 4, 16) / 4, random_tensor(3, 20, 16, seed=1))
    if top_k:
        asking, keys = random_tensor(rows, 16 * 8), random_tensor(blocks, 16, 8, seed=2)
        chosen = ops.choose(asking, random_tensor(rows, 16).abs(), keys, batch, top_k)
    queries, cache = random_tensor(rows, 3 * 12, seed=3), random_tensor(blocks, 16, 24)
    return ops.attend(queries, matrices, cache, batch, 0.3, chosen)


@pytest.mark.parametrize(("new_tokens", "top_k"), [(128, None), (2, 70)])
def test_a_step_in_pieces_that_fit_the_scratch_matches(backend, monkeypatch, new_tokens, top_k):
    scratch = 1000 if top_k else 50_000  # for a row's scores, or for two heads
    monkeypatch.setattr("batonkv.kernels.gpu.latent._SCRATCH_BYTES", scratch)
    step = scattered_batch([(90, 1), (140, new_tokens)], device=backend.device)
    ours, theirs = latent_choice.latent_kernels(backend), LatentKernels(backend)
    assert_near(_attended(ours, *step, top_k), _attended(theirs, *step, top_k))


def test_a_captured_steps_spare_rows_and_sequences_read_nothing(backend):
    batch, blocks = scattered_batch([(30, 2), (30, 2)], device=backend.device)
    ints = batch.slots.new_tensor
    batch = replace(batch, query_starts=ints([0, 2, 2]), table_starts=ints([0, 2**30]))
    ours, theirs = latent_choice.latent_kernels(backend), LatentKernels(backend)
    assert_near(_attended(ours, batch, blocks, 20), _attended(theirs, batch, blocks, 20))
