"""Quantised matrices on the Triton backend, against their dequantised weights."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional
from torch.nn.functional import ScalingType

from batonkv.kernels.backend import FP8, Experts
from batonkv.kernels.forms import Form
from support.devices import DEVICE, ON_GPU, REFERENCE, assert_near, random_tensor
from support.forms import FORMS

scaled = pytest.importorskip("batonkv.kernels.gpu.scaled", reason="Triton is built for Linux only")


def random_matrix(form, outputs, inputs, dtype, seed=0):
    return form.random(outputs, inputs, dtype, torch.Generator().manual_seed(seed))


def assert_product(backend, weight, rows):
    outputs, inputs = weight.shape
    x, bias = (
        random_tensor(rows, inputs, dtype=weight.dtype),
        random_tensor(outputs, dtype=weight.dtype),
    )
    assert_near(
        backend.linear(x, backend.pack(weight, bias)),
        REFERENCE.linear(x, REFERENCE.pack(weight, bias)),
    )


@pytest.mark.parametrize("name", FORMS)
def test_products_and_embeddings_are_those_of_the_dequantised_weights(backend, dtype, name):
    weight = random_matrix(FORMS[name], 70, 296, dtype)  # no side is whole tiles or whole groups
    assert_product(backend, weight, rows=3)
    ids = torch.tensor([69, 0, 7], dtype=torch.int32, device=DEVICE)
    assert_near(
        backend.embed(backend.pack(weight), ids), REFERENCE.embed(REFERENCE.pack(weight), ids)
    )


@pytest.mark.parametrize("rows", [1, 33, 130])
def test_every_size_of_tile(backend, rows):
    assert_product(backend, random_matrix(FORMS["awq"], 136, 256, torch.float16), rows)


def test_a_ranks_columns_may_have_groups_that_are_no_power_of_two(backend):
    whole = random_matrix(Form("int4", 48), 24, 480, torch.float32)
    assert_product(backend, whole.columns(slice(240, 480)), rows=2)


@pytest.mark.parametrize(
    ("name", "tokens"), [("fp8 by blocks", 3), ("nvfp4", 3), ("gptq", 3), ("awq", 50)]
)
def test_experts(backend, name, tokens):
    def mixed(ops):
        gate_up, down = (
            ops.pack_experts(random_matrix(FORMS[name], *shape, torch.float32, i) for i in range(3))
            for shape in [(96, 160), (160, 48)]
        )
        x, scores = (random_tensor(tokens, n) for n in (160, 3))
        return ops.mix_experts(x, scores, Experts(gate_up, down, 2, True, "silu"))

    assert_near(mixed(backend), mixed(REFERENCE))


def by_blocks(x, weights, x_scales, x_recipe, scales, recipe, output_dtype):
    """`scaled_mm` on Hopper, after the checks that torch and cuBLAS make there."""
    (rows, inputs), outputs = x.shape, weights.shape[1]
    assert x.dtype == weights.dtype == FP8 and x_recipe == recipe == ScalingType.BlockWise1x128
    assert x.is_contiguous() and weights.T.is_contiguous() and rows % 4 == outputs % 16 == 0
    for each, count in (x_scales, rows), (scales, outputs):
        assert each.dtype == torch.float32
        assert (each.shape, each.stride()) == ((count, inputs // 128), (1, count))
    left, right = (
        values.float() * each.repeat_interleave(128, 1)
        for values, each in [(x, x_scales), (weights.T, scales)]
    )
    return (left @ right.T).to(output_dtype)


@pytest.fixture
def torch_is_asked_anew():
    scaled._multiplies.cache_clear()
    yield
    scaled._multiplies.cache_clear()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["fp8 by rows", "fp8 by blocks"])
def test_fp8_weights_meet_fp8_activations(backend, name, monkeypatch, torch_is_asked_anew):
    if name == "fp8 by blocks" and not ON_GPU:  # a CPU's torch has only the other
        monkeypatch.setattr(functional, "scaled_mm", by_blocks)
    elif not ON_GPU and torch.__version__ < "2.13":
        pytest.skip("this torch has no such product on a CPU")
    dtype = torch.bfloat16 if ON_GPU else torch.float16
    weight = random_matrix(replace(FORMS[name], row_scales=True), 32, 1152, dtype)
    if not scaled._multiplies(DEVICE, dtype, by_blocks=weight.group == 128) and ON_GPU:
        pytest.skip("torch has no such product on this GPU")
    x = random_tensor(5, 1152, dtype=dtype)
    x[3], x[4] = 0, torch.nan  # as a graph's padding may be
    bias = random_tensor(32, dtype=dtype)
    matrix = backend.pack(weight, bias)

    groups = x[:4].float().unflatten(1, (-1, weight.group))
    scales = (groups.abs().amax(2, keepdim=True) / 448).clamp(min=1e-30)
    rounded = ((groups * (1 / scales)).to(FP8).float() * scales).flatten(1)
    dequantised = weight.dequantize().to(DEVICE)
    assert_near(backend.linear(x, matrix)[:4], (rounded @ dequantised.T + bias).to(dtype))
    ids = torch.tensor([31], dtype=torch.int32, device=DEVICE)
    assert_near(backend.embed(matrix, ids), dequantised[31:].to(dtype))


def test_a_gpu_without_fp8_products_widens_the_weights(backend, monkeypatch, torch_is_asked_anew):
    def refuse(*args, **kwargs):
        raise RuntimeError("only supported on CUDA devices with compute capability >= 9.0 or 8.9")

    monkeypatch.setattr(functional, "scaled_mm", refuse)
    assert_product(backend, random_matrix(FORMS["fp8 by rows"], 32, 128, torch.float16), rows=2)


def test_float32_never_rounds_activations(backend):
    assert_product(backend, random_matrix(FORMS["fp8 by rows"], 32, 128, torch.float32), rows=2)


@pytest.mark.skipif(not ON_GPU, reason="too slow for the interpreter")
@pytest.mark.parametrize("name", ["int8", "awq", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("rows", [1, 100, 4096])
def test_products_at_production_sizes(backend, name, rows):
    assert_product(backend, random_matrix(FORMS[name], 4096, 14336, torch.bfloat16), rows)
