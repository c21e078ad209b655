"""Rotary position angles."""

import math

import torch
from torch import Tensor

from ..checkpoint.rope import LinearRope, Llama3Rope, Rope, YarnRope


def rotary_table(rope: Rope | None, head_dim: int, positions: int) -> Tensor:
    """[position, head_dim] in float32: the cosines, then the sines. None turns nothing."""
    if rope is None:
        return torch.tensor([1.0, 0.0]).repeat_interleave(head_dim // 2).repeat(positions, 1)
    frequencies = 1.0 / rope.rope_theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
    if isinstance(rope, LinearRope):
        frequencies /= rope.factor
    elif isinstance(rope, Llama3Rope | YarnRope):
        # Pairs that turn often within the trained length stay as they are; slow ones are stretched.
        if isinstance(rope, YarnRope):
            kept = _kept_by_yarn(rope, head_dim)
        else:
            turns = rope.original_max_position_embeddings * frequencies / (2 * math.pi)
            kept = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
        frequencies = torch.lerp(frequencies / rope.factor, frequencies, kept.clamp(0, 1))
    angles = torch.outer(torch.arange(positions).float(), frequencies)
    table = torch.cat([angles.cos(), angles.sin()], dim=-1)
    return table * _yarn_gain(rope) if isinstance(rope, YarnRope) else table


def with_still_pairs(table: Tensor, turned_pairs: int) -> Tensor:
    """The table, changed in place so that only a head's first pairs turn."""
    cos, sin = table.chunk(2, dim=1)
    cos[:, turned_pairs:], sin[:, turned_pairs:] = 1, 0
    return table


def _kept_by_yarn(rope: YarnRope, head_dim: int) -> Tensor:
    def pair_that_turns(times: float) -> float:
        wavelength = rope.original_max_position_embeddings / times
        return head_dim / 2 * math.log(wavelength / (2 * math.pi), rope.rope_theta)

    fast, slow = pair_that_turns(rope.beta_fast), pair_that_turns(rope.beta_slow)
    if rope.truncate:
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, head_dim - 1)
    return 1 - (torch.arange(head_dim // 2) - fast) / (slow - fast or 0.001)


def _yarn_gain(rope: YarnRope) -> float:
    """Longer queries and keys sharpen the attention that a longer context would spread out."""
    if rope.attention_factor:
        return rope.attention_factor
    stretch = 0.1 * math.log(max(rope.factor, 1))
    if rope.mscale and rope.mscale_all_dim:
        return rope.attn_factor * (1 + stretch * rope.mscale) / (1 + stretch * rope.mscale_all_dim)
    return rope.attn_factor * (1 + stretch)
