"""The kernels of recurrent hybrids. This is their reference, which the others subclass.

A value head's state S is [key_dim, value_dim]. With step = softplus(rate + bias), a token does

    S = exp(-step * speed) * S
    S += key * update, where update = sigmoid(strength) * (value - key @ S)   in the delta rule,
                                      step * value                           in Mamba-2
    output = query @ S + skip * value
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..checkpoint.hybrid import Recurrence
from .backend import Batch

QUERY, KEY, VALUE, GATE, RATE, STRENGTH = range(6)


class RecurrentLayer(NamedTuple):
    """One rank's part of a layer, between its products. Weights are float32."""

    sizes: Recurrence
    # int32 [head, QUERY to STRENGTH]: where each begins in a row, since checkpoints order them in
    # several ways. The first four are in a row of `x`, and the others in one of `rates`.
    columns: Tensor
    filters: Tensor  # [head, tap, query|key|values], the oldest token's first
    filter_biases: Tensor  # [head, query|key|values]
    rate_biases: Tensor  # [value head]
    speeds: Tensor  # [value head]
    skips: Tensor  # [value head]
    gains: Tensor  # [value head * value_dim] of the norm
    eps: float


class HybridKernels:
    def convolve(self, x: Tensor, layer: RecurrentLayer, tails: Tensor, batch: Batch) -> Tensor:
        """SiLU of a causal convolution: for each head in turn, its query, key and values.

        `tails` is [slot, head, token, query|key|values], the inputs before a sequence's first row.
        """
        widths = layer.sizes.widths
        inputs = torch.cat([_taken(x, layer, *each) for each in enumerate(widths)], dim=2)
        out = torch.zeros_like(inputs)
        for rows, tail in _sequences(batch, tails):
            for row in rows:
                window = torch.cat([tail, inputs[row, :, None]], dim=1)
                out[row], tail = (window * layer.filters).sum(1), window[:, 1:]
                _save(tail, tails, batch, row)
        return functional.silu(out + layer.filter_biases).flatten(1).to(x.dtype)

    def scan(
        self, mixed: Tensor, rates: Tensor, layer: RecurrentLayer, states: Tensor, batch: Batch
    ) -> Tensor:
        """Of what `convolve` gave. `states` is [slot, head, value head, key_dim, value_dim].

        The delta rule first gives queries and keys a length of key_dim ** -0.5 and of 1.
        """
        r, by_head = layer.sizes, (layer.sizes.heads, -1)
        queries, keys, values = mixed.float().unflatten(1, by_head).split(list(r.widths), dim=2)
        values = values.unflatten(2, (-1, r.value_dim))
        own_rates = _taken(rates, layer, RATE, r.values_a_key)
        strengths = steps = functional.softplus(own_rates + layer.rate_biases.view(by_head))
        decays = torch.exp(-steps * layer.speeds.view(by_head))
        if r.delta_rule:
            queries, keys = _unit(queries) * r.key_dim**-0.5, _unit(keys)
            strengths = _taken(rates, layer, STRENGTH, r.values_a_key).sigmoid()
        out = values * layer.skips.view(*by_head, 1)
        for rows, state in _sequences(batch, states):
            for row in rows:
                query, key = queries[row, :, None, :, None], keys[row, :, None, :, None]
                state = state * decays[row, :, :, None, None]
                news = values[row] - (key * state).sum(2) if r.delta_rule else values[row]
                state += key * (strengths[row, :, :, None] * news)[:, :, None]
                out[row] += (query * state).sum(2)
                _save(state, states, batch, row)
        return torch.flatten(out, 1).to(mixed.dtype)

    def gated_norm(self, scanned: Tensor, x: Tensor, layer: RecurrentLayer) -> Tensor:
        """An RMS norm on each span, with SiLU of the gates: after it in the delta rule."""
        r = layer.sizes
        gates = functional.silu(_taken(x, layer, GATE, r.widths[2])).flatten(1)
        before, after = (1, gates) if r.delta_rule else (gates, 1)
        spans = (scanned.float() * before).unflatten(1, (-1, r.norm_span))
        normed: Tensor = spans * torch.rsqrt(spans.square().mean(2, keepdim=True) + layer.eps)
        return (normed.flatten(1) * layer.gains * after).to(x.dtype)

    def without_gates(self, x: Tensor, heads: int, dim: int) -> Tensor:
        """Of rows that begin with `heads` pairs of a query and its gate."""
        pairs, rest = x.tensor_split([2 * heads * dim], dim=1)
        return torch.cat([pairs.unflatten(1, (heads, 2, dim))[:, :, 0].flatten(1), rest], dim=1)

    def gate_heads(self, attended: Tensor, x: Tensor, heads: int, dim: int) -> Tensor:
        """`attended`, times the sigmoid of those gates."""
        gates: Tensor = x[:, : 2 * heads * dim].unflatten(1, (heads, 2, dim))[:, :, 1]
        return attended * gates.sigmoid().flatten(1)


def _taken(x: Tensor, layer: RecurrentLayer, what: int, width: int) -> Tensor:
    """float32 [row, head, width]"""
    return x[:, layer.columns[:, what, None] + torch.arange(width, device=x.device)].float()


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def _sequences(batch: Batch, slots: Tensor) -> Iterator[tuple[range, Tensor]]:
    """Each one's rows, and what it starts from."""
    assert batch.state_reads is not None
    spans = pairwise(batch.query_starts.tolist())
    for (start, end), slot in zip(spans, batch.state_reads.tolist(), strict=True):
        if start < end:
            yield range(start, end), slots[slot] if slot >= 0 else torch.zeros_like(slots[0])


def _save(value: Tensor, slots: Tensor, batch: Batch, row: int) -> None:
    assert batch.state_writes is not None
    if (slot := int(batch.state_writes[row])) >= 0:
        slots[slot] = value
