"""The kernels that only some families need, on every backend, against the reference."""

import pytest
import torch

from batonkv.kernels.backend import Experts
from batonkv.kernels.choice import choose_backend
from batonkv.kernels.reference import ReferenceBackend
from batonkv.kernels.scattered import scattered_batch
from batonkv.kernels.selfcheck import compare
from support.devices import DEVICE, ON_GPU
from support.families import save_family
from support.models import reference_model
from support.nodes import built_model

CPU = torch.device("cpu")
REFERENCE = ReferenceBackend(CPU)
TOLERANCE = {torch.float32: 1e-5, torch.float16: 5e-3, torch.bfloat16: 3e-2}


@pytest.fixture(params=["float32", "half"])
def dtype(request, backend):
    interpreted = backend.name == "triton" and not ON_GPU  # where bfloat16 products are wrong
    half = torch.float16 if interpreted else torch.bfloat16
    return torch.float32 if request.param == "float32" else half


def values(*shape, dtype):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def activations(backend, x):
    return backend.embed(backend.pack(x), torch.arange(len(x), device=backend.device).int())


def mixed(backend, x, scores, weights, per_token, renormalize=True):
    experts = Experts(*map(backend.pack_experts, weights), per_token, renormalize, "silu")
    return backend.mix_experts(activations(backend, x), activations(backend, scores), experts)


def expert_weights(count, dtype):
    return [values(count, 2 * 21, 70, dtype=dtype) / 8, values(count, 70, 21, dtype=dtype)]


@pytest.mark.parametrize(
    ("tokens", "count", "per_token", "renormalize"),
    [(1, 8, 2, True), (23, 5, 3, False), (4, 1, 1, True), (130, 2, 1, False)],
)
def test_experts_match_the_reference(backend, dtype, tokens, count, per_token, renormalize):
    x, weights = values(tokens, 70, dtype=dtype), expert_weights(count, dtype)
    scores = (values(tokens, count, dtype=torch.float32).argsort() / 2).to(dtype)  # without ties
    scores[:, -1] += 9  # every token's choice, so that its rows fill more than one tile
    ours = mixed(backend, x, scores, weights, per_token, renormalize)
    wide = x.float(), scores.float(), [weight.float() for weight in weights]
    compare("mix_experts", ours, mixed(REFERENCE, *wide, per_token, renormalize), TOLERANCE[dtype])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_row_of_nan_spoils_no_other_row(backend):
    x, scores = values(4, 70, dtype=torch.float32), values(4, 5, dtype=torch.float32)
    weights = expert_weights(5, torch.float32)
    x[1:3], scores[1:3] = torch.nan, torch.nan
    ours = mixed(backend, x, scores, weights, 3)[::3]
    compare("mix_experts", ours, mixed(REFERENCE, x[::3], scores[::3], weights, 3), 1e-5)


@pytest.mark.parametrize(("heads", "normed", "dim"), [(3, 2, 6), (20, 18, 80)])
def test_head_norms_and_scaling_match_the_reference(backend, dtype, heads, normed, dim):
    x, gains = values(3, heads * dim, dtype=dtype), values(normed, dim, dtype=torch.float32)
    ours = backend.norm_heads(activations(backend, x), gains.to(backend.device), 1e-3)
    expected = REFERENCE.norm_heads(x.float(), gains, 1e-3) * 0.3
    compare("norm_heads", backend.scale(ours, 0.3), expected, TOLERANCE[dtype])


def test_a_mixture_of_experts_matches_transformers_on_the_triton_kernels(tmp_path):
    pytest.importorskip("triton", reason="Triton is built for Linux only")
    folder = save_family(tmp_path, "qwen3-moe", num_hidden_layers=2, num_experts=4)
    model = built_model(folder, choose_backend("triton", DEVICE, 1), torch.float32, 16)
    batch, blocks = scattered_batch([(5, 5)], device=DEVICE)
    pool = torch.zeros(model.kv_shape(blocks, 16), device=DEVICE)
    expected = reference_model(folder)(batch.token_ids[None].cpu()).logits[0].detach()
    compare("logits", model.logits(model.forward(batch, pool)), expected, 1e-4)
