"""Adapters' products against the reference, and the reference against plain algebra."""

from itertools import pairwise

import pytest
import torch

from batonkv.kernels import low_rank_choice
from batonkv.kernels.cpu.backend import CpuBackend
from batonkv.kernels.cpu.library import runnable_libraries
from batonkv.kernels.cpu.low_rank import CpuProduct
from batonkv.kernels.low_rank import Bank, LowRankProduct
from support.batches import blank_batch

SLOTS, RANK = 5, 16


def products():
    for name, path in runnable_libraries().items():
        yield pytest.param(lambda n=name, p=path: CpuProduct(CpuBackend(n, p, 3)), id=name)
    yield pytest.param(LowRankProduct, id="reference")


@pytest.mark.parametrize("product", [*products()])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("inputs", "widths"), [(1, [1]), (67, [5, 83, 16]), (128, [192, 64])])
def test_each_row_gets_its_own_slots_terms(product, dtype, inputs, widths):
    torch.manual_seed(0)
    product, shape = product(), (SLOTS, RANK, inputs, widths)
    bank = Bank.over(torch.zeros(Bank.size(*shape), dtype=dtype), *shape)
    merged = torch.zeros(SLOTS + 1, inputs, sum(widths))  # the last is that of slot -1
    for slot, rank in enumerate([16, 1, 7, 0, 4]):
        for part, (start, end) in list(enumerate(pairwise(bank.starts.tolist())))[slot % 2 :]:
            shrink = (torch.randn(rank, inputs) * inputs**-0.5).to(dtype)
            bank.write(part, slot, shrink, expand := torch.randn(rank, end - start).to(dtype))
            merged[slot, :, start:end] = shrink.float().T @ expand.float()
    for rows in 0, 1, 6, 45:
        slot_of_row = torch.randint(-1, SLOTS, [rows], dtype=torch.int32)
        base, x = torch.randn(rows, sum(widths)), torch.randn(rows, inputs)
        expected = base + (x[:, None] @ merged[slot_of_row])[:, 0]
        actual = product.add(base, x, bank, product.group(slot_of_row, SLOTS))
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=2e-5)


@pytest.fixture
def backend():
    return CpuBackend(*[*runnable_libraries().items()][-1], threads=1)


def test_a_capture_fuses_the_gate_and_serves_any_slots(backend):
    torch.manual_seed(0)
    shape, product = (3, 8, 32, [128, 128]), CpuProduct(backend)
    bank = Bank.over(torch.randn(Bank.size(*shape)) / 8, *shape)
    bank.ranks.fill_(8)
    table, matrix = backend.pack(torch.randn(9, 32)), backend.pack(torch.randn(256, 32) / 8)
    batch = blank_batch(9, 1, 1, 16)
    batch.token_ids.copy_(torch.arange(9))
    slot_of_row = torch.zeros(9, dtype=torch.int32)

    def forward(batch):
        x = backend.embed(table, batch.token_ids)
        gates = product.add(backend.linear(x, matrix), x, bank, slot_of_row)
        return backend.gated_activation(gates, "silu")

    captured = backend.capture(forward, batch)
    assert [call.kernel for call in captured._calls] == ["embed", "linear", "add_low_rank"]
    slot_of_row.copy_(torch.tensor([2, -1, 0, 2, 2, 2, 2, -1, 1]))
    torch.testing.assert_close(captured(batch), forward(batch))


def test_a_slot_outside_the_bank_is_refused(backend):
    bank, x = Bank.over(torch.zeros(64), 2, 8, 2, [2]), torch.ones(1, 2)
    with pytest.raises(RuntimeError, match="outside the bank"):
        CpuProduct(backend).add(x, x, bank, torch.tensor([2], dtype=torch.int32))


def test_a_wrong_product_gives_way_to_the_reference(backend, monkeypatch, caplog):
    product, fell_back = low_rank_choice.checked_product(backend, torch.bfloat16, 64)
    assert isinstance(product, CpuProduct) and not fell_back
    monkeypatch.setattr(CpuProduct, "group", lambda self, rows, slots: rows.clamp(min=0))
    product, fell_back = low_rank_choice.checked_product(backend, torch.bfloat16, 64)
    assert product.name == "reference" and fell_back and "SELF-CHECK FAILED" in caplog.text
