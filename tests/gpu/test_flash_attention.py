"""The flash-attn backend, through stand-ins for each version, and the real one if it is there."""

import pytest
import torch

from batonkv.kernels.backend import FP8, KvScales
from support.batches import scattered_kv
from support.devices import DEVICE, ON_GPU, REFERENCE, assert_near, random_tensor
from support.flash import MODULES, calls, install, version_2, version_3, version_4

flash = pytest.importorskip("batonkv.kernels.gpu.flash", reason="Triton is built for Linux only")
LENGTHS = [(90, 1), (70, 40), (33, 33), (5, 1)]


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
