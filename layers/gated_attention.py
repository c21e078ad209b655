"""Qwen3.5's attention: each query comes with a gate, and an image's tokens turn by their place."""

from dataclasses import replace

import torch
from torch import Tensor

from ..checkpoint.hybrid import HybridConfig
from ..kernels.backend import Batch
from ..kernels.hybrid_choice import hybrid_kernels
from .attention import _head_norms
from .linear import ALL, Part, Pass
from .loader import Loader


class GatedAttention:
    def __init__(self, loader: Loader, config: HybridConfig, name: str, cos_sin: Tensor) -> None:
        c, self._shard, dim = config, loader.shard, config.head_dim

        def rows(matrix: str, count: int, width: int) -> Part:
            own = self._shard.heads(count)
            span = slice(own.start * width, own.stop * width)
            return Part(f"{name}.{matrix}", count * width, c.hidden_size, span, ALL)

        heads, inputs = c.num_attention_heads, c.num_attention_heads * dim
        k, v = (rows(matrix, c.num_key_value_heads, dim) for matrix in ("k_proj", "v_proj"))
        self._in = loader.projection(rows("q_proj", heads, 2 * dim), k, v, has_bias=c.qkv_bias)
        out = Part(f"{name}.o_proj", c.hidden_size, inputs, ALL, self._shard.span(inputs))
        self._out = loader.projection(out, has_bias=c.attention_out_bias)
        self._gates, self._heads = hybrid_kernels(loader.backend), len(self._shard.heads(heads))
        self._norms, self._eps, self._dim = _head_norms(loader, c, name), c.rms_norm_eps, dim
        self._cos_sin, self._kv_scales = cos_sin, loader.target.kv.scales_of(name)
        self._axes = _axes(c.image_pairs, cos_sin.shape[1] // 2).to(cos_sin.device)

    def __call__(self, x: Tensor, kv: Tensor, step: Pass) -> Tensor:
        (ops, batch, project), shape, scales = step, (self._heads, self._dim), self._kv_scales
        inputs = project(x, self._in)
        qkv = ops.norm_heads(self._gates.without_gates(inputs, *shape), self._norms, self._eps)
        cos_sin, placed = self._angles(batch)
        queries = ops.rotate_and_store(qkv, cos_sin, kv, placed, scales)
        attended = ops.attention(queries, kv, batch, self._dim**-0.5, kv_scales=scales)
        return self._shard.sum(project(self._gates.gate_heads(attended, inputs, *shape), self._out))

    def _angles(self, batch: Batch) -> tuple[Tensor, Batch]:
        """With images, a table that has a row for each of the step's tokens."""
        if not batch.images or batch.images.positions is None:
            return self._cos_sin, batch
        table = self._cos_sin.gather(0, batch.images.positions[self._axes].T).contiguous()
        rows = torch.arange(len(table), dtype=torch.int32, device=table.device)
        return table, replace(batch, positions=rows)


def _axes(image_pairs: tuple[int, ...], pairs: int) -> Tensor:
    """For each column of a rotary table: time, row and column take turns while they last."""
    axes = torch.zeros(pairs, dtype=torch.int64)
    for axis, count in enumerate(image_pairs[1:3], start=1):
        axes[axis : 3 * count : 3] = axis
    return axes.repeat(2)
