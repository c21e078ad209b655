"""Gemma 4: Gemma 3 with heads that differ by layer, and in some sizes shared KV, an embedding for
each layer, or experts beside each MLP.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..checkpoint.config import ModelConfig
from ..checkpoint.gemma4 import Gemma4Config
from ..kernels.backend import Batch, Experts
from ..kernels.mixture import Routing
from ..layers.attention import Attention
from ..layers.experts import held_experts, load_experts
from ..layers.linear import ALL, Part, Pass, Project
from ..layers.loader import Loader
from ..layers.mlp import Mlp
from ..layers.norms import RmsNorm
from .decoder import Decoder, scaled


class HeadNorms:
    """On each query, key and value. Those of the values have no weights."""

    def __init__(self, loader: Loader, config: ModelConfig, name: str, stores: bool) -> None:
        def gains(norm: str, heads: int) -> Tensor:
            weight = loader.floats(f"{name}.{norm}.weight", config.head_dim)
            return weight.expand(len(loader.shard.heads(heads)), -1)

        weights = [gains("q_norm", config.num_attention_heads)]
        if stores:
            weights += [keys := gains("k_norm", config.num_key_value_heads), torch.ones_like(keys)]
        self._weights, self._eps = torch.cat(weights), config.rms_norm_eps

    def __call__(self, qkv: Tensor, step: Pass) -> Tensor:
        return step.ops.norm_heads(qkv, self._weights, self._eps)


class ExpertsBeside:
    """Adds the experts' result to the MLP's, each after a norm of its own."""

    def __init__(self, loader: Loader, config: ModelConfig, name: str) -> None:
        m, hidden, activation = config.experts, config.hidden_size, config.hidden_act
        assert m
        self._shard, self._eps = loader.shard, config.rms_norm_eps
        self._router_norm = loader.floats(f"{name}.router.scale", hidden) * hidden**-0.5
        router = Part(f"{name}.router.proj", m.count, hidden, ALL, ALL)
        self._router = loader.fixed_projection(router, use="router")
        routing = Routing(gains=loader.floats(f"{name}.router.per_expert_scale", m.count))
        matrices = load_experts(loader, f"{name}.experts", m, hidden, activation)
        choice, held = (m.per_token, m.renormalize), held_experts(loader, m.count)
        self._experts = Experts(*matrices, *choice, activation, routing, held=held)
        self._before = RmsNorm(loader, config, f"{name}.pre_feedforward_layernorm_2")
        self._after = RmsNorm(loader, config, f"{name}.post_feedforward_layernorm_2")
        self._after_mlp = RmsNorm(loader, config, f"{name}.post_feedforward_layernorm_1")

    def __call__(self, residual: Tensor, from_mlp: Tensor, step: Pass) -> Tensor:
        ops = step.ops
        scores = ops.linear(
            ops.rms_norm(residual, self._router_norm, self._eps), self._router.matrix
        )
        mixed = self._shard.sum(
            self._shard.mix(ops, self._before(residual, step), scores, self._experts)
        )
        return ops.add(self._after_mlp(from_mlp, step), self._after(mixed, step))


class LayerEmbeddings:
    """A row for each token, with each layer's part after the last's."""

    def __init__(self, loader: Loader, config: Gemma4Config) -> None:
        self._config, self._shard, c = config, loader.shard, config
        width, own = c.num_hidden_layers * c.per_layer_size, loader.shard.span(c.vocab_size)
        table = Part("model.embed_tokens_per_layer", c.vocab_size, width, own, ALL)
        self._table = loader.fixed_projection(table, use="vocabulary")
        context = Part("model.per_layer_model_projection", width, c.hidden_size, ALL, ALL)
        self._context = loader.projection(context)
        gains = loader.floats("model.per_layer_projection_norm.weight", c.per_layer_size)
        self._gains = gains.repeat(c.num_hidden_layers, 1) * 0.5**0.5

    def __call__(self, embedded: Tensor, step: Pass) -> Tensor:
        (ops, batch, project), c = step, self._config
        tokens = batch.token_ids
        if batch.images:
            tokens = tokens.index_fill(0, batch.images.rows.long(), c.pad_token)
        rows = self._shard.embed(partial(ops.embed, self._table.matrix), tokens, c.vocab_size)
        # Dividing by the root of hidden_size before a norm is the same as this larger epsilon.
        eps = c.rms_norm_eps * c.hidden_size
        context = ops.norm_heads(project(embedded, self._context), self._gains, eps)
        return ops.add(context, ops.scale(rows, (c.per_layer_size / 2) ** 0.5))


class OwnEmbedding:
    """What one layer makes of its part of the `LayerEmbeddings`."""

    def __init__(self, loader: Loader, config: Gemma4Config, index: int) -> None:
        name, hidden, size = f"model.layers.{index}", config.hidden_size, config.per_layer_size
        self._gate = loader.projection(Part(f"{name}.per_layer_input_gate", size, hidden, ALL, ALL))
        self._out = loader.projection(Part(f"{name}.per_layer_projection", hidden, size, ALL, ALL))
        self._norm = RmsNorm(loader, config, f"{name}.post_per_layer_input_norm")
        self._start, self._activation = index * size, config.hidden_act

    def __call__(self, x: Tensor, embeddings: Tensor, step: Pass) -> Tensor:
        gates = step.project(x, self._gate)
        gated = step.ops.gate_by(embeddings, gates, self._activation, self._start)
        return self._norm(step.project(gated, self._out), step)


class Gemma4Block:
    def __init__(self, loader: Loader, whole: Gemma4Config, index: int, cos_sin: Tensor) -> None:
        name, layer, config = f"model.layers.{index}", whole.layers[index], whole.of_layer(index)
        self._before_attention = RmsNorm(loader, config, f"{name}.input_layernorm")
        self._attention = Attention(
            *(loader, config, f"{name}.self_attn", cos_sin, config.windows[index]),
            norm=HeadNorms(loader, config, f"{name}.self_attn", stores=layer.source == index),
            matrices=layer.matrices,
            stored_by=f"model.layers.{layer.source}",
        )
        self._after_attention = RmsNorm(loader, config, f"{name}.post_attention_layernorm")
        self._before_mlp = RmsNorm(loader, config, f"{name}.pre_feedforward_layernorm")
        self._mlp = Mlp(loader, config, f"{name}.mlp")
        self._experts = ExpertsBeside(loader, config, name) if config.experts else None
        self._after_mlp = RmsNorm(loader, config, f"{name}.post_feedforward_layernorm")
        self._own = OwnEmbedding(loader, whole, index) if whole.per_layer_size else None
        self._gain = float(loader.weights.take(f"{name}.layer_scalar", 1))

    def __call__(self, x: Tensor, embeddings: Tensor | None, kv: Tensor, step: Pass, /) -> Tensor:
        """The whole new state, since a layer ends by scaling it."""
        attended = self._attention(self._before_attention(x, step), kv, step)
        update = self._mlp(self._before_mlp(x, step, self._after_attention(attended, step)), step)
        if self._experts:
            update = self._experts(x, update, step)
        x = step.ops.add(x, self._after_mlp(update, step))
        if self._own and embeddings is not None:
            x = step.ops.add(x, self._own(x, embeddings, step))
        return scaled(x, self._gain, step)


class Gemma4(Decoder):
    config: Gemma4Config
    _embeddings: LayerEmbeddings | None = None

    @classmethod
    def configure(cls, config: Any) -> ModelConfig:
        return Gemma4Config.of(config)

    def unused_tensors(self) -> str:
        """The towers', and the keys and values that some files keep for layers that share KV."""
        sharing = "|".join(
            str(i) for i, layer in enumerate(self.config.layers) if layer.source != i
        )
        towers = r"(^|\.)(embed_vision|audio_tower|embed_audio)\."
        return rf"{towers}|^model\.layers\.({sharing})\.self_attn\.[kv]_(proj|norm)\."

    def block(self, loader: Loader, index: int) -> Gemma4Block:
        c, layer = self.config, self.config.layers[index]
        if c.per_layer_size and not self._embeddings:
            self._embeddings = LayerEmbeddings(loader, c)
        rope = c.windowed_rope if c.windows[index] else c.rope_parameters
        return Gemma4Block(loader, c, index, self.cos_sin(rope, layer.head_dim, layer.turned_pairs))

    def block_input(self, residual: Tensor, update: Tensor | None, step: Pass) -> Tensor:
        return residual

    def forward(self, batch: Batch, pool: Tensor, project: Project | None = None) -> Tensor:
        step = Pass(self.backend, batch, project or self.project)
        x = self.embed(step)
        embeddings = self._embeddings(x, step) if self._embeddings else None
        for block, (kv, own) in zip(self._blocks, self.layer_views(pool, batch), strict=True):
            x = block(x, embeddings, kv, step._replace(batch=own))
        return self._norm(x, step) if self.shard.is_last else x

    def logits(self, hidden: Tensor, project: Project | None = None) -> Tensor:
        logits, cap = super().logits(hidden, project), self.config.logit_cap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits
