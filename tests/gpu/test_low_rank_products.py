"""Adapters on the GPU's paths. Without one, torch's same operations run on the CPU."""

import pytest
import torch

from batonkv.kernels.gpu import low_rank
from batonkv.kernels.gpu.low_rank import GroupedProduct, MaskedProduct
from batonkv.kernels.low_rank import Bank
from batonkv.kernels.low_rank_choice import check_product
from support.devices import DEVICE, ON_GPU


@pytest.fixture(params=[MaskedProduct, GroupedProduct])
def product(request):
    if (
        ON_GPU
        and request.param is GroupedProduct
        and not request.param.serves(DEVICE, torch.bfloat16)
    ):
        pytest.skip("this GPU has no grouped product")
    return request.param()


@pytest.mark.parametrize("few_ranks", [512, 0])
@pytest.mark.parametrize("inputs", [64, 67])
def test_products_match_the_reference(backend, product, inputs, few_ranks, monkeypatch):
    monkeypatch.setattr(low_rank, "_FEW_RANKS", few_ranks)
    for dtype in torch.bfloat16, *[torch.float32, torch.float16] * (type(product) is MaskedProduct):
        check_product(product, backend, dtype, inputs)


def test_a_row_that_is_not_finite_spoils_no_other(product):
    shape = 2, 8, 8, [8]
    bank = Bank.over(torch.ones(Bank.size(*shape), dtype=torch.bfloat16, device=DEVICE), *shape)
    bank.shrink[0, 1] = 1e38  # every row overflows in this slot
    slot_of_row = torch.arange(600, dtype=torch.int32, device=DEVICE) % 3 - 1
    x = bank.shrink.new_ones(600, 8)
    out = product.add(torch.zeros_like(x), x, bank, product.group(slot_of_row, 2))
    assert out[:, 0].tolist() == [0, 64, torch.inf] * 200
