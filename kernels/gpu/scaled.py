"""FP8 weights on FP8 tensor cores, through torch's scaled product.

Activations are rounded to FP8 too, with a scale for each token and group of the weights' inputs. A
token's result therefore never depends on its neighbours, which one scale for all would make it.
"""

import functools
import logging
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import ScalingType

from ..backend import FP8
from ..quantized import Quantized
from .fp8 import narrowed

log = logging.getLogger(__name__)

_BLOCK = 128  # the one group that cuBLAS takes besides a whole row
_ROW_MULTIPLE = 4  # that cuBLAS needs with such groups


def for_scaled_product(weight: Quantized) -> Quantized | None:
    """The same matrix with its scales as `linear` needs them, if its device can multiply it."""
    (outputs, inputs), by_blocks = weight.shape, weight.scales.shape[1] > 1
    if weight.element != "fp8" or weight.dtype == torch.float32 or weight.order is not None:
        return None
    if outputs % 16 or inputs % 16 or (by_blocks and (weight.group != _BLOCK or inputs % _BLOCK)):
        return None
    if not _multiplies(weight.codes.device, weight.dtype, by_blocks):
        return None
    scales = weight.scales.float()
    if weight.row_scales is not None:
        scales = scales * weight.row_scales[:, None]
    return replace(weight, scales=scales.T.contiguous().T, row_scales=None)


@functools.cache
def _multiplies(device: torch.device, dtype: torch.dtype, by_blocks: bool) -> bool:
    """It depends on the GPU, on cuBLAS's release and on torch's, so torch is asked."""
    values = torch.zeros(_BLOCK, 4 * _BLOCK, dtype=FP8, device=device)
    scales = torch.ones(4 if by_blocks else 1, _BLOCK, device=device).T
    try:
        _scaled_product(
            values, scales, values, scales, values.new_zeros(_BLOCK, dtype=dtype), dtype
        )
    except (RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        log.info("FP8 weights are widened as they are multiplied, since torch says: %s", cause)
        return False
    return True


def linear(x: Tensor, weight: Quantized, bias: Tensor | None) -> Tensor:
    (tokens, inputs), groups = x.shape, weight.scales.shape[1]
    rows, group = tokens + -tokens % _ROW_MULTIPLE, inputs // groups
    codes = x.new_empty((rows, inputs), dtype=torch.uint8)
    scales = x.new_empty((groups, rows), dtype=torch.float32)
    tile = triton.next_power_of_2(group)
    at_once = 1 if groups == 1 else 8
    _round_to_fp8[(rows, triton.cdiv(groups, at_once))](
        codes,
        scales,
        x,
        tokens,
        GROUPS=groups,
        GROUP=group,
        AT_ONCE=at_once,
        TILE=tile,
        num_warps=min(max(at_once * tile // 512, 1), 16),
    )
    weights = weight.codes.view(FP8)
    return _scaled_product(codes.view(FP8), scales.T, weights, weight.scales, bias, x.dtype)[
        :tokens
    ]


def _scaled_product(
    x: Tensor,
    x_scales: Tensor,
    weights: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """Both sides' scales are [row, group], stored group after group."""
    if scales.shape[1] == 1:
        by = ScalingType.RowWise
        x_scales, scales = x_scales[:, 0, None], scales[None, :, 0]
        return functional.scaled_mm(
            x, weights.T, x_scales, by, scales, by, bias=bias, output_dtype=dtype
        )
    by = ScalingType.BlockWise1x128
    out = functional.scaled_mm(x, weights.T, x_scales, by, scales, by, output_dtype=dtype)
    return out if bias is None else out.add_(bias)


@triton.jit(do_not_specialize=["tokens"])
def _round_to_fp8(
    codes,
    scales,
    x,
    tokens,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    AT_ONCE: tl.constexpr,
    TILE: tl.constexpr,
):
    row, groups = tl.program_id(0), tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    columns = tl.arange(0, TILE)[None, :]
    offsets = (row.to(tl.int64) * GROUPS + groups[:, None]) * GROUP + columns
    real = (groups < GROUPS)[:, None] & (columns < GROUP)
    wide = tl.load(x + offsets, mask=real & (row < tokens), other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(wide), 1) / 448, 1e-30)
    tl.store(scales + groups * tl.num_programs(0) + row, scale, mask=groups < GROUPS)
    tl.store(codes + offsets, narrowed(wide * (1 / scale)[:, None], tl.uint8), mask=real)
