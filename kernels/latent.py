"""The kernels of latent attention and its indexer. This is their reference.

A token keeps a latent and one turned key. A head's key and value are products of that latent, so
attention has two forms. *Expanded*, it computes them. *Absorbed*, it moves those products to the
query and the output, and every head reads the latents themselves.

A `cache` is a strided [block, token, dim] on every backend. In FP8 it has no scale.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .backend import FP8, Backend, Batch

# From so many new tokens, expanding a context takes less arithmetic than it saves.
EXPANDS_FROM = 128


class Rotary(NamedTuple):
    """How each run of `dim` values in a row is turned."""

    cos_sin: Tensor  # float32 [position, turned]: cosines, then sines
    interleaved: bool  # neighbours turn together, not halves
    dim: int
    start: int  # of the values that turn
    gains: Tensor | None = None  # float32 [position], for all of its values


class Norm(NamedTuple):
    """An RMS norm without gains on a row's first `width` values; with `affine`, a layer norm."""

    width: int
    eps: float
    affine: Tensor | None = None  # float32 [gain|bias, width]


class LatentKernels:
    def __init__(self, backend: Backend[Any]) -> None:
        self._backend = backend

    def pack(self, keys: Tensor, values: Tensor) -> tuple[Any, ...]:
        """For `attend`, from host matrices [head, key or value dim, latent]."""
        return tuple(each.to(self._backend.device).contiguous() for each in (keys, values))

    def turn(self, x: Tensor, rotary: Rotary, batch: Batch) -> Tensor:
        heads = x.float().unflatten(1, (-1, rotary.dim))
        cos, sin = rotary.cos_sin[batch.positions, None].chunk(2, dim=2)
        before, own, after = heads.tensor_split([rotary.start, rotary.start + 2 * cos.shape[2]], 2)
        axis, shape = (3, (-1, 2)) if rotary.interleaved else (2, (2, -1))
        first, second = own.unflatten(2, shape).unbind(axis)
        own = torch.stack([first * cos - second * sin, second * cos + first * sin], axis)
        turned = torch.cat([before, own.flatten(2), after], dim=2).flatten(1)
        gains = 1 if rotary.gains is None else rotary.gains[batch.positions, None]
        return (turned * gains).to(x.dtype)

    def store(self, x: Tensor, norm: Norm, rotary: Rotary, cache: Tensor, batch: Batch) -> None:
        """Each row in its slot, normed and then turned."""
        own, rest = x.float().tensor_split([norm.width], dim=1)
        if norm.affine is None:
            own = functional.rms_norm(own, [norm.width], eps=norm.eps)
        else:
            own = functional.layer_norm(own, [norm.width], norm.affine[0], norm.affine[1], norm.eps)
        rows = self.turn(torch.cat([own, rest], dim=1), rotary, batch)
        if cache.dtype == FP8:
            largest = torch.finfo(FP8).max
            rows = rows.nan_to_num(largest).clamp(-largest, largest)
        slots, size = batch.slots[batch.slots >= 0], cache.shape[1]
        cache[slots // size, slots % size] = rows[batch.slots >= 0].to(cache.dtype)

    def choose(
        self, queries: Tensor, weights: Tensor, cache: Tensor, batch: Batch, top_k: int
    ) -> Tensor | None:
        """For `attend`: each row's best tokens, [row, top_k]. None if no row need leave any out.

        A token's score is the sum over the heads of weight * relu(query . key). A row that sees no
        more than `top_k` tokens attends to them all, and its entries mean nothing.
        """
        chosen = torch.zeros(len(queries), top_k, dtype=torch.int64, device=queries.device)
        for rows, keys, visible in _sequences(cache, batch):
            if len(keys) > top_k:
                own = queries[rows].float().unflatten(1, (weights.shape[1], -1))
                scores = (weights[rows, None].float() @ (own @ keys.T).relu())[:, 0]
                chosen[rows] = scores.where(visible, -torch.inf).topk(top_k).indices
        return chosen

    def attend(
        self,
        queries: Tensor,
        matrices: tuple[Any, ...],
        cache: Tensor,
        batch: Batch,
        scale: float,
        chosen: Tensor | None = None,
    ) -> Tensor:
        """Causal attention, [row, head * value dim]. The turned part of a query is its last."""
        keys, values = (each.float() for each in matrices)
        heads, key_dim, rank = keys.shape
        plain, turned = queries.float().unflatten(1, (heads, -1)).tensor_split([key_dim], dim=2)
        absorbed = torch.cat([torch.einsum("rhk,hkl->rhl", plain, keys), turned], dim=2)
        mixed = absorbed.new_zeros(len(queries), heads, rank)
        for rows, latents, visible in _sequences(cache, batch):
            if chosen is not None and len(latents) > chosen.shape[1]:
                visible &= torch.zeros_like(visible).scatter(1, chosen[rows], True)
            scores = (absorbed[rows] @ latents.T * scale).where(visible[:, None], -torch.inf)
            mixed[rows] = scores.softmax(2) @ latents[:, :rank]
        return torch.einsum("rhl,hvl->rhv", mixed, values).flatten(1).to(queries.dtype)


def _sequences(cache: Tensor, batch: Batch) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each one's rows, its context in float32, and which of that each row may see."""
    spans = pairwise(batch.query_starts.tolist())
    tables = zip(batch.context_lens.tolist(), batch.table_starts.tolist(), strict=True)
    for (start, end), (context, first) in zip(spans, tables, strict=True):
        if start < end:
            blocks = batch.block_table[first : first - (-context // cache.shape[1])]
            positions = torch.arange(context, device=cache.device)
            visible = positions <= positions[start - end :, None]
            yield slice(start, end), cache[blocks].flatten(0, 1)[:context].float(), visible
