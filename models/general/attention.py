"""Our paged attention, as an implementation that transformers' classes can be told to use."""

import math
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface

from ...checkpoint.config import ModelShape
from ...kernels.backend import Backend, Batch, KvScales
from ...layers.images import attention
from ...layers.sharding import Shard
from .classes import UnservableError
from .survey import AttentionCall, Survey

PAGED = "batonkv_paged"  # it has no mask function, so no mask is built


def cache_shape(survey: Survey, intermediate_size: int) -> ModelShape:
    """One that every layer fits: smaller heads are padded, and fewer KV heads repeated."""
    calls = survey.attention
    kv_heads = math.lcm(*(call.kv_heads for call in calls))
    if any(call.heads % kv_heads for call in calls):
        raise UnservableError("its layers' numbers of heads do not fit one cache")
    dim = max(max(call.key_dim, call.value_dim) for call in calls)
    return ModelShape(
        vocab_size=survey.vocab_size,
        hidden_size=survey.hidden_size,
        intermediate_size=intermediate_size,
        num_hidden_layers=len(calls),
        num_attention_heads=math.gcd(*(call.heads for call in calls)),
        num_key_value_heads=kv_heads,
        head_dim=dim + dim % 2,
        max_position_embeddings=survey.length,
    )


class PagedStep:
    """The attention of one step, layer after layer."""

    current = ContextVar["PagedStep"]("paged step")

    def __init__(
        self,
        ops: Backend[Any],
        shard: Shard,
        shape: ModelShape,
        no_turn: Tensor,
        batch: Batch,
        layers: Iterator[tuple[AttentionCall, Tensor, KvScales]],
    ) -> None:
        self._ops, self._shard, self._batch, self._layers = ops, shard, batch, layers
        self._dim, self._kv_heads = shape.head_dim, shape.num_key_value_heads
        self._no_turn = no_turn
        self._at_start = replace(batch, positions=torch.zeros_like(batch.positions))
        rows = torch.arange(len(batch.positions), dtype=torch.int32, device=ops.device)
        self._by_row = replace(batch, positions=rows)
        self._turns: tuple[Tensor | None, Tensor] = None, no_turn  # a class's cosines, as our table

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """From [1, head, token, dim], rotated already, to [1, token, head, dim]."""
        (call, kv, scales), ops, tokens = next(self._layers), self._ops, query.shape[2]
        heads = [
            self._own(query, call.heads, call.heads),
            self._own(key, call.kv_heads, self._kv_heads),
            self._own(value, call.kv_heads, self._kv_heads),
        ]
        qkv = torch.cat(heads, dim=2).view(tokens, -1)
        queries = ops.rotate_and_store(qkv, self._no_turn, kv, self._at_start, scales)
        out = self._attention(queries, call, kv, scales)
        if self._shard.size > 1 and query.shape[1] == call.heads:  # the class expects them all
            out = self._shard.join(out, call.heads * self._dim)
        out = out.view(1, tokens, -1, self._dim)
        return out if call.value_dim == self._dim else out[..., : call.value_dim].contiguous()

    def rotate_and_attend(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """On this rank's rows, with the angles that the class has found for each token."""
        if self._turns[0] is not cos:
            halves = [each[0, :, : self._dim // 2] for each in (cos, sin)]
            self._turns = cos, torch.cat(halves, dim=1).float()
        (call, kv, scales), ops = next(self._layers), self._ops
        queries = ops.rotate_and_store(qkv, self._turns[1], kv, self._by_row, scales)
        return self._attention(queries, call, kv, scales)

    def _attention(self, q: Tensor, call: AttentionCall, kv: Tensor, scales: KvScales) -> Tensor:
        return attention(
            self._ops, q, kv, self._batch, call.scale, call.window, call.softcap, scales
        )

    def _own(self, x: Tensor, of_model: int, of_cache: int) -> Tensor:
        """This rank's heads, as [1, token, head, dim] in the cache's sizes."""
        x, shard = x.transpose(1, 2), self._shard
        if of_model != of_cache or shard.size > 1:
            given = range(of_model) if x.shape[2] == of_model else shard.heads(of_model)
            wanted = [head * of_model // of_cache - given.start for head in shard.heads(of_cache)]
            if wanted != list(range(x.shape[2])):
                x = torch.stack([x[:, :, head] for head in wanted], dim=2)
        missing = self._dim - x.shape[3]
        return functional.pad(x, (0, missing)) if missing else x


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, None]:
    return PagedStep.current.get().attend(query, key, value), None


AttentionInterface.register(PAGED, _attend)
