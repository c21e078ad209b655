"""A recurrent layer in Triton. No launch depends on where a step's sequences begin."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import Batch
from ..hybrid import HybridKernels, RecurrentLayer

_CHANNELS_PER_PROGRAM = 512
_VALUES_PER_PROGRAM = 16
_CHUNK = 16
# A batch's tensors lie at any address, which must not cause a new compilation.
_BATCH = ["starts", "reads", "writes"]


@dataclass(frozen=True)
class _Convolution:
    """The sizes that its two kernels are compiled for."""

    width: int  # of a row of `x`
    slot_stride: int
    head_stride: int
    dim: int
    channels: int
    taps: int
    tile: int


class TritonHybridKernels(HybridKernels):
    """The gates of attention stay with torch."""

    def convolve(self, x: Tensor, layer: RecurrentLayer, tails: Tensor, batch: Batch) -> Tensor:
        r, channels = layer.sizes, sum(layer.sizes.widths)
        out = x.new_empty((len(x), r.heads * channels))
        rows = torch.arange(len(x), dtype=torch.int32, device=x.device)
        ends = batch.query_starts[1:]
        owners = torch.searchsorted(ends, rows, right=True).clamp_(max=len(ends) - 1)
        shared = x, layer.columns, tails, batch.query_starts, batch.state_reads
        strides = tails.stride(0), tails.stride(1)
        tile = min(_CHANNELS_PER_PROGRAM, triton.next_power_of_2(channels))
        sizes = _Convolution(x.shape[1], *strides, r.key_dim, channels, r.taps, tile)
        tiles, weights = triton.cdiv(channels, tile), (layer.filters, layer.filter_biases)
        _convolve[(len(x), r.heads, tiles)](out, owners, *weights, *shared, sizes)
        kept = triton.next_power_of_2(r.taps - 1)
        _keep_tails[(len(ends), r.heads, tiles)](batch.state_writes, *shared, sizes, kept)
        return out

    def scan(
        self, mixed: Tensor, rates: Tensor, layer: RecurrentLayer, states: Tensor, batch: Batch
    ) -> Tensor:
        r = layer.sizes
        out = mixed.new_zeros((len(mixed), len(layer.gains)))  # spare rows must stay finite
        tiles = triton.cdiv(r.value_dim, _VALUES_PER_PROGRAM)
        for chunk in [1, _CHUNK] if batch.max_query_len > 1 else [1]:
            _scan[(len(batch.context_lens), r.value_heads, tiles)](
                *(out, mixed, rates, layer.columns, layer.rate_biases, layer.speeds, layer.skips),
                *(states, batch.query_starts, batch.state_reads, batch.state_writes),
                *(rates.shape[1], states.stride(0), states.stride(1), r.delta_rule, r.heads),
                *(r.values_a_key, r.key_dim, r.value_dim),
                PADDED_DIM=max(triton.next_power_of_2(r.key_dim), 16),
                TILE=_VALUES_PER_PROGRAM,
                CHUNK=chunk,
                PRECISION="tf32x3" if mixed.dtype == torch.float32 else "tf32",
                num_warps=4 if chunk == 1 else 8,  # or a chunk does not fit in the registers
                num_stages=1,
            )
        return out

    def gated_norm(self, scanned: Tensor, x: Tensor, layer: RecurrentLayer) -> Tensor:
        r, out = layer.sizes, torch.empty_like(scanned)
        _gated_norm[(len(x), len(layer.gains) // r.norm_span)](
            *(out, scanned, x, layer.columns, layer.gains, layer.eps, x.shape[1], r.delta_rule),
            *(r.widths[2], r.norm_span, triton.next_power_of_2(r.norm_span)),
        )
        return out


@triton.jit
def _sources(columns, head, channel, S: tl.constexpr):
    """The columns of a head's query, key and values."""
    part = tl.minimum(channel // S.dim, 2)
    return tl.load(columns + head * 6 + part) + channel - part * S.dim


@triton.jit
def _input(in_x, in_tail, row, start, slot, real, S: tl.constexpr):
    """A row's, or if it is before the sequence's first, from the tail."""
    new = tl.load(in_x + row.to(tl.int64) * S.width, mask=real & (row >= start), other=0.0)
    is_old = real & (row < start) & (slot >= 0)
    old = tl.load(in_tail + (row - start + S.taps - 1) * S.channels, mask=is_old, other=0.0)
    return new.to(tl.float32) + old


@triton.jit(do_not_specialize_on_alignment=_BATCH)
def _convolve(out, owners, filters, biases, x, columns, tails, starts, reads, S: tl.constexpr):
    row, head = tl.program_id(0), tl.program_id(1)
    channel = tl.program_id(2) * S.tile + tl.arange(0, S.tile)
    real, sequence = channel < S.channels, tl.load(owners + row)
    start, slot = tl.load(starts + sequence), tl.load(reads + sequence).to(tl.int64)
    is_read = real & (row < tl.load(starts + sequence + 1))  # a spare row has no slot
    in_x = x + _sources(columns, head, channel, S)
    in_tail = tails + slot * S.slot_stride + head * S.head_stride + channel
    total = tl.load(biases + head * S.channels + channel, mask=real, other=0.0)
    for tap in tl.static_range(tl.constexpr(S.taps)):
        value = _input(in_x, in_tail, row + tap + 1 - S.taps, start, slot, is_read, S)
        total += value * tl.load(filters + (head * S.taps + tap) * S.channels + channel, real, 0.0)
    place = (row.to(tl.int64) * tl.num_programs(1) + head) * S.channels + channel
    tl.store(out + place, total * tl.sigmoid(total), mask=real)


@triton.jit(do_not_specialize_on_alignment=_BATCH)
def _keep_tails(writes, x, columns, tails, starts, reads, S: tl.constexpr, KEPT: tl.constexpr):
    sequence, head = tl.program_id(0), tl.program_id(1)
    start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    if start == end:
        return
    channel = tl.program_id(2) * S.tile + tl.arange(0, S.tile)[None, :]
    token, slot = tl.arange(0, KEPT)[:, None], tl.load(reads + sequence).to(tl.int64)
    real = (channel < S.channels) & (token < S.taps - 1)
    in_x, own = x + _sources(columns, head, channel, S), tails + head * S.head_stride + channel
    # Every row writes or only the last. The first may replace the old tail, so it goes last.
    first, row = tl.where(tl.load(writes + start) >= 0, start, end - 1), end - 1
    while row >= first:
        at = row + token + 2 - S.taps
        tail = _input(in_x, own + slot * S.slot_stride, at, start, slot, real, S)
        tl.debug_barrier()
        target = tl.load(writes + row).to(tl.int64)
        tl.store(own + target * S.slot_stride + token * S.channels, tail, mask=real)
        row -= 1


@triton.jit(do_not_specialize_on_alignment=_BATCH)
def _scan(
    out,
    mixed,
    rates,
    columns,
    rate_biases,
    speeds,
    skips,
    states,
    starts,
    reads,
    writes,
    RATES: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    DELTA_RULE: tl.constexpr,
    HEADS: tl.constexpr,
    MEMBERS: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TILE: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """With a CHUNK of 1, the sequences whose every row writes; otherwise, the others."""
    sequence, value_head = tl.program_id(0), tl.program_id(1)
    head, member = value_head // MEMBERS, value_head % MEMBERS
    row, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    if row == end:
        return
    if (tl.load(writes + row) >= 0) != (CHUNK == 1):
        return
    depth, across = tl.arange(0, PADDED_DIM), tl.program_id(2) * TILE + tl.arange(0, TILE)[None, :]
    in_state = (depth[:, None] < DIM) & (across < VALUE_DIM)
    own = states + head * HEAD_STRIDE + (member * DIM + depth[:, None]) * VALUE_DIM + across
    slot = tl.load(reads + sequence).to(tl.int64)
    state = tl.load(own + slot * SLOT_STRIDE, mask=in_state & (slot >= 0), other=0.0)
    tl.debug_barrier()
    while row < end:
        rows = (row + tl.arange(0, CHUNK)).to(tl.int64)[:, None]
        live = rows < end
        in_key, in_value = live & (depth[None, :] < DIM), live & (across < VALUE_DIM)
        inputs = mixed + (rows * HEADS + head) * (2 * DIM + MEMBERS * VALUE_DIM)
        query = tl.load(inputs + depth[None, :], in_key, 0.0).to(tl.float32)
        key = tl.load(inputs + DIM + depth[None, :], in_key, 0.0).to(tl.float32)
        value = tl.load(inputs + 2 * DIM + member * VALUE_DIM + across, in_value, 0.0)
        value, own_rates = value.to(tl.float32), rates + rows * RATES + member
        rate = tl.load(own_rates + tl.load(columns + head * 6 + 4), live, 0.0).to(tl.float32)
        step = tl.where(live, _softplus(rate + tl.load(rate_biases + value_head)), 0.0)
        strength, fading = step, -step * tl.load(speeds + value_head)
        if DELTA_RULE:
            query *= tl.rsqrt((tl.sum(query * query, 1, keep_dims=True) + 1e-6) * DIM)
            key *= tl.rsqrt(tl.sum(key * key, 1, keep_dims=True) + 1e-6)
            strength = tl.load(own_rates + tl.load(columns + head * 6 + 5), live, 0.0)
            strength = tl.sigmoid(strength.to(tl.float32))
        if CHUNK == 1:
            state, result = _step(state, query, key, value, fading, strength, DELTA_RULE)
            tl.store(own + tl.load(writes + row).to(tl.int64) * SLOT_STRIDE, state, in_state)
        else:
            state, result = _chunk(
                state, query, key, value, fading, strength, DELTA_RULE, CHUNK, PRECISION
            )
        place = (rows * HEADS * MEMBERS + value_head) * VALUE_DIM + across
        tl.store(out + place, result + value * tl.load(skips + value_head), in_value)
        row += CHUNK
    if CHUNK > 1:
        tl.store(own + tl.load(writes + end - 1).to(tl.int64) * SLOT_STRIDE, state, in_state)


@triton.jit
def _softplus(x):
    small = tl.exp(-tl.abs(x))  # whose digits a sum with one would lose
    return tl.maximum(x, 0.0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))


@triton.jit
def _step(state, query, key, value, fading, strength, DELTA_RULE: tl.constexpr):
    state *= tl.exp(fading)
    if DELTA_RULE:
        value -= tl.sum(tl.trans(key) * state, 0, keep_dims=True)
    state += tl.trans(key) * (strength * value)
    return state, tl.sum(tl.trans(query) * state, 0, keep_dims=True)


@triton.jit
def _chunk(
    state,
    query,
    key,
    value,
    fading,
    strength,
    DELTA_RULE: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """As `_step` for each row, in matrix products. `fading` is the logarithm of a decay."""
    later, earlier = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    faded = tl.sum(tl.where(earlier <= later, tl.trans(fading), 0.0), 1, keep_dims=True)
    in_all = tl.sum(fading)
    between = tl.exp(tl.where(earlier <= later, faded - tl.trans(faded), float("-inf")))
    scores = between * tl.dot(query, tl.trans(key), input_precision=PRECISION)
    result = tl.exp(faded) * tl.dot(query, state, input_precision=PRECISION)
    if DELTA_RULE:
        value -= tl.exp(faded) * tl.dot(key, state, input_precision=PRECISION)
    updates = strength * value
    if DELTA_RULE:  # each update corrects those before it: a forward substitution
        overlaps = strength * between * tl.dot(key, tl.trans(key), input_precision=PRECISION)
        overlaps = tl.where(earlier < later, overlaps, 0.0)
        for token in range(CHUNK - 1):
            known = tl.sum(tl.where(later == token, updates, 0.0), 0, keep_dims=True)
            updates -= known * tl.sum(tl.where(earlier == token, overlaps, 0.0), 1, keep_dims=True)
    result += tl.dot(scores, updates, input_precision=PRECISION)
    added = tl.dot(tl.trans(key), updates * tl.exp(in_all - faded), input_precision=PRECISION)
    return state * tl.exp(in_all) + added, result


@triton.jit
def _gated_norm(
    out,
    scanned,
    x,
    columns,
    gains,
    eps,
    WIDTH: tl.constexpr,
    DELTA_RULE: tl.constexpr,
    VALUES: tl.constexpr,
    SPAN: tl.constexpr,
    TILE: tl.constexpr,
):
    row, first, within = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN, tl.arange(0, TILE)
    real, place = within < SPAN, row * tl.num_programs(1) * SPAN + first + within
    column = tl.load(columns + first // VALUES * 6 + 3) + first % VALUES + within
    gate = tl.load(x + row * WIDTH + column, real, 0.0).to(tl.float32)
    value = tl.load(scanned + place, real, 0.0).to(tl.float32)
    gated = value * gate * tl.sigmoid(gate)
    measured = value if DELTA_RULE else gated
    scale = tl.rsqrt(tl.sum(measured * measured) / SPAN + eps)
    tl.store(out + place, gated * scale * tl.load(gains + first + within, real, 0.0), real)
