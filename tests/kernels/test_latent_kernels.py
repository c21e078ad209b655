"""Latent attention's C++ kernels against the reference, which tests/models compares in turn."""

from dataclasses import replace

import pytest
import torch

from batonkv.kernels.cpu.backend import CpuBackend
from batonkv.kernels.cpu.library import runnable_libraries
from batonkv.kernels.latent import LatentKernels
from batonkv.kernels.latent_choice import latent_kernels
from batonkv.kernels.scattered import scattered_batch
from support.devices import assert_near
from support.latent import assert_trials_agree, latent_sizes, odd_sizes


@pytest.fixture(params=runnable_libraries())
def backend(request):
    return CpuBackend(request.param, runnable_libraries()[request.param], 4)


@pytest.mark.parametrize("model_type", ["deepseek_v32", "mistral4"])
def test_sizes_that_fill_no_vector_match(backend, model_type):
    assert_trials_agree(backend, odd_sizes(model_type), 2e-5, block_size=5)


@pytest.mark.parametrize(
    ("dtype", "fp8", "tolerance"), [(torch.bfloat16, False, 3e-2), (torch.float16, True, 5e-2)]
)
def test_published_sizes_match_in_narrow_types(backend, dtype, fp8, tolerance):
    config = latent_sizes("glm_moe_dsa", num_attention_heads=2)
    assert_trials_agree(backend, config, tolerance, dtype, fp8)


def _long_chunk(ops, **changes):
    """Of 150 tokens behind 1,000, with more heads than a panel has columns."""
    torch.manual_seed(0)
    batch, blocks = scattered_batch([(1150, 150), (1100, 1)])
    batch = replace(batch, **changes)
    cache, keys = torch.randn(blocks, 16, 24), torch.randn(blocks, 16, 8)
    matrices = ops.pack(torch.randn(70, 4, 16) / 4, torch.randn(70, 6, 16))
    queries, asking, weights = (torch.randn(151, width) for width in (70 * 12, 70 * 8, 70))
    chosen = ops.choose(asking, weights, keys, batch, 200)
    return [ops.attend(queries, matrices, cache, batch, 0.3, each) for each in (None, chosen)]


def test_a_long_chunk_behind_a_prefix_matches(backend):
    both = _long_chunk(latent_kernels(backend)), _long_chunk(LatentKernels(backend))
    for ours, theirs in zip(*both, strict=True):
        assert_near(ours, theirs)


def test_a_block_outside_the_pool_is_refused(backend):
    with pytest.raises(RuntimeError, match="a block is outside the pool"):
        _long_chunk(latent_kernels(backend), block_table=torch.full([200], 999, dtype=torch.int32))
