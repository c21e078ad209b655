"""A mixture of experts in Triton. No shape depends on the routing, so a graph can capture it.

A *pair* is one token with one of its experts, numbered `token * per_token + choice`. Routing lists
each expert's pairs. A product then runs in tiles, each of one expert's pairs, and every program
works out from the experts' counts which tile is its own.
"""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import Experts
from ..reference import PlainMatrix
from . import rowwise
from .grouped import mix_grouped
from .product import Routes, through_experts


def mix_experts(x: Tensor, scores: Tensor, experts: Experts[PlainMatrix], grouped: bool) -> Tensor:
    (tokens, count), per_token, routing = scores.shape, experts.per_token, experts.routing
    counts = torch.zeros(count, dtype=torch.int32, device=x.device)
    members = counts.new_empty((count, tokens))
    shares = x.new_empty(tokens * per_token, dtype=torch.float32)
    _route[(tokens,)](
        counts,
        members,
        shares,
        scores,
        routing.correction,
        routing.gains,
        tokens,
        SIGMOID=routing.sigmoid,
        GROUPS=routing.groups,
        PADDED_GROUPS=triton.next_power_of_2(routing.groups),
        KEPT_GROUPS=routing.kept_groups,
        EXPERTS=count,
        PADDED_EXPERTS=triton.next_power_of_2(count),
        PER_TOKEN=per_token,
        PADDED_PER_TOKEN=triton.next_power_of_2(per_token),
        RENORMALIZE=experts.renormalize,
        num_warps=1,
    )
    routes = Routes(counts, members)
    if (held := experts.held) and len(held) < count:
        own = slice(held.start, held.stop)
        routes = Routes(counts[own], members[own], are_all=False)
    elif grouped:
        return mix_grouped(x, experts, routes, shares, partial(_activated, experts))
    gates = through_experts(x, experts.gate_up, experts.biases[0], routes, per_token, None)
    gated = _activated(experts, gates)
    outputs = through_experts(gated, experts.down, experts.biases[1], routes, 1, shares)
    return outputs.view(tokens, per_token, -1).sum(1)


def _activated(experts: Experts[PlainMatrix], gates: Tensor) -> Tensor:
    if experts.activation == "relu2":
        return gates.relu_().square_()
    return rowwise.gated_activation(gates, experts.activation, experts.clamp)


@triton.jit(do_not_specialize=["tokens"])
def _route(
    counts,
    members,
    shares,
    scores,
    correction,
    gains,
    tokens,
    SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    PADDED_PER_TOKEN: tl.constexpr,
    RENORMALIZE: tl.constexpr,
):
    token = tl.program_id(0)
    experts, choices = tl.arange(0, PADDED_EXPERTS), tl.arange(0, PADDED_PER_TOKEN)
    row = tl.load(scores + token * EXPERTS + experts, mask=experts < EXPERTS, other=-float("inf"))
    if SIGMOID:
        odds, total = tl.sigmoid(row.to(tl.float32)), 1.0
    else:
        odds = tl.exp(row.to(tl.float32) - tl.max(row).to(tl.float32))
        total = tl.sum(odds)
    left = odds
    if correction is not None:
        left = odds / total + tl.load(correction + experts, mask=experts < EXPERTS, other=0.0)
    # A graph's padding rows may hold NaN, and must still choose real experts, each only once.
    left = tl.where(experts < EXPERTS, tl.where(left > -1e30, left, 0.0), -float("inf"))
    if KEPT_GROUPS < GROUPS:
        left = _in_best_groups(left, experts, EXPERTS // GROUPS, PADDED_GROUPS, KEPT_GROUPS)
    chosen = tl.zeros([PADDED_PER_TOKEN], tl.int32)
    kept = tl.zeros([PADDED_PER_TOKEN], tl.float32)
    for choice in tl.static_range(PER_TOKEN):
        best = tl.argmax(left, 0)
        chosen = tl.where(choices == choice, best, chosen)
        kept = tl.where(choices == choice, tl.sum(tl.where(experts == best, odds, 0.0)), kept)
        left = tl.where(experts == best, -float("inf"), left)
    real, pairs = choices < PER_TOKEN, token * PER_TOKEN + choices
    kept /= tl.sum(kept) + 1e-20 if RENORMALIZE else total
    if gains is not None:
        kept *= tl.load(gains + chosen)
    tl.store(shares + pairs, kept, mask=real)
    # The order within a list varies from run to run, but no row's result depends on it.
    places = tl.atomic_add(counts + chosen, 1, mask=real, sem="relaxed")
    tl.store(members + chosen * tokens + places, pairs, mask=real)


@triton.jit
def _in_best_groups(
    merits, experts, SIZE: tl.constexpr, PADDED_GROUPS: tl.constexpr, KEPT_GROUPS: tl.constexpr
):
    """The merits, struck out except in the groups whose best two sum highest."""
    groups = tl.arange(0, PADDED_GROUPS)
    grouped = tl.where(experts[None, :] // SIZE == groups[:, None], merits[None, :], -float("inf"))
    sums = tl.max(grouped, 1)
    if SIZE > 1:
        is_best = experts[None, :] == tl.argmax(grouped, 1)[:, None]
        sums += tl.max(tl.where(is_best, -float("inf"), grouped), 1)
    kept = tl.full(merits.shape, -float("inf"), tl.float32)
    for _ in tl.static_range(KEPT_GROUPS):
        best = tl.argmax(sums, 0)
        kept = tl.where(experts // SIZE == best, merits, kept)
        sums = tl.where(groups == best, -float("inf"), sums)
    return kept
