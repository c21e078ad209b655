"""The libraries' paths that start-up times against our own, and how it chooses."""

import itertools
from dataclasses import replace

import msgspec
import pytest
import torch
from torch.nn import functional

from batonkv.checkpoint.checkpoint import Checkpoint
from batonkv.checkpoint.config import ExpertsConfig
from batonkv.kernels.backend import Experts
from batonkv.kernels.choice import choose_backend
from batonkv.kernels.selfcheck import KernelUses, compare
from support.batches import scattered_kv
from support.devices import DEVICE, ON_GPU, REFERENCE, assert_near, random_tensor
from support.flash import calls, install

tuning = pytest.importorskip("batonkv.kernels.gpu.tuning", reason="Triton is built for Linux only")

from batonkv.kernels.gpu import flash, race  # noqa: E402

PAGED = ["flash_attn_interface", "flash_attn.cute"]


def flash_backend(monkeypatch, module):
    install(monkeypatch, module)
    return flash.FlashBackend(DEVICE, flash=flash.find_flash_attention(9), scratch_bytes=2**20)


@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize("module", PAGED)
def test_flash_attn_reads_the_pool_in_place_and_no_spare_sequence(monkeypatch, module, window):
    backend, lengths = flash_backend(monkeypatch, module), [(90, 1), (70, 40), (5, 1)]
    batch, kv = scattered_kv(REFERENCE, lengths, 16, 2, 80, torch.float16)
    queries = 2 * random_tensor(45, 4 * 80, dtype=torch.float16)
    padded = replace(
        batch,
        query_starts=functional.pad(batch.query_starts, (0, 1), value=42),
        context_lens=functional.pad(batch.context_lens, (0, 1), value=30),  # an older step's
        table_starts=functional.pad(batch.table_starts, (0, 1), value=2**30),
        max_context_len=2**15,
    )
    backend.paged_cases.add(backend.case_of(queries, kv, padded, window))
    expected = REFERENCE.attention(queries[:42], kv, batch, 0.1, window)
    assert_near(backend.attention(queries, kv, padded, 0.1, window)[:42], expected)
    assert calls == [[90, 70, 5]]


@pytest.mark.parametrize("activation", ["silu", "relu2"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the spare row
def test_grouped_experts_match_the_reference(backend, monkeypatch, activation):
    dtype = torch.bfloat16 if ON_GPU else torch.float32
    gate_up, down = (
        backend.pack_experts(random_tensor(5, *sides, dtype=dtype) / 4)
        for sides in [(16 if activation == "relu2" else 32, 24), (24, 16)]
    )
    experts = Experts(gate_up, down, 2, False, activation)
    x, scores = random_tensor(7, 24, dtype=dtype), random_tensor(7, 5, dtype=dtype, seed=1)
    scores[:, 2] = -9  # an expert without a row
    monkeypatch.setattr(backend, "groups_past", 6)
    monkeypatch.setattr("batonkv.kernels.gpu.experts.through_experts", None)
    mixed = backend.mix_experts(x, scores, experts)
    compare("experts", mixed, REFERENCE.mix_experts(x, scores, experts), 5e-2 if ON_GPU else 1e-5)


@pytest.mark.parametrize(
    ("challenger", "seconds", "wins"),
    [
        (lambda: torch.ones(1, 4), 0.5, True),
        (lambda: torch.ones(1, 4), 0.99, False),
        (lambda: torch.full((1, 4), 1.2), 0.5, False),
        (lambda: torch.ones(1, 4).view(3), 0.5, False),
    ],
)
def test_a_challenger_must_be_right_and_clearly_faster(monkeypatch, challenger, seconds, wins):
    monkeypatch.setattr(
        race, "device_seconds", lambda work, _: seconds if work is challenger else 1
    )
    assert race.is_faster("it", challenger, lambda: torch.ones(1, 4)) == wins


def test_each_kind_of_step_goes_to_its_own_winner(tiny_model, monkeypatch):
    backend, shape = flash_backend(monkeypatch, PAGED[0]), Checkpoint.open(tiny_model).config
    shape = msgspec.structs.replace(shape, windows=(None, 9))
    monkeypatch.setattr(tuning, "_steps", lambda *sizes: [[(21, 1)], [(21, 2)]])
    # For the stream, without and then with a window; and then for the chunk.
    times = itertools.chain([1, 2], [2, 1], [2, 1], [1, 2])
    monkeypatch.setattr(race, "device_seconds", lambda *arguments: next(times))
    tuning.tune(backend, KernelUses(shape, fp8_kv=True), torch.float16, 16, 1)
    assert not calls
    tuning.tune(backend, KernelUses(shape), torch.float16, 16, 1)
    for new, window, is_paged in (1, None, True), (1, 9, False), (3, None, False), (3, 9, True):
        batch, kv = scattered_kv(REFERENCE, [(30, new)], 16, 2, 16, torch.float16)
        calls.clear()
        backend.attention(random_tensor(new, 64, dtype=torch.float16), kv, batch, 0.1, window)
        assert bool(calls) == is_paged


@pytest.mark.parametrize("kv_heads", [1, 8, 40])
def test_the_trials_are_one_of_each_kind(kv_heads):
    batches = (tuning.scattered_batch(step)[0] for step in tuning._steps(kv_heads, 132))
    assert len({tuning.kind_of(batch, kv_heads, 132) for batch in batches}) == 4


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_the_installed_libraries_are_right_at_production_sizes(tiny_model, caplog):

    sizes = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4}
    shape = msgspec.structs.replace(Checkpoint.open(tiny_model).config, head_dim=128, **sizes)
    experts = ExpertsConfig(
        count=128, per_token=8, intermediate_size=768, renormalize=True, layers=(0,)
    )
    backend, uses = choose_backend("auto", DEVICE, 1), KernelUses(shape, experts=experts)
    tuning.tune(backend, uses, torch.bfloat16, 16, 1)
    assert "Doing without" not in caplog.text
