"""The C++ products with quantised matrices, in every build that this processor runs."""

from pathlib import Path

import pytest
import torch

from batonkv.kernels.backend import Experts
from batonkv.kernels.cpu.backend import CpuBackend
from batonkv.kernels.cpu.library import runnable_libraries
from batonkv.kernels.forms import Form
from batonkv.kernels.quantized import quantize
from batonkv.kernels.reference import ReferenceBackend
from support.batches import blank_batch

REFERENCE = ReferenceBackend(torch.device("cpu"))
FORMS = [
    Form("int8", 32, torch.bfloat16),
    Form("int8", zeros=True),
    Form("int4", 32, torch.bfloat16),
    Form("int4", 128, torch.float16, zeros=True, reordered=True),
    Form("int4", 48, torch.float16, zeros=True),
    Form("fp8"),
    Form("fp8", 128, torch.float8_e8m0fnu),
    Form("fp4", 32, torch.float8_e8m0fnu),
    Form("fp4", 16, torch.float8_e4m3fn, row_scales=True),
]
every_form = pytest.mark.parametrize("form", FORMS, ids=str)


@pytest.fixture(scope="module", params=list(runnable_libraries()))
def backend(request):
    return CpuBackend(request.param, runnable_libraries()[request.param], threads=3)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def made_up(form, outputs, inputs, dtype):
    return form.random(outputs, inputs, dtype, torch.default_generator)


def span_of(backend, weight):
    """How many activations are rounded together, if any are."""
    if "avx512" in backend.name:
        has_dots = "avx512_vnni" in Path("/proc/cpuinfo").read_text()
    else:
        has_dots = backend.name == "cpu-avx2"
    if not has_dots or weight.dtype == torch.float32 or weight.element == "fp8":
        return None
    if weight.group % 32 == 0 or weight.group >= weight.shape[1]:
        return 32
    return 16 if weight.element == "fp4" else None


def in_8_bits(rows, inputs, span):
    """Activations that rounding leaves as they are, with a different scale in each span."""
    levels = torch.randint(-127, 128, [rows, inputs]).float()
    levels[:, ::span] = -127
    scales = 2.0 ** torch.randint(-10, -4, [rows, inputs // span + 1])
    return levels * scales.repeat_interleave(span, dim=1)[:, :inputs]


def error(actual, expected):
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max()


@every_form
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("outputs", "inputs"), [(5, 6), (700, 64), (67, 1102)])
def test_a_product_is_that_of_the_dequantised_weights(backend, form, dtype, outputs, inputs):
    weight, bias = made_up(form, outputs, inputs, dtype), torch.randn(outputs)
    matrix, span = backend.pack(weight, bias), span_of(backend, weight)
    for rows in [1, 2, 3, 4, 5, 6, 7, 50, 301]:
        x = in_8_bits(rows, inputs, span) if span else torch.randn(rows, inputs)
        if weight.order is not None:
            x = x[:, weight.order.argsort()]
        assert error(backend.linear(x, matrix), x @ weight.dequantize().T + bias) < 1e-5


@every_form
def test_activations_are_rounded_to_the_nearest_of_255_levels_or_not_at_all(backend, form):
    weight, x = made_up(form, 256, 512, torch.bfloat16), torch.randn(9, 512)
    seen, span = x, span_of(backend, weight)
    if span:
        order = torch.arange(512) if weight.order is None else weight.order
        spans = x[:, order].unflatten(1, (-1, span))
        steps = spans.abs().amax(dim=2, keepdim=True) / 127
        seen = ((spans / steps).round() * steps).flatten(1)[:, order.argsort()]
    assert error(backend.linear(x, backend.pack(weight)), seen @ weight.dequantize().T) < 1e-5


@every_form
def test_embedding_gives_the_dequantised_rows(backend, form):
    weight, tokens = made_up(form, 131, 166, torch.bfloat16), torch.randperm(131).int()
    found = backend.embed(backend.pack(weight), tokens)
    torch.testing.assert_close(found, weight.dequantize()[tokens], rtol=1e-6, atol=0)


@every_form
def test_experts(backend, form):
    gate_up, down = (
        [made_up(form, *shape, torch.float32) for _ in range(4)] for shape in [(96, 160), (160, 48)]
    )
    x, scores = torch.randn(11, 160), torch.randn(11, 4)
    ours, theirs = (
        ops.mix_experts(
            x, scores, Experts(ops.pack_experts(gate_up), ops.pack_experts(down), 2, True, "silu")
        )
        for ops in (backend, REFERENCE)
    )
    assert error(ours, theirs) < 1e-5


@pytest.mark.parametrize("element", ["int8", "int4", "fp8"])
def test_a_captured_gate_is_as_the_plain_one(backend, element):
    table, gates = (
        backend.pack(quantize(torch.randn(shape), element, torch.bfloat16))
        for shape in [(50, 96), (256, 96)]
    )

    def forward(batch):
        x = backend.embed(table, batch.token_ids)
        return backend.gated_activation(backend.linear(x, gates), "silu")

    batch = blank_batch(20, 1, 2, 20)
    batch.token_ids.copy_(torch.arange(20))
    assert torch.equal(backend.capture(forward, batch)(batch), forward(batch))


@pytest.mark.parametrize("element", ["int8", "int4", "fp8"])
def test_a_row_is_the_same_whatever_its_neighbours_hold(backend, element):
    matrix = backend.pack(quantize(torch.randn(70, 100), element, torch.bfloat16))
    x = torch.randn(5, 100)
    x[1, 40], x[2, 99], x[3] = torch.nan, torch.inf, 0
    out = backend.linear(x, matrix)
    assert out.isfinite().all(dim=1).tolist() == [True, False, False, True, True]
    assert not out[3].any()
    torch.testing.assert_close(out[4:], backend.linear(x[4:], matrix), rtol=1e-5, atol=1e-5)


@every_form
def test_a_packed_matrix_keeps_its_width(backend, form):
    weight = made_up(form, 512, 1536, torch.bfloat16)
    matrix = backend.pack(weight)
    held = [matrix.panels, *(t for t in matrix.quantization.keeps_alive if torch.is_tensor(t))]
    assert weight.nbytes <= sum(tensor.nbytes for tensor in held) < 1.01 * weight.nbytes
