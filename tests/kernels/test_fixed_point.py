"""The CPU's products in fixed point: exactly as described, and finer than bfloat16."""

from pathlib import Path

import pytest
import torch
from torch.nn import functional

from batonkv.bench.quality import passages
from batonkv.checkpoint.config import ModelShape
from batonkv.checkpoint.files import find_model
from batonkv.kernels.backend import UNSCALED
from batonkv.kernels.cpu.backend import CpuBackend
from batonkv.kernels.cpu.library import runnable_libraries
from batonkv.kernels.reference import ReferenceBackend
from batonkv.kernels.selfcheck import KernelUses, MismatchError, check_kernels
from support.batches import blank_batch, scattered_batch, scattered_kv
from support.latent import assert_trials_agree, odd_sizes
from support.nodes import built_model

REFERENCE = ReferenceBackend(torch.device("cpu"))
SPAN = 192


@pytest.fixture(scope="module", params=list(runnable_libraries()))
def backend(request):
    backend = CpuBackend(
        request.param, runnable_libraries()[request.param], threads=3, fixed_point=True
    )
    if request.param == "avx512":
        assert backend.fixed_point == ("avx512_vnni" in Path("/proc/cpuinfo").read_text())
    else:
        assert backend.fixed_point == (request.param == "avx2")
    if not backend.fixed_point:
        pytest.skip("it multiplies in another way on this processor")
    return backend


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def rounded(values, one_step_a_row):
    spans = functional.pad(values.double(), (0, -values.shape[1] % SPAN)).unflatten(1, (-1, SPAN))
    squares = spans.square().sum(dim=2, keepdim=True) * 1.001
    squares = squares.amax(dim=1, keepdim=True) if one_step_a_row else squares
    step = (squares.clamp(min=1e-38).sqrt().log2().floor() - 14).exp2()
    return ((spans / step).round() * step).flatten(1)[:, : values.shape[1]]


def error(actual, expected):
    """That of the worst row."""
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max()


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (67, 34), (128, 192), (1023, 1103)])
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "too sparse to compress"])
def test_a_product_is_that_of_the_rounded_values(backend, outputs, inputs, sparse):
    weight = torch.randn(outputs, inputs) * torch.logspace(-0.3, 0, outputs)[:, None] / inputs**0.5
    for start, outlier in enumerate([2, 0, -1e-20]):
        weight.view(-1)[start::9001] = outlier
    weight[:, 1::7] *= not sparse
    weight, bias = weight.bfloat16(), torch.randn(outputs).bfloat16() if inputs > 34 else None
    matrix = backend.pack(weight, bias)
    assert outputs < 100 or (matrix.outliers is None) == sparse
    for rows in 7, 13, 50, 301:
        x = torch.randn(rows, inputs)
        x[0], x[1, ::50] = 0, 20
        expected = rounded(x, False) @ rounded(weight, True).T + (0 if bias is None else bias)
        torch.testing.assert_close(
            backend.linear(x, matrix), expected.float(), rtol=1e-5, atol=1e-5
        )


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
@pytest.mark.parametrize("spike", [1, 30])
def test_it_is_finer_than_rounding_activations_to_bfloat16(backend, scale, spike):
    weight, x = torch.randn(256, 2048).bfloat16(), torch.randn(20, 2048) * scale
    x[:, 100::500] *= spike
    exact = x.double() @ weight.double().T
    usual = error(x.bfloat16().double() @ weight.double().T, exact)
    assert error(backend.linear(x, backend.pack(weight)), exact) < usual / 3


@pytest.mark.parametrize("width", [1, 64, 192, 768])
def test_rows_that_are_parallel_to_the_weights_do_not_overflow(backend, width):
    sizes = torch.linspace(1, 2, 257)[:, None].expand(-1, width)
    weight, x = torch.cat([sizes, -sizes]).bfloat16(), (sizes * (1 - 2**-20)).contiguous()
    expected = x @ weight.float().T
    torch.testing.assert_close(backend.linear(x, backend.pack(weight)), expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_leaves_the_others_alone(backend, bad):
    x, matrix = torch.randn(9, 400), backend.pack(torch.randn(70, 400).bfloat16())
    before = backend.linear(x, matrix)
    x[2, 300] = bad
    after = backend.linear(x, matrix)
    assert after[2].isnan().all()
    assert (after == before).all(dim=1).tolist() == [row != 2 for row in range(9)]


def test_a_matrix_with_an_absurd_weight_is_multiplied_as_floats(backend):
    weight = torch.randn(64, 32).bfloat16()
    weight[3, 5] = 1e20
    assert torch.equal(backend.linear(torch.eye(32), backend.pack(weight)), weight.T.float())


def test_packing_does_not_depend_on_torchs_default_dtype(backend):
    weight, x = torch.randn(64, 32).bfloat16(), torch.randn(9, 32)
    torch.set_default_dtype(torch.float64)  # a narrower one would fail by overrunning the heap
    try:
        matrix = backend.pack(weight)
    finally:
        torch.set_default_dtype(torch.float32)
    assert matrix.steps.dtype == torch.float32
    assert torch.equal(backend.linear(x, matrix), backend.linear(x, backend.pack(weight)))


def test_the_self_check_reaches_it(backend, monkeypatch):
    uses, pack = KernelUses(ModelShape(99, 32, 32, 1, 2, 1, 16, 256)), backend.pack
    check_kernels(backend, uses, torch.bfloat16, 16)

    def overflowing(*tensors):
        matrix = pack(*tensors)
        return matrix._replace(steps=matrix.steps / 16)

    monkeypatch.setattr(backend, "pack", overflowing)
    with pytest.raises(MismatchError, match="linear"):
        check_kernels(backend, uses, torch.bfloat16, 16)


def test_the_matrices_of_latent_attention_may_fill_no_vector(backend):
    assert_trials_agree(backend, odd_sizes("mistral4"), 1e-2, torch.bfloat16, block_size=5)


def test_a_captured_gate_is_as_the_plain_one(backend):
    x, matrix = torch.randn(300, 200), backend.pack(torch.randn(256, 200).bfloat16())

    def forward(_):
        return backend.gated_activation(backend.linear(x, matrix), "silu")

    batch = blank_batch(tokens=300, sequences=1, blocks=1, max_context_len=1)
    assert torch.equal(backend.capture(forward, batch)(batch), forward(batch))


@pytest.mark.parametrize(
    ("block_size", "kv_heads", "group", "dim"), [(16, 3, 3, 64), (32, 1, 8, 80), (16, 2, 1, 16)]
)
@pytest.mark.parametrize("window", [None, 1, 300])
def test_attention_is_finer_than_bfloat16_could_hold(
    backend, block_size, kv_heads, group, dim, window
):
    """Unused slots hold NaN. A lone sequence has its context cut among the threads."""
    for lengths in [(1, 1), (300, 1), (33, 33), (531, 27), (333, 97)], [(275, 41)]:
        batch, kv = scattered_kv(backend, lengths, block_size, kv_heads, dim, torch.bfloat16)
        _, plain = scattered_kv(REFERENCE, lengths, block_size, kv_heads, dim, torch.bfloat16)
        queries = 2 * torch.randn(len(batch.slots), kv_heads * group * dim)
        exact = REFERENCE.attention(queries, plain, batch, dim**-0.5, window)
        assert error(backend.attention(queries, kv, batch, dim**-0.5, window), exact) < 2**-10


@pytest.mark.parametrize("dim", [48, 512])
def test_a_soft_cap_and_sinks_apply_and_a_spoilt_sequence_spoils_no_other(backend, dim):
    lengths = [(290, 40), (61, 29)]
    batch, kv = scattered_kv(backend, lengths, 16, 1, dim, torch.bfloat16)
    _, plain = scattered_kv(REFERENCE, lengths, 16, 1, dim, torch.bfloat16)
    queries = torch.randn(69, 2 * dim)
    rest = batch, dim**-0.5, 270, 1.5, UNSCALED, torch.tensor([4.0, -1.0])
    before = backend.attention(queries, kv, *rest)
    assert error(before, REFERENCE.attention(queries, plain, *rest)) < 2**-10
    queries[:40], kv[batch.block_table[: batch.table_starts[1]].long()] = torch.nan, torch.nan
    assert torch.equal(backend.attention(queries, kv, *rest)[40:], before[40:])


@pytest.mark.real
@pytest.mark.parametrize("size", ["135M", "360M", "1.7B"])
def test_a_real_model_loses_far_less_than_in_torchs_bfloat16(size, capsys):
    name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    build = [each for each in runnable_libraries().items() if each[0] != "avx512bf16"][-1]
    fixed, floats = CpuBackend(*build, 2, fixed_point=True), CpuBackend(*build, 2)
    if not fixed.fixed_point:
        pytest.skip("it multiplies in another way on this processor")

    @torch.inference_mode()
    def logprobs(backend, dtype):
        model, rows = built_model(find_model(name, weights=True), backend, dtype, 512), []
        for text in passages(name, 1000):
            batch, blocks = scattered_batch([(len(text), len(text))])
            batch.token_ids.copy_(text)
            hidden = model.forward(batch, torch.zeros(model.kv_shape(blocks, 16), dtype=dtype))
            rows.append(model.logits(hidden).double().log_softmax(-1))
        return torch.cat(rows)

    right = logprobs(floats, torch.float32)
    ours, unrounded, torchs = (
        float((right.exp() * (right - logprobs(each, torch.bfloat16))).sum(dim=1).mean())
        for each in (fixed, floats, REFERENCE)
    )
    with capsys.disabled():
        print(f"\n{size}: KL {ours:.1e}; as floats {unrounded:.1e}; torch {torchs:.1e}")
    assert ours < torchs / 10
