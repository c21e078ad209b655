"""Attention with rotary positions and grouped queries, over the paged cache."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..checkpoint.config import ModelConfig
from .images import attention
from .linear import ALL, Part, Pass
from .loader import Loader


class Attention:
    def __init__(
        self,
        loader: Loader,
        config: ModelConfig,
        name: str,
        cos_sin: Tensor,
        window: int | None = None,
        *,
        sinks: Tensor | None = None,  # of this rank's heads
        norm: Callable[[Tensor, Pass], Tensor] | None = None,  # in place of the config's head norms
        matrices: Sequence[str] = ("q_proj", "k_proj", "v_proj"),  # only the first, to store no KV
        stored_by: str | None = None,  # the layer whose KV it then reads
        inputs: int | None = None,  # if they are not the hidden size
    ) -> None:
        c, self._shard = config, loader.shard

        def heads(matrix: str, count: int) -> Part:
            own = self._shard.heads(count)
            rows = slice(own.start * c.head_dim, own.stop * c.head_dim)
            return Part(f"{name}.{matrix}", count * c.head_dim, inputs or c.hidden_size, rows, ALL)

        q = heads(matrices[0], c.num_attention_heads)
        stored = [heads(matrix, c.num_key_value_heads) for matrix in matrices[1:]]
        out = Part(f"{name}.o_proj", c.hidden_size, q.outputs, ALL, q.rows)
        self._qkv = loader.projection(q, *stored, has_bias=c.qkv_bias)
        self._out = loader.projection(out, has_bias=c.attention_out_bias)
        self._head_norms = _head_norms(loader, c, name) if c.head_norms and not norm else None
        self._norm, self._sinks, self._stores = norm, sinks, bool(stored)
        self._cos_sin, self._window, self._eps = cos_sin, window, c.rms_norm_eps
        self._scale = c.attention_multiplier or c.head_dim**-0.5
        self._kv_scales = loader.target.kv.scales_of(stored_by or name)

    def __call__(self, x: Tensor, kv: Tensor, step: Pass) -> Tensor:
        ops, batch, project = step
        qkv = project(x, self._qkv)
        if self._norm:
            qkv = self._norm(qkv, step)
        elif self._head_norms is not None:
            qkv = ops.norm_heads(qkv, self._head_norms, self._eps)
        own = kv if self._stores else kv[:, :0]
        queries = ops.rotate_and_store(qkv, self._cos_sin, own, batch, self._kv_scales)
        attended = attention(
            ops, queries, kv, batch, self._scale, self._window, None, self._kv_scales, self._sinks
        )
        return self._shard.sum(project(attended, self._out))


def _head_norms(loader: Loader, config: ModelConfig, name: str) -> Tensor:
    """[query head, then key head; dim]"""
    counts = {"q_norm": config.num_attention_heads, "k_norm": config.num_key_value_heads}
    weights = [
        loader.floats(f"{name}.{norm}.weight", config.head_dim).expand(len(own), -1)
        for norm, own in zip(counts, map(loader.shard.heads, counts.values()), strict=True)
    ]
    return torch.cat(weights) + config.norm_offset
