"""The flash-attn backend, through stand-ins for each version, and the real one if it is there."""

import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from batonkv.kernels.backend import FP8, KvScales
from support.batches import scattered_kv
from support.devices import DEVICE, ON_GPU, REFERENCE, assert_near, random_tensor

flash = pytest.importorskip("batonkv.kernels.gpu.flash", reason="Triton is built for Linux only")
LENGTHS = [(90, 1), (70, 40), (33, 33), (5, 1)]
calls = []


def varlen(q, k, v, query_starts, key_starts, max_q, max_k, scale, causal, left):
    """What every version computes, after the checks that version 2 makes."""
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)
    assert q.dim() == 3 and k.shape == v.shape and q.stride(2) == k.stride(2) == v.stride(2) == 1
    assert q.shape[2] == k.shape[2] <= 256 and q.shape[2] % 8 == 0 and q.shape[1] % k.shape[1] == 0
    for starts, longest, tensor in (query_starts, max_q, q), (key_starts, max_k, k):
        assert starts.dtype == torch.int32 and starts.is_contiguous() and starts.device == q.device
        assert 0 < starts.diff().min() <= starts.diff().max() <= longest
        assert starts[0] == 0 and starts[-1] <= len(tensor) and tensor.isfinite().all()
    assert causal
    calls.append(key_starts.diff().tolist())
    out, spans = torch.empty_like(q), (pairwise(s.tolist()) for s in (query_starts, key_starts))
    for (q0, q1), (k0, k1) in zip(*spans, strict=True):
        keys, values = (
            t[k0:k1].float().repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v)
        )
        scores = torch.einsum("qhd,khd->hqk", q[q0:q1].float(), keys) * scale
        diagonal = (k1 - k0) - (q1 - q0)  # the mask is aligned to the bottom right
        seen = torch.ones_like(scores[0], dtype=torch.bool).tril(diagonal)
        seen = seen if left is None else seen.triu(diagonal - left)
        out[q0:q1] = torch.einsum(
            "hqk,khd->qhd", scores.where(seen, -torch.inf).softmax(-1), values
        )
    return out


# The arguments are those of flash-attn 2.8.3, of its `hopper` folder, and of 4.0.0b43. Later ones,
# which have defaults, are left out, so passing one fails here.
# fmt: off
def version_2(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0,
              softmax_scale=None, causal=False, window_size=(-1, -1)):
    left = window_size[0] if window_size[0] >= 0 else None
    return varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale,
                  causal, left)


def version_3(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None,
              seqused_k=None, softmax_scale=None, causal=False, qv=None, q_descale=None,
              k_descale=None, v_descale=None, window_size=(-1, -1)):
    return version_2(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, 0.0,
                     softmax_scale, causal, window_size)


def version_4(q, k, v, qv=None, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None,
              max_seqlen_k=None, min_seqlen_k=None, seqused_q=None, seqused_k=None,
              gather_kv_indices=None, page_table=None, softmax_scale=None, causal=False,
              window_size=(None, None)):
    return varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale,
                  causal, window_size[0]), None
# fmt: on


MODULES = {"flash_attn": version_2, "flash_attn_interface": version_3, "flash_attn.cute": version_4}


def install(monkeypatch, *names):
    calls.clear()
    for name, function in MODULES.items():
        module = SimpleNamespace(flash_attn_varlen_func=function) if name in names else None
        monkeypatch.setitem(sys.modules, name, module)


def assert_attention(
    found, lengths, dtype=torch.float16, dim=80, window=None, scratch_bytes=2**20, chip=None
):
    backend = flash.FlashBackend(DEVICE, chip, found, scratch_bytes)
    for seed, ordered in enumerate([lengths, lengths[::-1]]):  # nothing lingers from the first step
        batch, kv = scattered_kv(REFERENCE, ordered, 16, 2, dim, dtype, seed=seed)
        queries = 2 * random_tensor(len(batch.slots), 4 * dim, dtype=dtype)
        arguments = queries, kv, batch, 0.1, window
        assert_near(backend.attention(*arguments), REFERENCE.attention(*arguments))


@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize("module", MODULES)
def test_prompts_are_gathered_and_decoding_sequences_are_not(monkeypatch, module, window):
    install(monkeypatch, module)
    assert_attention(flash.find_flash_attention(9), LENGTHS, window=window)
    assert calls == [[1, 70, 33, 1], [1, 33, 70, 1]]


@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ([(33, 33)], {"dtype": torch.float32}),
        ([(33, 33)], {"dim": 20}),
        ([(33, 33)], {"scratch_bytes": 1024}),
        ([(33, 4), (9, 1)], {}),
        pytest.param([(1060, 32)], {"chip": flash.Chip(4, 2**18)}, marks=pytest.mark.real),
    ],
)
def test_what_does_not_suit_flash_attn_runs_on_triton(monkeypatch, lengths, options):
    install(monkeypatch, "flash_attn")
    assert_attention(flash.find_flash_attention(9), lengths, **options)
    assert calls == []


def test_fp8_kv_is_widened_and_scaled_as_it_is_gathered(monkeypatch):
    install(monkeypatch, "flash_attn")
    backend = flash.FlashBackend(DEVICE, flash=flash.find_flash_attention(9), scratch_bytes=2**20)
    batch, kv = scattered_kv(REFERENCE, LENGTHS, 16, 1, 64, torch.float32)
    queries = 2 * random_tensor(len(batch.slots), 2 * 64, dtype=torch.float16)
    arguments = queries, kv.to(FP8), batch, 0.1, None, None, KvScales(0.7, 1.3)
    assert_near(backend.attention(*arguments), REFERENCE.attention(*arguments))
    assert calls


def test_the_best_version_for_the_gpu_is_chosen(monkeypatch):
    install(monkeypatch, *MODULES)
    chosen = [flash.find_flash_attention(generation).function for generation in (8, 9, 10, 12)]
    assert chosen == [version_2, version_3, version_4, version_2]
    install(monkeypatch)
    assert flash.find_flash_attention(9) is None


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize("window", [None, 20])
def test_the_installed_version(window):
    found = flash.find_flash_attention(torch.cuda.get_device_capability()[0])
    if found is None:
        pytest.skip("flash-attn is not installed")
    assert_attention(found, LENGTHS, torch.bfloat16, dim=128, window=window)
