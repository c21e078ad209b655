"""Tiles of a quantised matrix, widened in registers, and the embedding that is made of them."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..quantized import Quantized
from .fp8 import for_triton, widened

_EMBEDDED_PER_PROGRAM = 1024


def tile_arguments(weight: Quantized, depth: int) -> dict[str, Any]:
    """For a kernel that calls `dequantized`. Only the scales may have strides of their own."""
    inputs = weight.shape[1]
    return {
        "codes": weight.codes,
        "scales": for_triton(weight.scales),
        "zeros": weight.zeros,
        "row_scales": weight.row_scales,
        "ELEMENT": weight.element,
        "INPUTS": inputs,
        "GROUP": weight.group,
        "SCALE_ROW_STRIDE": weight.scales.stride(0),
        "SCALE_GROUP_STRIDE": weight.scales.stride(1),
        "POWERS_OF_TWO": weight.scales.dtype == torch.float8_e8m0fnu,
        "SPAN": depth if weight.group >= inputs else math.gcd(weight.group, depth),
        "DEPTH": depth,
    }


@triton.jit
def load_columns(rows, first, WIDTH: tl.constexpr, COUNT: tl.constexpr):
    """COUNT values from each of the pointers `rows`, with zeros past WIDTH."""
    columns = first + tl.arange(0, COUNT)[None, :]
    if WIDTH % COUNT == 0:
        values = tl.load(rows[:, None] + columns)
    else:
        values = tl.load(rows[:, None] + columns, mask=columns < WIDTH, other=0)
    return values


@triton.jit
def dequantized(
    codes,
    scales,
    zeros,
    rows,
    tile,
    ELEMENT: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE_ROW_STRIDE: tl.constexpr,
    SCALE_GROUP_STRIDE: tl.constexpr,
    POWERS_OF_TWO: tl.constexpr,
    SPAN: tl.constexpr,  # columns of a tile that are sure to share a scale
    DEPTH: tl.constexpr,
):
    """The `tile`th DEPTH columns of `rows` in float32, before their row scales."""
    if ELEMENT == "int4" or ELEMENT == "fp4":
        pairs = load_columns(
            codes + rows * (INPUTS // 2), tile * (DEPTH // 2), INPUTS // 2, DEPTH // 2
        )
        bits = tl.interleave(pairs & 15, pairs >> 4)
    else:
        bits = load_columns(codes + rows * INPUTS, tile * DEPTH, INPUTS, DEPTH)

    groups: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    group = tl.minimum((tile * DEPTH + tl.arange(0, DEPTH // SPAN) * SPAN) // GROUP, groups - 1)
    scale = tl.load(scales + rows[:, None] * SCALE_ROW_STRIDE + group * SCALE_GROUP_STRIDE)
    if POWERS_OF_TWO:
        scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    scale = widened(scale, tl.float32)

    if ELEMENT == "fp8":
        values = widened(bits, tl.float32)
    elif ELEMENT == "fp4":  # moved into an E4M3's places, its bits are a 64th of its value
        values = widened((bits & 8) << 4 | (bits & 7) << 2, tl.float32)
        scale *= 64
    else:
        if zeros is not None:
            zero = _beside_two_to_the_23(tl.load(zeros + rows[:, None] * groups + group))
            zero = _for_each_column(zero, SPAN)
        else:
            zero = 2.0**23 + (8 if ELEMENT == "int4" else 128)
        values = _beside_two_to_the_23(bits) - zero
    return values * _for_each_column(scale, SPAN)


@triton.jit
def _beside_two_to_the_23(byte):
    """2^23 + byte, as a float. A GPU converts integers at a fraction of the rate of this."""
    return (byte.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit
def _for_each_column(for_each_span, SPAN: tl.constexpr):
    rows: tl.constexpr = for_each_span.shape[0]
    spans: tl.constexpr = for_each_span.shape[1]
    if spans > 1:
        repeated = tl.broadcast_to(for_each_span[:, :, None], (rows, spans, SPAN))
        for_each_span = tl.reshape(repeated, (rows, spans * SPAN))
    return for_each_span


def embed(table: Quantized, token_ids: Tensor) -> Tensor:
    tokens, width = len(token_ids), table.shape[1]
    out = token_ids.new_empty((tokens, width), dtype=table.dtype)
    arguments = tile_arguments(table, min(triton.next_power_of_2(width), _EMBEDDED_PER_PROGRAM))
    tiles = triton.cdiv(width, arguments["DEPTH"])
    _embed[(tokens, tiles)](out, token_ids, table.order, **arguments)
    return out


@triton.jit(do_not_specialize_on_alignment=["token_ids"])
def _embed(
    out,
    token_ids,
    order,
    codes,
    scales,
    zeros,
    row_scales,
    ELEMENT: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE_ROW_STRIDE: tl.constexpr,
    SCALE_GROUP_STRIDE: tl.constexpr,
    POWERS_OF_TWO: tl.constexpr,
    SPAN: tl.constexpr,
    DEPTH: tl.constexpr,
):
    token, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row = tl.load(token_ids + token + tl.arange(0, 1)).to(tl.int64)
    values = dequantized(
        codes,
        scales,
        zeros,
        row,
        tile,
        ELEMENT,
        INPUTS,
        GROUP,
        SCALE_ROW_STRIDE,
        SCALE_GROUP_STRIDE,
        POWERS_OF_TWO,
        SPAN,
        DEPTH,
    )
    if row_scales is not None:
        values *= tl.load(row_scales + row)[:, None]
    columns = tile * DEPTH + tl.arange(0, DEPTH)[None, :]
    real = columns < INPUTS
    if order is not None:
        columns = tl.load(order + columns, mask=real)
    tl.store(out + token * INPUTS + columns, values, mask=real)
