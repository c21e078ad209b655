"""The form that all quantised matrices take, and rounding a matrix into it."""

from dataclasses import replace

import pytest
import torch

from batonkv.kernels.forms import Form
from batonkv.kernels.quantized import Quantized, quantize


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_codes_mean_what_the_docstring_says():
    codes = torch.tensor([[0x10, 0xF7]], dtype=torch.uint8)
    int4 = Quantized("int4", codes, torch.tensor([[2.0]]), 4, torch.float32)
    assert int4.dequantize().tolist() == [[-16, -14, -2, 14]]
    assert replace(int4, element="fp4").dequantize().tolist() == [[0, 1, 12, -12]]
    assert replace(int4, element="int8").dequantize().tolist() == [[-224, 238]]
    assert replace(int4, element="fp8").dequantize().tolist() == [[0.0625, -480]]
    whole = replace(
        int4,
        zeros=torch.tensor([[1]], dtype=torch.uint8),
        row_scales=torch.tensor([0.5]),
        order=torch.tensor([1, 2, 3, 0], dtype=torch.int32),
    )
    assert whole.dequantize().tolist() == [[14, -1, 0, 6]]


@pytest.mark.parametrize(("start", "stop"), [(0, 288), (288, 576), (130, 200), (256, 576)])
def test_cut_columns_keep_their_values(start, stop):
    weight = Form("int4", 128, zeros=True).random(7, 576, torch.float32, torch.default_generator)
    cut = weight.columns(slice(start, stop))
    assert torch.equal(cut.dequantize(), weight.dequantize()[:, start:stop])


@pytest.mark.parametrize(("element", "error"), [("int8", 0.006), ("int4", 0.09), ("fp8", 0.03)])
@pytest.mark.parametrize("size", [1e-3, 0.02, 1e5])
def test_rounding_is_as_fine_as_its_width_allows(element, error, size):
    weight = (torch.randn(300, 1000) * size).bfloat16()
    weight[5], weight[6, 32:64] = 0, 0
    found = quantize(weight, element, torch.bfloat16).dequantize()
    assert (found - weight).double().norm() < error * weight.double().norm()
    assert not found[weight == 0].any()


def test_int8_keeps_the_extreme_of_each_group_almost_exactly():
    weight = torch.randn(2000, 32) / 10
    places = weight.abs().argmax(dim=1, keepdim=True)
    found = quantize(weight, "int8", torch.bfloat16).dequantize()
    torch.testing.assert_close(found.gather(1, places), weight.gather(1, places), rtol=6e-4, atol=0)
