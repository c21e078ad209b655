"""Tiles of a quantised matrix, widened in registers, and the embedding that is made of them."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...checkpoint.schemes import Element
from ..quantized import Quantized
from .fp8 import for_triton, widened

_EMBEDDED_PER_PROGRAM = 1024


@dataclass(frozen=True)
class Tiling:
    """What `dequantized` is compiled for. Only the scales may have strides of their own."""

    element: Element
    inputs: int
    group: int
    scale_row_stride: int
    scale_group_stride: int
    powers_of_two: bool
    span: int  # columns of a tile that are sure to share a scale
    depth: int


def tile_arguments(weight: Quantized, depth: int) -> dict[str, Any]:
    """For a kernel that calls `dequantized`."""
    inputs, group, scales = weight.shape[1], weight.group, weight.scales
    strides, powers = (scales.stride(0), scales.stride(1)), scales.dtype == torch.float8_e8m0fnu
    span = depth if group >= inputs else math.gcd(group, depth)
    return {
        "codes": weight.codes,
        "scales": for_triton(scales),
        "zeros": weight.zeros,
        "row_scales": weight.row_scales,
        "T": Tiling(weight.element, inputs, group, *strides, powers, span, depth),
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
def dequantized(codes, scales, zeros, rows, tile, T: tl.constexpr):
    """The `tile`th `depth` columns of `rows` in float32, before their row scales."""
    if T.element == "int4" or T.element == "fp4":
        pairs = load_columns(
            codes + rows * (T.inputs // 2), tile * (T.depth // 2), T.inputs // 2, T.depth // 2
        )
        bits = tl.interleave(pairs & 15, pairs >> 4)
    else:
        bits = load_columns(codes + rows * T.inputs, tile * T.depth, T.inputs, T.depth)

    groups: tl.constexpr = (T.inputs + T.group - 1) // T.group
    group = tl.minimum(
        (tile * T.depth + tl.arange(0, T.depth // T.span) * T.span) // T.group, groups - 1
    )
    scale = tl.load(scales + rows[:, None] * T.scale_row_stride + group * T.scale_group_stride)
    if T.powers_of_two:
        scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    scale = widened(scale, tl.float32)

    if T.element == "fp8":
        values = widened(bits, tl.float32)
    elif T.element == "fp4":  # moved into an E4M3's places, its bits are a 64th of its value
        values = widened((bits & 8) << 4 | (bits & 7) << 2, tl.float32)
        scale *= 64
    else:
        if zeros is not None:
            zero = _beside_two_to_the_23(tl.load(zeros + rows[:, None] * groups + group))
            zero = _for_each_column(zero, T.span)
        else:
            zero = 2.0**23 + (8 if T.element == "int4" else 128)
        values = _beside_two_to_the_23(bits) - zero
    return values * _for_each_column(scale, T.span)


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
    depth = min(triton.next_power_of_2(width), _EMBEDDED_PER_PROGRAM)
    tiles, arguments = triton.cdiv(width, depth), tile_arguments(table, depth)
    _embed[(tokens, tiles)](out, token_ids, table.order, **arguments)
    return out


@triton.jit(do_not_specialize_on_alignment=["token_ids"])
def _embed(out, token_ids, order, codes, scales, zeros, row_scales, T: tl.constexpr):
    token, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row = tl.load(token_ids + token + tl.arange(0, 1)).to(tl.int64)
    values = dequantized(codes, scales, zeros, row, tile, T)
    if row_scales is not None:
        values *= tl.load(row_scales + row)[:, None]
    columns = tile * T.depth + tl.arange(0, T.depth)[None, :]
    real = columns < T.inputs
    if order is not None:
        columns = tl.load(order + columns, mask=real)
    tl.store(out + token * T.inputs + columns, values, mask=real)
