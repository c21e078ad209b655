"""Every build of the C++ kernels that this processor can run, against the reference."""

import dataclasses
import mmap
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch

from batonkv.checkpoint.checkpoint import Checkpoint
from batonkv.kernels import cpu
from batonkv.kernels.backend import SamplingBatch
from batonkv.kernels.cpu.backend import CpuBackend
from batonkv.kernels.cpu.library import INSTRUCTION_SETS, runnable_libraries
from batonkv.kernels.cpu.memory import HugePages
from batonkv.kernels.reference import ReferenceBackend
from batonkv.kernels.selfcheck import KernelUses, check_kernels
from support.batches import blank_batch, scattered_batch, scattered_kv, staged
from support.models import save_tiny_model
from support.nodes import built_model

REFERENCE = ReferenceBackend(torch.device("cpu"))
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
PER_SEQUENCE = ["query_starts", "context_lens", "table_starts"]
# AVX-512's tile shapes and bf16 arithmetic, from plain vector code, for processors that lack it.
EMULATED = "emulated-avx512bf16"


def build_emulation(folder):
    flags = "-std=c++17 -O1 -fPIC -pthread -w -DBATONKV_EMULATE_AVX512 -DBATONKV_EMULATE_BF16"
    if "avx2" in runnable_libraries():
        flags += " -mavx2 -mfma"
    compiler = partial(subprocess.run, cwd=folder, check=True)
    command = [*os.environ.get("CXX", "c++").split(), *flags.split()]
    sources = sorted((Path(cpu.__file__).parent / "src").glob("*.cpp"))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compiler, [[*command, "-c", source] for source in sources]))
    compiler([*command, "-shared", *folder.glob("*.o"), "-o", "emulated.so"])
    return str(folder / "emulated.so")


@pytest.fixture(scope="module", params=[*INSTRUCTION_SETS, EMULATED])
def backend(request, tmp_path_factory):
    libraries = runnable_libraries()
    assert libraries, "the C++ kernels were not built"
    if request.param == EMULATED:
        if "avx512bf16" in libraries:
            pytest.skip("this processor runs the real thing")
        return CpuBackend(EMULATED, build_emulation(tmp_path_factory.mktemp("build")), threads=3)
    if request.param not in libraries:
        pytest.skip(f"this processor lacks {request.param}")
    return CpuBackend(request.param, libraries[request.param], threads=3)


@pytest.fixture(autouse=True)
def seeded_torch_on_one_thread():
    """On a busy machine, torch's threads spend far longer waiting for each other than working."""
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def rounds_activations(backend, dtype):
    return dtype == torch.bfloat16 and backend.name.endswith("bf16")


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (5, 3), (67, 34), (128, 64), (200, 1101)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_linear(backend, dtype, outputs, inputs, has_bias):
    weight = (torch.randn(outputs, inputs) * inputs**-0.5).to(dtype)
    bias = torch.randn(outputs).to(dtype) if has_bias else None
    matrix = backend.pack(weight, bias)
    plain = REFERENCE.pack(weight.float(), bias.float() if has_bias else None)
    for rows in [0, 1, 2, 3, 4, 5, 6, 7, 13, 50, 301]:
        x = torch.randn(rows, inputs)
        seen = x.bfloat16().float() if rounds_activations(backend, dtype) else x
        assert_close(backend.linear(x, matrix), REFERENCE.linear(seen, plain))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_of_nan_leaves_the_others_alone(backend, dtype):
    x = torch.randn(4, 7)
    x[2] = torch.nan
    out = backend.linear(x, backend.pack(torch.randn(9, 7).to(dtype)))
    assert out.isnan().any(dim=1).tolist() == [False, False, True, False]


@pytest.mark.parametrize("dtype", DTYPES)
def test_embed_returns_rows_exactly(backend, dtype):
    table = (torch.randn(259, 37) * torch.logspace(-8, 4, 37)).to(dtype)
    table[0, :2] = torch.tensor([torch.inf, -torch.inf])
    tokens = torch.randperm(259).int()
    assert torch.equal(backend.embed(backend.pack(table), tokens), table[tokens].float())


def with_outliers(outliers, scale=1):
    """Ragged and deep, but with so little padding and so few `outliers` that it is compressed."""
    weight = (torch.randn(1023, 1103) * scale).bfloat16()
    places = torch.cat([torch.tensor([0, 1, -1]), torch.randint(weight.numel(), [300])])
    values = torch.tensor(outliers).bfloat16()
    weight.view(-1)[places] = values[torch.arange(len(places)) % len(values)]
    return weight


def compressed(backend, weight, bias=None):
    matrix = backend.pack(weight, bias)
    assert (matrix.panels.nbytes < 0.77 * weight.nbytes) == (backend.name != "cpu-portable")
    return matrix


def assert_holds_every_bit(backend, matrix, weight):
    rows = backend.embed(matrix, torch.arange(len(weight), dtype=torch.int32))
    assert torch.equal(rows.view(torch.int32), weight.view(torch.int16).int() << 16)


@pytest.mark.parametrize("scale", [2.0**-124, 0.02, 2.0**126])
def test_a_compressed_matrix_holds_every_bit(backend, scale):
    weight = with_outliers([0, -0.0, 1e-40, -1e-20, 3e38, -torch.inf, torch.nan], scale)
    assert_holds_every_bit(backend, compressed(backend, weight), weight)


def test_what_a_tensor_gives_up_goes_to_the_next_unless_another_lies_between():
    memory = HugePages()
    first = memory.shrink(memory.zeros([4, 4096], torch.uint8), 3)
    second, third = (memory.zeros([4, 4096], torch.uint8) for _ in range(2))
    memory.shrink(second, 3)
    starts = [each.data_ptr() for each in (first, second, third, memory.zeros([1], torch.uint8))]
    assert [(start - starts[0]) / 4096 for start in starts] == [0, 3, 7, 11]


def test_a_matrix_with_many_outliers_is_kept_whole(backend):
    weight = torch.randint(-(2**15), 2**15, [128, 512], dtype=torch.int16).view(torch.bfloat16)
    matrix = backend.pack(weight)
    assert matrix.outliers is None
    assert_holds_every_bit(backend, matrix, weight)


@pytest.mark.parametrize("rows", [1, 5, 12, 13, 1103])
def test_products_use_a_compressed_matrix_exactly(backend, rows):
    weight, bias = with_outliers([0, -1e-20, 1e20, 5], 0.02), torch.randn(1023).bfloat16()
    picked = torch.randperm(1103)[:rows]
    out = backend.linear(torch.eye(1103)[picked], compressed(backend, weight))
    assert torch.equal(out, weight.T[picked].float())

    weight, x = with_outliers([0, -1e-20, 1], 0.02), torch.randn(rows, 1103).bfloat16().float()
    out = backend.linear(x, compressed(backend, weight, bias))
    assert_close(out, REFERENCE.linear(x, REFERENCE.pack(weight.float(), bias.float())))


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (3, 37), (70, 576)])
@pytest.mark.parametrize("adds", [False, True])
def test_rms_norm(backend, rows, width, adds):
    x, weight = torch.randn(rows, width), torch.randn(width)
    add, expected_x = torch.randn(rows, width) if adds else None, x.clone()
    expected = REFERENCE.rms_norm(expected_x, weight, 0.01, add)
    assert_close(backend.rms_norm(x, weight, 0.01, add), expected)
    assert torch.equal(x, expected_x)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize(("rows", "width"), [(1, 1), (3, 37), (70, 512)])
def test_gated_activation(backend, activation, rows, width):
    x = torch.randn(rows, 2 * width)
    x[:, :width] *= torch.logspace(-1, 4, width)
    expected = REFERENCE.gated_activation(x, activation)
    assert_close(backend.gated_activation(x, activation), expected)


def in_reference_layout(kv):
    """[block, head, k|v, token, dim], read as `CpuBackend.kv_layout` describes."""
    block_size, dim = kv.shape[-2:]

    def unpaired(panel, rows, columns):
        panel = panel.flatten(2).unflatten(2, (rows, columns)).clone()
        if kv.dtype == torch.bfloat16:
            pairs = panel[:, :, : rows // 2 * 2]
            interleaved = pairs.flatten(2).unflatten(2, (rows // 2, columns, 2))
            pairs.copy_(interleaved.transpose(3, 4).reshape(pairs.shape).clone())
        return panel

    keys = unpaired(kv[:, :, 0], dim, block_size).transpose(2, 3)
    return torch.stack([keys, unpaired(kv[:, :, 1], block_size, dim)], dim=2)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("block_size", "dim"), [(16, 64), (1, 2), (5, 22), (32, 80)])
def test_rotate_and_store_fills_only_its_slots_in_the_one_layout(backend, dtype, block_size, dim):
    batch, blocks = scattered_batch([(40, 40), (70, 1), (19, 6)], block_size)
    batch.slots[[3, 40]] = -1
    qkv, cos_sin = torch.randn(47, (6 + 2 * 2) * dim), torch.rand(70, dim)
    qkv[:, -dim:] *= torch.logspace(-9, 5, dim)  # subnormal and infinite in float16
    pool = torch.full((blocks, 2, 3, 2, block_size, dim), torch.nan, dtype=dtype)
    expected = pool[:, :, 1].clone()
    queries = backend.rotate_and_store(qkv, cos_sin, pool[:, :, 1], batch)
    assert_close(queries, REFERENCE.rotate_and_store(qkv, cos_sin, expected, batch))
    stored = in_reference_layout(pool[:, :, 1])
    torch.testing.assert_close(stored[:, :, 0], expected[:, :, 0], equal_nan=True)
    torch.testing.assert_close(stored[:, :, 1], expected[:, :, 1], equal_nan=True, rtol=0, atol=0)
    assert pool[:, :, [0, 2]].isnan().all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("block_size", "kv_heads", "group", "dim"),
    [(16, 3, 3, 64), (32, 1, 8, 80), (16, 2, 1, 16), (5, 2, 7, 22), (1, 1, 2, 2), (8, 1, 200, 6)],
)
@pytest.mark.parametrize("window", [None, 1, 37, 300])
def test_attention(backend, dtype, block_size, kv_heads, group, dim, window):
    mixed = [(1, 1), (17, 1), (300, 1), (33, 33), (531, 3), (333, 97), (64, 2), (7, 0), (16, 16)]
    # A lone sequence has its context cut among the threads.
    for lengths in [mixed, [(601, 1)], [(290, 5)], [(275, 41)]]:
        batch, kv = scattered_kv(backend, lengths, block_size, kv_heads, dim, dtype)
        _, plain = scattered_kv(REFERENCE, lengths, block_size, kv_heads, dim, dtype)
        queries = 2 * torch.randn(len(batch.slots), kv_heads * group * dim)
        assert_close(
            backend.attention(queries, kv, batch, dim**-0.5, window),
            REFERENCE.attention(queries, plain, batch, dim**-0.5, window),
            tolerance=0.03 if rounds_activations(backend, dtype) else 1e-5,
        )


@pytest.mark.parametrize("softcap", [0.5, 3.0, 50.0])
@pytest.mark.parametrize(("block_size", "dim"), [(16, 64), (5, 22)])
def test_attention_with_a_soft_cap(backend, softcap, block_size, dim):
    lengths = [(1, 1), (300, 1), (33, 33), (333, 97)]
    batch, kv = scattered_kv(backend, lengths, block_size, 2, dim, torch.float32)
    _, plain = scattered_kv(REFERENCE, lengths, block_size, 2, dim, torch.float32)
    queries = softcap * torch.randn(len(batch.slots), 6 * dim)
    queries[0] *= 1e6  # far past where an exponential overflows
    arguments = batch, dim**-0.5, 200, softcap
    expected = REFERENCE.attention(queries, plain, *arguments)
    assert_close(backend.attention(queries, kv, *arguments), expected, tolerance=2e-4)


def test_blocks_beyond_32_bit_offsets(backend, tmp_path):
    batch, small = scattered_kv(backend, [(40, 40)], 16, 1, 16, torch.bfloat16)
    block_stride = 2**31
    with (tmp_path / "sparse").open("w+b") as file:  # only the pages that are written take up room
        memory = mmap.mmap(file.fileno(), file.truncate(2 * len(small) * block_stride))
    (tmp_path / "sparse").unlink()
    large = torch.frombuffer(memory, dtype=torch.bfloat16).as_strided(
        small.shape, (block_stride, 512, 256, 16, 1)
    )
    assert batch.block_table.max().item() * block_stride >= 2**32
    qkv, cos_sin = torch.randn(40, 4 * 16), torch.rand(40, 16)
    small_out, large_out = (
        backend.attention(backend.rotate_and_store(qkv, cos_sin, kv, batch), kv, batch, 0.25)
        for kv in (small, large)
    )
    assert torch.equal(small_out, large_out)
    assert torch.equal(small[batch.block_table].nan_to_num(), large[batch.block_table])


def random_draws(rows, filtered):
    def choices(*values, dtype=torch.float32):
        return torch.tensor(values, dtype=dtype)[torch.randint(len(values), [rows])]

    return SamplingBatch(
        temperature=choices(0, 1e-3, 0.7, 1, 1, 5),
        top_k=choices(0, 0, 1, 3, 40, 10**6, dtype=torch.int32),
        top_p=choices(1, 1, 0.95, 0.51, 0.011, 0),
        min_p=choices(0, 0, 0.05, 1),
        keys=torch.randint(-(2**63), 2**63 - 1, [rows]),
        any_random=True,
        any_filtered=filtered,
    )


@pytest.mark.parametrize(("rows", "vocab"), [(9, 1), (600, 7), (600, 1031), (40, 49152)])
@pytest.mark.parametrize("filtered", [False, True])
@pytest.mark.parametrize("ties", [False, True])
def test_sample_draws_the_reference_tokens(backend, rows, vocab, filtered, ties):
    logits = 2 * torch.randn(rows, vocab)
    logits[:, 1:][torch.rand(rows, vocab - 1) < 0.2] = -torch.inf
    logits = logits.round() if ties else logits
    draws = random_draws(rows, filtered)
    assert torch.equal(backend.sample(logits, draws), REFERENCE.sample(logits, draws))
    greedy = dataclasses.replace(draws, any_random=False)
    assert torch.equal(backend.sample(logits, greedy), logits.argmax(-1).int())


@pytest.mark.parametrize("bad", [torch.nan, -torch.inf, torch.inf])
@pytest.mark.parametrize("share", [0.5, 1])
def test_sample_stays_in_the_vocabulary_whatever_the_logits(backend, bad, share):
    logits = torch.where(torch.rand(200, 1031) < share, bad, torch.randn(200, 1031))
    tokens = backend.sample(logits, random_draws(200, filtered=True))
    assert 0 <= tokens.min() <= tokens.max() < 1031


@pytest.fixture(scope="module", params=[112, 128], ids=["odd gate", "whole panels"])
def folder(request, tmp_path_factory):
    settings = {"intermediate_size": request.param, "attention_bias": True, "mlp_bias": True}
    return save_tiny_model(tmp_path_factory.mktemp("model"), **settings)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_captured_forward_equals_the_eager_one_and_the_reference(backend, folder, dtype, caplog):
    def forward_of(backend, dtype):
        model = built_model(folder, backend, dtype, 200)
        return partial(model.forward, pool=torch.zeros(model.kv_shape(32, 16), dtype=dtype))

    largest = blank_batch(tokens=256, sequences=4, blocks=32, max_context_len=200)
    captured = backend.capture(forward_of(backend, dtype), largest)
    assert not caplog.records
    eager, reference = forward_of(backend, dtype), forward_of(REFERENCE, torch.float32)
    tolerance = {torch.float32: 1e-4, torch.float16: 0.05, torch.bfloat16: 0.4}[dtype]
    prompts, _ = scattered_batch([(150, 150), (3, 3), (40, 40)])
    mixed, _ = scattered_batch([(150, 1), (3, 2), (40, 9)])
    alone, _ = scattered_batch([(150, 1), (3, 0), (40, 0)])
    first = {name: getattr(alone, name)[:-2] for name in PER_SEQUENCE}
    with ThreadPoolExecutor(1) as other_thread:
        for batch in [prompts, mixed, dataclasses.replace(alone, **first)]:
            replayed = other_thread.submit(captured, staged(batch, largest)).result()
            assert torch.equal(replayed, eager(batch))
            assert_close(replayed, reference(batch), tolerance)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_start_up_check_passes(backend, folder, dtype):
    check_kernels(backend, KernelUses.of(Checkpoint.open(folder).config), dtype, block_size=16)
