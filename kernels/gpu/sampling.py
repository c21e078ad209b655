"""Sampling, as `kernels/sampling.py` defines it, in one Triton kernel with no temporary tensor.

It works on gaps: how far a token's tempered score lies below the row's best. Top-k and top-p each
keep the tokens up to some gap, and nothing is sorted. Top-k's gap is found by searching its bits,
among the few candidates that one pass leaves in registers.
Top-p's is never found: a drawn token is outside if the better ones fill the nucleus, and then the
draw is made again among those. The noise stays the same, so the winner is the nucleus's own.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import SamplingBatch


def sample(logits: Tensor, draws: SamplingBatch) -> Tensor:
    rows, vocab = logits.shape
    tokens = logits.new_empty(rows, dtype=torch.int32)
    tile = min(triton.next_power_of_2(vocab), 4096)
    _sample[(rows,)](
        tokens,
        logits.contiguous(),
        draws.temperature,
        draws.top_k,
        draws.top_p,
        draws.min_p,
        draws.keys,
        VOCAB=vocab,
        TILE=tile,
        num_warps=max(tile // 256, 1),
    )
    return tokens


@triton.jit(do_not_specialize_on_alignment=["temperatures", "top_ks", "top_ps", "min_ps", "keys"])
def _sample(
    out, logits, temperatures, top_ks, top_ps, min_ps, keys, VOCAB: tl.constexpr, TILE: tl.constexpr
):
    row = tl.program_id(0)
    logits += row.to(tl.int64) * VOCAB
    peaks = tl.full([TILE], -float("inf"), tl.float32)
    winners = tl.zeros([TILE], tl.int32)
    for start in tl.range(0, VOCAB, TILE, num_stages=4):
        tokens = start + tl.arange(0, TILE)
        scores = tl.load(logits + tokens, mask=tokens < VOCAB, other=-float("inf"))
        winners = tl.where(scores > peaks, tokens, winners)
        peaks = tl.where(scores > peaks, scores, peaks)
    winner = _first_best(peaks, winners, VOCAB)

    temperature = tl.load(temperatures + row)
    if temperature != 0:
        tempered = logits, tl.max(peaks), temperature
        top_k, top_p, min_p = tl.load(top_ks + row), tl.load(top_ps + row), tl.load(min_ps + row)
        in_top_k = tl.full([], float("inf"), tl.float32)
        if (top_k > 0) & (top_k < VOCAB):
            in_top_k = _gap_holding(top_k, tempered, VOCAB, TILE)
        widest = tl.minimum(in_top_k, -tl.log(min_p)) if min_p > 0 else in_top_k
        nucleus = top_p * _mass_within(in_top_k, tempered, VOCAB, TILE) if top_p < 1 else 0.0
        drawing = tl.full([], True, tl.int1)
        while drawing:
            winner = _draw_within(widest, tl.load(keys + row), tempered, VOCAB, TILE)
            gap = _gaps(winner, tempered, VOCAB)
            drawing = (top_p < 1) & (gap > 0) & (gap <= widest)  # broken logits must end it too
            if drawing:
                widest = (gap.to(tl.int32, bitcast=True) - 1).to(tl.float32, bitcast=True)
                drawing = _mass_within(widest, tempered, VOCAB, TILE) >= nucleus
    tl.store(out + row, winner)


@triton.jit
def _first_best(peaks, winners, VOCAB: tl.constexpr):
    # A NaN never enters `peaks`, so even broken logits give a token of the vocabulary.
    return tl.min(tl.where(peaks == tl.max(peaks), winners, VOCAB))


@triton.jit
def _gaps(tokens, tempered, VOCAB: tl.constexpr):
    logits, best, temperature = tempered
    return (best - tl.load(logits + tokens, mask=tokens < VOCAB, other=-float("inf"))) / temperature


@triton.jit
def _draw_within(widest, key, tempered, VOCAB: tl.constexpr, TILE: tl.constexpr):
    peaks = tl.full([TILE], -float("inf"), tl.float32)
    winners = tl.zeros([TILE], tl.int32)
    for start in tl.range(0, VOCAB, TILE, num_stages=3):
        tokens = start + tl.arange(0, TILE)
        gaps = _gaps(tokens, tempered, VOCAB)
        noisy = tl.where(gaps <= widest, _gumbel_noise(key, tokens) - gaps, -float("inf"))
        winners = tl.where(noisy > peaks, tokens, winners)
        peaks = tl.where(noisy > peaks, noisy, peaks)
    return _first_best(peaks, winners, VOCAB)


@triton.jit
def _mass_within(widest, tempered, VOCAB: tl.constexpr, TILE: tl.constexpr):
    masses = tl.zeros([TILE], tl.float32)
    for start in tl.range(0, VOCAB, TILE, num_stages=3):
        gaps = _gaps(start + tl.arange(0, TILE), tempered, VOCAB)
        masses += tl.where(gaps <= widest, tl.exp(-gaps), 0.0)
    return tl.sum(masses)


@triton.jit
def _gap_holding(count, tempered, VOCAB: tl.constexpr, TILE: tl.constexpr):
    """The least gap within which there are `count` tokens.

    Floats above zero are ordered as their bits are. Each lane keeps its three least gaps. Unless a
    third is within the answer, the first two hold every token that counts.
    """
    first = tl.full([TILE], 2**31 - 1, tl.int32)
    second, third = first, first
    for start in tl.range(0, VOCAB, TILE, num_stages=3):
        gaps = _gaps(start + tl.arange(0, TILE), tempered, VOCAB)
        bits = tl.abs(gaps).to(tl.int32, bitcast=True)
        third = tl.minimum(third, tl.maximum(second, bits))
        second = tl.minimum(second, tl.maximum(first, bits))
        first = tl.minimum(first, bits)
    low = tl.full([], 0, tl.int32)
    for settled in range(31):
        trial = low + ((1 << 30) >> settled)
        below = tl.sum((first < trial).to(tl.int32) + (second < trial).to(tl.int32))
        low = tl.where(below < count, trial, low)
    gap = low.to(tl.float32, bitcast=True)
    if tl.min(third) < low:
        gap = _gap_in_whole_row(count, tempered, VOCAB, TILE)
    return gap


@triton.jit
def _gap_in_whole_row(count, tempered, VOCAB: tl.constexpr, TILE: tl.constexpr):
    """Each pass settles two bits. With 4,096 lanes, a top-k of 50 needs this once in 900 rows."""
    low = tl.full([], 0, tl.int32)
    for settled in range(0, 32, 2):
        quarter = tl.maximum((1 << 29) >> settled, 1)
        within_one = tl.zeros([TILE], tl.int32)
        within_two = tl.zeros([TILE], tl.int32)
        within_three = tl.zeros([TILE], tl.int32)
        for start in tl.range(0, VOCAB, TILE, num_stages=3):
            gaps = _gaps(start + tl.arange(0, TILE), tempered, VOCAB)
            above_low = tl.abs(gaps).to(tl.int32, bitcast=True) - low
            within_one += above_low < quarter
            within_two += above_low < 2 * quarter
            within_three += above_low < 3 * quarter
        short = (tl.sum(within_one) < count).to(tl.int32)
        short += (tl.sum(within_two) < count).to(tl.int32)
        short += (tl.sum(within_three) < count).to(tl.int32)
        low += short * quarter
    return low.to(tl.float32, bitcast=True)


@triton.jit
def _gumbel_noise(key, tokens):
    bits = _mix(tokens.to(tl.uint32) * 0x9E3779B1 + key.to(tl.uint32))
    bits = _mix(bits ^ (key >> 32).to(tl.uint32))
    uniform = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # -log1p(-uniform), by Kahan's correction for what rounding `rest` lost.
    rest = 1 - tl.maximum(uniform, 2.0**-24)
    return -tl.log(-tl.log(rest) * (uniform / (1 - rest)))


@triton.jit
def _mix(bits):
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)
