"""The one matrix product in Triton: for experts, and for whatever cuBLAS cannot read.

The weights are its left operand, which the tensor cores take from registers. A quantised tile is
widened there, and so never goes back to memory.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..quantized import Quantized, Weight
from ..reference import PlainMatrix
from .dequantize import dequantized, load_columns, tile_arguments


class Routes(NamedTuple):
    """The pairs of each expert, as experts.py describes them."""

    counts: Tensor  # [expert]
    members: Tensor  # [expert, token]
    are_all: bool = True  # else some pairs are another rank's, and count as zero here


def linear(x: Tensor, weight: Quantized, bias: Tensor | None) -> Tensor:
    if weight.order is not None:
        x = x.index_select(1, weight.order)
    rows, outputs = len(x), weight.shape[0]
    out, arguments = x.new_empty((rows, outputs)), _arguments(x, weight, 32 if rows <= 128 else 128)
    tiles = triton.cdiv(rows, arguments["ROWS"])
    _product[(tiles, triton.cdiv(outputs, arguments["COLUMNS"]))](
        out, x, rows, bias=bias, OUTPUTS=outputs, **arguments
    )
    return out


def through_experts(
    x: Tensor,
    matrix: PlainMatrix,
    bias: Tensor | None,
    routes: Routes,
    pairs_per_row: int,
    shares: Tensor | None,
) -> Tensor:
    """For each pair, its row of `x` times its expert's matrix, times its share if given."""
    weight = matrix.weight if isinstance(matrix.weight, Quantized) else matrix.weight.flatten(0, 1)
    (count, tokens), pairs = routes.members.shape, len(x) * pairs_per_row
    outputs, arguments = (
        weight.shape[0] // count,
        _arguments(x, weight, 16 if pairs <= 32 * count else 128),
    )
    tiles = min(pairs, count) + pairs // arguments["ROWS"]  # each may leave one part empty
    out = (x.new_empty if routes.are_all or shares is None else x.new_zeros)((pairs, outputs))
    _product[(tiles, triton.cdiv(outputs, arguments["COLUMNS"]))](
        out,
        x,
        tokens,
        bias=bias,
        counts=routes.counts,
        members=routes.members,
        shares=shares,
        orders=matrix.orders,
        EXPERTS=count,
        PADDED_EXPERTS=triton.next_power_of_2(count),
        PAIRS_PER_ROW=pairs_per_row,
        OUTPUTS=outputs,
        **arguments,
    )
    return out


def _arguments(x: Tensor, weight: Weight, rows: int) -> dict[str, Any]:
    """With few rows, time goes into reading weights; with many, into arithmetic."""
    columns, warps = (64, 4) if rows < 128 else (128, 8)
    tiles = {"ROWS": rows, "COLUMNS": columns, "num_warps": warps, "num_stages": 3}
    depth = 128 // x.element_size()
    stored: dict[str, Any] = {"codes": weight}
    if isinstance(weight, Quantized):
        depth *= 2 if rows < 128 else 1
        stored = tile_arguments(weight, depth)
    return tiles | stored | {"INPUTS": weight.shape[1], "DEPTH": depth}


@triton.jit(do_not_specialize=["tokens"])
def _product(
    out,
    x,
    tokens,
    codes,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    bias=None,
    # Of experts.
    counts=None,
    members=None,
    shares=None,
    orders=None,
    EXPERTS: tl.constexpr = 1,
    PADDED_EXPERTS: tl.constexpr = 1,
    PAIRS_PER_ROW: tl.constexpr = 1,
    # Of a quantised matrix.
    scales=None,
    zeros=None,
    row_scales=None,
    T: tl.constexpr = None,
):
    # Rows and columns past the end read real ones, so that the loop needs no mask for them.
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    weight_rows = (columns % OUTPUTS).to(tl.int64)
    if counts is None:
        places = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        real = places < tokens
        pairs = tl.where(real, places, 0).to(tl.int64)
    else:
        experts = tl.arange(0, PADDED_EXPERTS)
        tiles = (tl.load(counts + experts, mask=experts < EXPERTS, other=0) + ROWS - 1) // ROWS
        earlier = tl.cumsum(tiles, 0) <= tl.program_id(0)
        expert = tl.sum(earlier.to(tl.int32))
        if expert >= EXPERTS:
            return
        own_tile = tl.program_id(0) - tl.sum(tl.where(earlier, tiles, 0))
        places = own_tile * ROWS + tl.arange(0, ROWS)
        real = places < tl.load(counts + expert)
        pairs = tl.load(members + expert * tokens + places, mask=real, other=0).to(tl.int64)
        weight_rows += expert.to(tl.int64) * OUTPUTS

    inputs = x + pairs // PAIRS_PER_ROW * INPUTS
    total = tl.zeros([COLUMNS, ROWS], tl.float32)
    for tile in range((INPUTS + DEPTH - 1) // DEPTH):
        if orders is None:
            given = load_columns(inputs, tile * DEPTH, INPUTS, DEPTH)
        else:
            depth = tile * DEPTH + tl.arange(0, DEPTH)[None, :]
            order = tl.load(orders + expert * INPUTS + depth, mask=depth < INPUTS)
            given = tl.load(inputs[:, None] + order, mask=depth < INPUTS, other=0)
        if scales is None:
            weights = load_columns(codes + weight_rows * INPUTS, tile * DEPTH, INPUTS, DEPTH)
        else:
            weights = dequantized(codes, scales, zeros, weight_rows, tile, T)
        total = tl.dot(weights.to(given.dtype), tl.trans(given), total, input_precision="ieee")

    if row_scales is not None:
        total *= tl.load(row_scales + weight_rows)[:, None]
    if bias is not None:
        total += tl.load(bias + weight_rows).to(tl.float32)[:, None]
    if shares is not None:
        total *= tl.load(shares + pairs)[None, :]
    stored = (columns < OUTPUTS)[:, None] & real[None, :]
    tl.store(out + pairs[None, :] * OUTPUTS + columns[:, None], total, mask=stored)
