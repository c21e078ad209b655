"""The small Triton kernels between the matrix products. Each reads and writes its data once."""

import math

import triton
import triton.language as tl
from torch import Tensor

from ..backend import Activation, Batch, KvScales
from ..mixture import Clamp
from .fp8 import for_triton, narrowed

_HEADS_PER_PROGRAM = 16
_GATES_PER_PROGRAM = 1024
_COPIED_PER_PROGRAM = 4096


def rms_norm(x: Tensor, weight: Tensor, eps: float, add: Tensor | None) -> Tensor:
    rows, width = x.shape
    out = x.new_empty(x.shape)
    tile = triton.next_power_of_2(width)
    warps = min(max(tile // 512, 1), 16)
    _rms_norm[(rows,)](out, x, add, weight, eps, WIDTH=width, TILE=tile, num_warps=warps)
    return out


@triton.jit
def _rms_norm(out, x, add, weight, eps, WIDTH: tl.constexpr, TILE: tl.constexpr):
    columns = tl.arange(0, TILE)
    real = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    row = tl.load(x + offsets, mask=real, other=0.0)
    gains = tl.load(weight + columns, mask=real)
    if add is not None:
        update = tl.load(add + offsets, mask=real, other=0.0)
        row = (row.to(tl.float32) + update.to(tl.float32)).to(row.dtype)
        tl.store(x + offsets, row, mask=real)
    wide = row.to(tl.float32)
    tl.store(out + offsets, wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps) * gains, mask=real)


def norm_heads(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    (rows, width), (normed, dim) = x.shape, weight.shape
    out = x.new_empty(x.shape)
    _norm_heads[(rows, math.ceil(width / dim / _HEADS_PER_PROGRAM))](
        out,
        x,
        weight,
        eps,
        HEADS=width // dim,
        NORMED=normed,
        DIM=dim,
        PADDED_DIM=triton.next_power_of_2(dim),
        TILE=_HEADS_PER_PROGRAM,
    )
    return out


@triton.jit
def _norm_heads(
    out,
    x,
    weight,
    eps,
    HEADS: tl.constexpr,
    NORMED: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TILE: tl.constexpr,
):
    head = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.arange(0, PADDED_DIM)[None, :]
    real = (head < HEADS) & (columns < DIM)
    offsets = (tl.program_id(0).to(tl.int64) * HEADS + head) * DIM + columns
    wide = tl.load(x + offsets, mask=real, other=0.0).to(tl.float32)
    gains = tl.load(weight + head * DIM + columns, mask=real & (head < NORMED))
    normed = wide * tl.rsqrt(tl.sum(wide * wide, 1)[:, None] / DIM + eps) * gains
    tl.store(out + offsets, tl.where(head < NORMED, normed, wide), mask=real)


def gated_activation(x: Tensor, activation: Activation, clamp: Clamp | None = None) -> Tensor:
    rows, width = x.shape[0], x.shape[1] // 2
    out = x.new_empty((rows, width))
    _gated_activation[(rows, math.ceil(width / _GATES_PER_PROGRAM))](
        out,
        x,
        *(clamp or (None, None)),
        WIDTH=width,
        GELU=activation == "gelu_tanh",
        TILE=_GATES_PER_PROGRAM,
    )
    return out


@triton.jit
def _gated_activation(
    out,
    x,
    LIMIT: tl.constexpr,
    STEEPNESS: tl.constexpr,
    WIDTH: tl.constexpr,
    GELU: tl.constexpr,
    TILE: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    real = columns < WIDTH
    gate = tl.load(x + row * 2 * WIDTH + columns, mask=real).to(tl.float32)
    up = tl.load(x + row * 2 * WIDTH + WIDTH + columns, mask=real).to(tl.float32)
    # (1 + tanh(y)) / 2 is sigmoid(2 y), so GELU differs from SiLU only in what the sigmoid is of.
    opening = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate) if GELU else gate
    if LIMIT is not None:
        gate, up = tl.minimum(gate, LIMIT), tl.maximum(tl.minimum(up, LIMIT), -LIMIT) + 1
        opening = STEEPNESS * gate
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(opening) * up, mask=real)


def rotate_and_store(
    qkv: Tensor, cos_sin: Tensor, kv: Tensor, batch: Batch, kv_scales: KvScales
) -> Tensor:
    _, kv_heads, _, block_size, dim = kv.shape
    tokens, all_heads = qkv.shape[0], qkv.shape[1] // dim
    heads = all_heads - 2 * kv_heads
    queries = qkv.new_empty((tokens, heads * dim))
    _rotate_and_store[(tokens, math.ceil(all_heads / _HEADS_PER_PROGRAM))](
        queries,
        qkv,
        cos_sin,
        for_triton(kv),
        batch.positions,
        batch.slots,
        kv.stride(0),
        kv.stride(1),
        1 / kv_scales.key,
        1 / kv_scales.value,
        HEADS=heads,
        KV_HEADS=kv_heads,
        BLOCK_SIZE=block_size,
        DIM=dim,
        HALF=cos_sin.shape[1] // 2,
        PADDED_HALF=triton.next_power_of_2(dim // 2),
        TILE=_HEADS_PER_PROGRAM,
    )
    return queries


@triton.jit(do_not_specialize_on_alignment=["positions", "slots"])
def _rotate_and_store(
    queries,
    qkv,
    cos_sin,
    kv,
    positions,
    slots,
    block_stride,
    head_stride,
    key_factor,
    value_factor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    TILE: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]  # queries, keys, then values
    pairs = tl.arange(0, PADDED_HALF)[None, :]
    real = (head < HEADS + 2 * KV_HEADS) & (pairs < DIM // 2)
    if 2 * HALF == DIM:
        lefts, rights = pairs, pairs + HALF
    else:  # the elements that stay as they are go in pairs too, which turn by no angle
        lefts = tl.where(pairs < HALF, pairs, pairs + HALF)
        rights = pairs + tl.where(pairs < HALF, HALF, DIM // 2)
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * DIM
    first = tl.load(source + lefts, mask=real).to(tl.float32)
    second = tl.load(source + rights, mask=real).to(tl.float32)
    angles = cos_sin + tl.load(positions + token).to(tl.int64) * (2 * HALF) + pairs
    cos = tl.load(angles, mask=pairs < HALF, other=1.0)
    sin = tl.load(angles + HALF, mask=pairs < HALF, other=0.0)
    is_value = head >= HEADS + KV_HEADS
    new_first = tl.where(is_value, first, first * cos - second * sin)
    new_second = tl.where(is_value, second, second * cos + first * sin)

    target = queries + (token * HEADS + head) * DIM
    tl.store(target + lefts, new_first, mask=real & (head < HEADS))
    tl.store(target + rights, new_second, mask=real & (head < HEADS))
    if KV_HEADS == 0:
        return

    slot = tl.load(slots + token).to(tl.int64)
    kv_head = ((head - HEADS) % KV_HEADS).to(tl.int64)
    row = tl.where(is_value, BLOCK_SIZE, 0) + slot % BLOCK_SIZE
    target = kv + slot // BLOCK_SIZE * block_stride + kv_head * head_stride + row * DIM
    stored = real & (head >= HEADS) & (slot >= 0)
    factor = tl.where(is_value, value_factor, key_factor)
    tl.store(target + lefts, narrowed(new_first * factor, kv.dtype.element_ty), mask=stored)
    tl.store(target + rights, narrowed(new_second * factor, kv.dtype.element_ty), mask=stored)


def copy_blocks(pool: Tensor, sources: Tensor, targets: Tensor) -> None:
    values = pool.stride(0)
    _copy_blocks[(math.ceil(values / _COPIED_PER_PROGRAM), len(sources))](
        for_triton(pool),
        sources.contiguous(),
        targets.contiguous(),
        values,
        TILE=_COPIED_PER_PROGRAM,
    )


@triton.jit(do_not_specialize_on_alignment=["sources", "targets"])
def _copy_blocks(pool, sources, targets, values, TILE: tl.constexpr):
    offsets = tl.program_id(0) * TILE + tl.arange(0, TILE)
    source = pool + tl.load(sources + tl.program_id(1)).to(tl.int64) * values
    target = pool + tl.load(targets + tl.program_id(1)).to(tl.int64) * values
    real = offsets < values
    tl.store(target + offsets, tl.load(source + offsets, mask=real), mask=real)
