"""What surrounds the C++ kernels: choosing them, capturing, threads, and refusing bad input."""

import dataclasses
import gc
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from batonkv.common.errors import StartupError
from batonkv.kernels import choice
from batonkv.kernels.cpu import library
from batonkv.kernels.cpu.library import INSTRUCTION_SETS, runnable_libraries
from support.batches import blank_batch, scattered_batch, scattered_kv, staged

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def torch_threads_restored():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def backend():
    return choice.choose_backend("cpu", CPU, threads=3)


def test_auto_takes_the_best_instruction_set_and_keeps_torch_to_one_thread():
    best = list(runnable_libraries())[-1]
    if best == "avx512bf16" and "AuthenticAMD" not in Path("/proc/cpuinfo").read_text():
        best = "avx512"
    assert choice.choose_backend("auto", CPU, 2).name == f"cpu-{best}"
    assert torch.get_num_threads() == 1


@pytest.mark.parametrize(("fast_bf16", "expected"), [(1, "avx512bf16"), (0, "avx512")])
def test_the_bf16_build_is_passed_over_where_its_instruction_is_slow(
    fast_bf16, expected, monkeypatch
):
    portable = SimpleNamespace(batonkv_has_fast_bf16=lambda: fast_bf16)
    monkeypatch.setattr(library.ctypes, "CDLL", lambda _: portable)
    monkeypatch.setattr(library, "runnable_libraries", lambda: dict.fromkeys(INSTRUCTION_SETS))
    assert library.fastest_instruction_set() == expected


def test_an_instruction_set_can_be_forced():
    assert choice.choose_backend("cpu-portable", CPU, 1).name == "cpu-portable"
    with pytest.raises(StartupError, match=r"cpu-mmx.*cpu-portable"):
        choice.choose_backend("cpu-mmx", CPU, 1)


def test_without_compiled_kernels_auto_warns_and_cpu_refuses(monkeypatch, caplog):
    monkeypatch.setattr(choice, "runnable_libraries", dict)
    assert choice.choose_backend("auto", CPU, 1).name == "reference"
    assert "slow reference" in caplog.text
    with pytest.raises(StartupError, match="compiler"):
        choice.choose_backend("cpu", CPU, 1)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/cpuinfo")
def test_every_instruction_set_of_this_processor_was_built():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {"avx2": "avx2", "avx512": "avx512vl", "avx512bf16": "avx512_bf16"}
    assert list(runnable_libraries()) == ["portable", *(n for n in needs if needs[n] in flags)]


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("token_ids", 259, "vocabulary"),
        ("token_ids", -1, "vocabulary"),
        ("positions", 40, "rotary table"),
        ("slots", 10**6, "outside the pool"),
        ("block_table", 10**6, "outside the pool"),
        ("context_lens", 100, "too short"),
        ("context_lens", 1, "shorter than its query"),
        ("query_starts", 5, "outside the batch"),
    ],
)
def test_an_index_out_of_range_is_an_error_and_not_a_crash(backend, field, value, cause):
    batch, kv = scattered_kv(backend, [(40, 2)], 16, 1, 16, torch.float32)
    getattr(batch, field)[-1] = value
    with pytest.raises(RuntimeError, match=cause):
        qkv = backend.embed(backend.pack(torch.ones(259, 48)), batch.token_ids)
        backend.attention(
            backend.rotate_and_store(qkv, torch.ones(40, 16), kv, batch), kv, batch, 1
        )


@pytest.mark.parametrize("x", [torch.ones(2, 5), torch.ones(2, 4).half(), torch.ones(4, 2).T])
def test_a_tensor_of_the_wrong_form_is_refused(backend, x):
    with pytest.raises(ValueError, match="expected contiguous"):
        backend.linear(x, backend.pack(torch.ones(3, 4)))


def test_a_forward_may_take_views_and_use_an_activation_twice(backend, caplog):
    table, wide = backend.pack(torch.randn(259, 64)), backend.pack(torch.randn(128, 64))
    head_norm, norm = torch.randn(16), torch.randn(128)

    def forward(batch):
        x = backend.embed(table, batch.token_ids)
        x = backend.rms_norm(x.view(-1, 16), head_norm, 1e-5).view(-1, 64)
        product = backend.linear(x, wide)
        other = backend.linear(backend.gated_activation(product, "silu"), wide)
        return backend.rms_norm(product, norm, 1e-5, add=other)

    largest = blank_batch(tokens=32, sequences=2, blocks=4, max_context_len=32)
    captured = backend.capture(forward, largest)
    assert not caplog.records
    batch, _ = scattered_batch([(9, 9), (20, 1)])
    assert torch.equal(captured(staged(batch, largest)), forward(batch))
    with pytest.raises(ValueError, match="leading slices"):
        captured(batch)


@pytest.mark.parametrize(
    "outside_the_kernels",
    [
        lambda x, batch: x * 2,
        lambda x, batch: x.add_(1),
        lambda x, batch: x[batch.positions],
        lambda x, batch: x[:1],
        lambda x, batch: x if batch.context_lens.tolist() else None,
        lambda x, batch: torch.zeros(len(x), 8),
    ],
)
def test_a_forward_that_computes_in_torch_is_not_captured(backend, outside_the_kernels, caplog):
    table = backend.pack(torch.randn(8, 8))

    def forward(batch):
        return backend.linear(
            outside_the_kernels(backend.embed(table, batch.token_ids), batch), table
        )

    assert backend.capture(forward, blank_batch(4, 2, 2, 16)) is forward
    assert "one kernel at a time" in caplog.text


def test_rows_of_no_sequence_attend_to_nothing(backend):
    batch, kv = scattered_kv(backend, [(40, 2)], 16, 1, 16, torch.float32)
    batch = dataclasses.replace(batch, query_starts=torch.tensor([0, 1], dtype=torch.int32))
    assert backend.attention(torch.ones(2, 16), kv, batch, 1).any(dim=1).tolist() == [True, False]


def test_teams_larger_than_the_machine_lose_no_work_under_several_callers():
    backends = [choice.choose_backend("cpu", CPU, os.cpu_count() + 3) for _ in range(2)]
    weight = torch.randint(-3, 4, (1024, 64)).float()

    def multiply_often(backend):
        matrix = backend.pack(weight)
        for _ in range(200):
            x = torch.randint(-3, 4, (7, 64)).float()
            assert torch.equal(backend.linear(x, matrix), x @ weight.T)

    with ThreadPoolExecutor(4) as callers:
        list(callers.map(multiply_often, backends * 2))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_threads_fall_asleep_after_work_and_end_with_their_backend():
    def threads():
        return set(Path("/proc/self/task").iterdir())

    def wait_until(condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    before = threads()
    backend = choice.choose_backend("cpu", CPU, 3)
    helpers = threads() - before
    assert len(helpers) == 2
    backend.linear(torch.ones(64, 64), backend.pack(torch.ones(1024, 64)))
    wait_until(lambda: all("(sleeping)" in (h / "status").read_text() for h in helpers))
    del backend
    gc.collect()
    wait_until(lambda: not helpers & threads())
