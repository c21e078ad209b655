"""Every backend on a pool of E4M3 numbers."""

from importlib.util import find_spec

import pytest
import torch

from batonkv.kernels.backend import FP8, KvScales
from batonkv.kernels.choice import choose_backend
from batonkv.kernels.cpu.library import runnable_libraries
from batonkv.kernels.scattered import scattered_batch
from support.devices import DEVICE

CPU = torch.device("cpu")
NAMES = ["reference", *(f"cpu-{name}" for name in runnable_libraries())]
SCALES = KvScales(key=0.25, value=2**-8)  # values past 1.75 are out of range


@pytest.fixture(scope="module", params=NAMES + ["triton"] * bool(find_spec("triton")))
def backend(request):
    return choose_backend(request.param, DEVICE if request.param == "triton" else CPU, 1)


def stored(backend, qkv, lengths, block_size, dim, scales):
    """A pool with these rows in it, unrotated, and NaN everywhere else. It has one KV head."""
    batch, blocks = scattered_batch([(c, c) for c in lengths], block_size, device=backend.device)
    kv = torch.full((blocks, 1, 2, block_size, dim), torch.nan, dtype=FP8, device=backend.device)
    no_turn = torch.tensor([1.0, 0.0]).repeat_interleave(dim // 2).repeat(max(lengths), 1)
    backend.rotate_and_store(qkv.to(kv.device), no_turn.to(kv.device), kv, batch, scales)
    return kv


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_values_are_rounded_to_the_nearest_and_saturate(backend):
    every = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (every[1:] + every[:-1]) / 2
    beyond = torch.tensor([449, 464, 465, 480, 1e30, torch.inf, torch.nan])
    sizes = torch.cat([every, ties, ties * (1 + 2**-20), ties * (1 - 2**-20), beyond])
    values = torch.cat([sizes, -sizes]).view(16, 64)
    qkv = torch.cat([torch.zeros(16, 128), values], dim=1)
    pool = stored(backend, qkv, [16], 16, 64, KvScales()).cpu().float()
    held = pool[~pool.isnan().all(-1).all(-1).all(-1)[:, 0]][0, 0, 1]

    expected = values.clamp(-448, 448).to(FP8).float()
    assert torch.equal(held[~values.isnan()], expected[~values.isnan()])
    assert held[values.isnan()].abs().tolist() == [448, 448]


@pytest.mark.parametrize(("block_size", "dim"), [(16, 64), (5, 40)])
def test_attention_is_exact_on_the_rounded_keys_and_values(backend, block_size, dim):
    lengths, generator = [(83, 41), (1, 1), (140, 1)], torch.Generator().manual_seed(0)
    contexts = [context for context, _ in lengths]
    qkv = torch.randn(sum(contexts), 3, dim, generator=generator)
    queries = 2 * torch.randn(43, 2, dim, generator=generator)
    kv = stored(backend, qkv.flatten(1), contexts, block_size, dim, SCALES)
    batch, _ = scattered_batch(lengths, block_size, device=kv.device)
    out = backend.attention(queries.flatten(1).to(kv.device), kv, batch, 0.1, kv_scales=SCALES)

    keys, values = (
        (qkv[:, i] / scale).clamp(-448, 448).to(FP8).float() * scale
        for i, scale in enumerate(SCALES, start=1)
    )
    spans = [*(slice(0, end) for end in range(43, 84)), slice(83, 84), slice(84, 224)]
    expected = [
        (0.1 * query @ keys[span].T).softmax(-1) @ values[span]
        for query, span in zip(queries, spans, strict=True)
    ]
    torch.testing.assert_close(out.cpu(), torch.stack(expected).flatten(1), rtol=2e-5, atol=2e-5)
