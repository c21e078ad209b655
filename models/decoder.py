"""The decoder, driven by the checkpoint's config, over a flat axis of tokens."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..checkpoint.config import ModelConfig
from ..kernels.backend import Backend, Batch
from ..layers.loader import Layer, Loader, Mixture, Mlp, Projection
from ..layers.rotary import rotary_table
from ..layers.sharding import Shard
from ..layers.weights import Weights

Project = Callable[[Tensor, Projection], Tensor]


class Model:
    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        backend: Backend[Any],
        dtype: torch.dtype,
        max_model_len: int,
        shard: Shard | None = None,
    ) -> None:
        self.config, self.backend, self.dtype = config, backend, dtype
        self.shard = shard or Shard()
        loader = Loader(config, weights, backend, dtype, self.shard)
        self._embedding = self._head = loader.vocabulary("model.embed_tokens")
        self._layers = [loader.layer(index) for index in range(config.num_hidden_layers)]
        self._norm = loader.norm("model.norm") / config.logits_scaling
        if weights.has("lm_head.weight") or not config.tie_word_embeddings:
            self._head = loader.vocabulary("lm_head")
        self.weights_digest, self.weight_bytes = weights.finish(), loader.loaded_bytes
        self._cos_sin = {
            rope: rotary_table(rope, config.head_dim, max_model_len).to(backend.device)
            for rope in (config.rope_parameters, config.windowed_rope)
            if rope
        }

    def kv_shape(self, num_blocks: int, block_size: int) -> tuple[int, ...]:
        """[block, kv_head, layer, k|v, token, dim], so that a block is one range of memory."""
        c = self.config
        heads = len(self.shard.heads(c.num_key_value_heads))
        return num_blocks, heads, c.num_hidden_layers, 2, block_size, c.head_dim

    def projections(self) -> Iterator[Projection]:
        """Those that `forward` hands to its `project`."""
        for layer in self._layers:
            yield from (layer.qkv, layer.attention_out)
            if isinstance(layer.mlp, Mlp):
                yield from (layer.mlp.gate_up, layer.mlp.down)

    def project(self, x: Tensor, projection: Projection) -> Tensor:
        return self.backend.linear(x, projection.matrix)

    def forward(self, batch: Batch, pool: Tensor, project: Project | None = None) -> Tensor:
        """Store the batch's KV in `pool`, and return its last hidden states, [token, hidden]."""
        ops, eps, project = self.backend, self.config.rms_norm_eps, project or self.project
        residual, update = self._embed(batch.token_ids), None
        for layer, kv in zip(self._layers, pool.unbind(2), strict=True):
            x = ops.rms_norm(residual, layer.attention_norm, eps, add=update)
            x = self._attend(x, layer, kv, batch, project)
            update = self._as_update(x, layer.attention_out_norm)
            x = ops.rms_norm(residual, layer.mlp_norm, eps, add=update)
            update = self._as_update(self._mlp(x, layer.mlp, project), layer.mlp_out_norm)
        return ops.rms_norm(residual, self._norm, eps, add=update)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.shard.join(self.project(hidden, self._head), self.config.vocab_size).float()

    def _embed(self, token_ids: Tensor) -> Tensor:
        look_up = partial(self.backend.embed, self._embedding.matrix)
        x = self.shard.embed(look_up, token_ids, self.config.vocab_size)
        return self._scaled(x, self.config.embedding_multiplier)

    def _attend(
        self, x: Tensor, layer: Layer, kv: Tensor, batch: Batch, project: Project
    ) -> Tensor:
        ops, c = self.backend, self.config
        qkv = project(x, layer.qkv)
        if layer.head_norms is not None:
            qkv = ops.norm_heads(qkv, layer.head_norms, c.rms_norm_eps)
        rope = c.windowed_rope if layer.window and c.windowed_rope else c.rope_parameters
        queries = ops.rotate_and_store(qkv, self._cos_sin[rope], kv, batch)
        scale = c.attention_multiplier or c.head_dim**-0.5
        return project(ops.attention(queries, kv, batch, scale, layer.window), layer.attention_out)

    def _mlp(self, x: Tensor, mlp: Mlp | Mixture, project: Project) -> Tensor:
        ops = self.backend
        if isinstance(mlp, Mixture):
            return ops.mix_experts(x, self.project(x, mlp.router), mlp.experts)
        gated = ops.gated_activation(project(x, mlp.gate_up), self.config.hidden_act)
        return project(gated, mlp.down)

    def _as_update(self, output: Tensor, norm: Tensor | None) -> Tensor:
        """What attention's or an MLP's output adds to the residual."""
        update = self.shard.sum(output)
        if norm is not None:
            update = self.backend.rms_norm(update, norm, self.config.rms_norm_eps)
        return self._scaled(update, self.config.residual_multiplier)

    def _scaled(self, x: Tensor, factor: float) -> Tensor:
        return x if factor == 1 else self.backend.scale(x, factor)
