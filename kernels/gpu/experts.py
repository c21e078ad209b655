"""A mixture of experts in Triton. No shape depends on the routing, so a graph can capture it.

A *pair* is one token with one of its experts, numbered `token * per_token + choice`. Routing lists
each expert's pairs. A product then runs in tiles, each of one expert's pairs, and every program
works out from the experts' counts which tile is its own.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import Experts
from ..reference import PlainMatrix
from . import rowwise
from .product import Routes, through_experts


def mix_experts(x: Tensor, scores: Tensor, experts: Experts[PlainMatrix]) -> Tensor:
    (tokens, count), per_token = scores.shape, experts.per_token
    counts = torch.zeros(count, dtype=torch.int32, device=x.device)
    members = counts.new_empty((count, tokens))
    shares = x.new_empty(tokens * per_token, dtype=torch.float32)
    _route[(tokens,)](
        counts,
        members,
        shares,
        scores,
        tokens,
        EXPERTS=count,
        PADDED_EXPERTS=triton.next_power_of_2(count),
        PER_TOKEN=per_token,
        PADDED_PER_TOKEN=triton.next_power_of_2(per_token),
        RENORMALIZE=experts.renormalize,
        num_warps=1,
    )
    routes = Routes(counts, members)
    gates = through_experts(x, experts.gate_up, routes, per_token, None)
    gated = rowwise.gated_activation(gates, experts.activation)
    outputs = through_experts(gated, experts.down, routes, 1, shares)
    return outputs.view(tokens, per_token, -1).sum(1)


@triton.jit(do_not_specialize=["tokens"])
def _route(
    counts,
    members,
    shares,
    scores,
    tokens,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    PADDED_PER_TOKEN: tl.constexpr,
    RENORMALIZE: tl.constexpr,
):
    token = tl.program_id(0)
    experts, choices = tl.arange(0, PADDED_EXPERTS), tl.arange(0, PADDED_PER_TOKEN)
    row = tl.load(scores + token * EXPERTS + experts, mask=experts < EXPERTS, other=-float("inf"))
    odds = tl.exp(row.to(tl.float32) - tl.max(row).to(tl.float32))
    total = tl.sum(odds)
    # A graph's padding rows may hold NaN, and must still choose real experts, each only once.
    left = tl.where(experts < EXPERTS, tl.where(odds >= 0, odds, 0.0), -1.0)
    chosen = tl.zeros([PADDED_PER_TOKEN], tl.int32)
    kept = tl.zeros([PADDED_PER_TOKEN], tl.float32)
    for choice in tl.static_range(PER_TOKEN):
        best = tl.argmax(left, 0)
        chosen = tl.where(choices == choice, best, chosen)
        kept = tl.where(choices == choice, tl.max(left), kept)
        left = tl.where(experts == best, -1.0, left)
    real, pairs = choices < PER_TOKEN, token * PER_TOKEN + choices
    tl.store(shares + pairs, kept / (tl.sum(kept) if RENORMALIZE else total), mask=real)
    # The order within a list varies from run to run, but no row's result depends on it.
    places = tl.atomic_add(counts + chosen, 1, mask=real, sem="relaxed")
    tl.store(members + chosen * tokens + places, pairs, mask=real)
