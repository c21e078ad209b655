"""A checkpoint's tensors as the layers of the decoder: this rank's share, packed for a backend."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..checkpoint.config import ExpertsConfig, ModelConfig
from ..kernels.backend import Backend, Experts
from .sharding import Shard
from .weights import Weights

_ALL = slice(None)


@dataclass(frozen=True)
class Part:
    """One of the checkpoint's matrices, and the piece of it that this rank holds."""

    name: str
    outputs: int
    inputs: int
    rows: slice
    columns: slice


@dataclass(frozen=True, eq=False)
class Projection:
    """Matrices that read the same input, stacked so that they run as one product."""

    parts: tuple[Part, ...]
    matrix: object  # in the backend's own form


@dataclass(frozen=True)
class Mlp:
    gate_up: Projection
    down: Projection


@dataclass(frozen=True)
class Mixture:
    router: Projection
    experts: Experts[Any]


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Projection
    head_norms: Tensor | None  # [query head, then key head; dim]
    window: int | None
    attention_out: Projection
    attention_out_norm: Tensor | None
    mlp_norm: Tensor
    mlp: Mlp | Mixture
    mlp_out_norm: Tensor | None


@dataclass
class Loader:
    config: ModelConfig
    weights: Weights
    backend: Backend[Any]
    dtype: torch.dtype
    shard: Shard
    loaded_bytes: int = 0

    def layer(self, index: int) -> Layer:
        c, prefix = self.config, f"model.layers.{index}"
        qkv, attention_out = self._attention(f"{prefix}.self_attn")
        after_attention = self.norm(f"{prefix}.post_attention_layernorm")
        if c.experts and index in c.experts.layers:
            mlp: Mlp | Mixture = self._mixture(f"{prefix}.mlp", c.experts)
        else:
            parts = self._mlp_parts(f"{prefix}.mlp", c.intermediate_size)
            mlp = Mlp(*(self._projection(each, c.mlp_bias) for each in parts))
        # With output norms, the name "post_attention_layernorm" goes to one of those.
        norms: tuple[Tensor | None, Tensor, Tensor | None] = None, after_attention, None
        if c.output_norms:
            before, after = (f"{prefix}.{at}_feedforward_layernorm" for at in ("pre", "post"))
            norms = after_attention, self.norm(before), self.norm(after)
        return Layer(
            attention_norm=self.norm(f"{prefix}.input_layernorm"),
            qkv=qkv,
            head_norms=self._head_norms(f"{prefix}.self_attn") if c.head_norms else None,
            window=c.windows[index] if c.windows else None,
            attention_out=attention_out,
            attention_out_norm=norms[0],
            mlp_norm=norms[1],
            mlp=mlp,
            mlp_out_norm=norms[2],
        )

    def norm(self, name: str, width: int | None = None) -> Tensor:
        weight = self.weights.take(f"{name}.weight", width or self.config.hidden_size)
        return weight.to(self.backend.device, torch.float32) + self.config.norm_offset

    def vocabulary(self, name: str) -> Projection:
        """A matrix with a row for each token."""
        vocab, hidden = self.config.vocab_size, self.config.hidden_size
        return self._projection([Part(name, vocab, hidden, self.shard.span(vocab), _ALL)])

    def _attention(self, prefix: str) -> tuple[Projection, Projection]:
        c = self.config

        def heads(name: str, count: int) -> Part:
            own = self.shard.heads(count)
            rows = slice(own.start * c.head_dim, own.stop * c.head_dim)
            return Part(f"{prefix}.{name}", count * c.head_dim, c.hidden_size, rows, _ALL)

        q = heads("q_proj", c.num_attention_heads)
        k, v = (heads(name, c.num_key_value_heads) for name in ("k_proj", "v_proj"))
        out = Part(f"{prefix}.o_proj", c.hidden_size, q.outputs, _ALL, q.rows)
        return self._projection([q, k, v], c.qkv_bias), self._projection(
            [out], c.attention_out_bias
        )

    def _head_norms(self, prefix: str) -> Tensor:
        c = self.config
        counts = {"q_norm": c.num_attention_heads, "k_norm": c.num_key_value_heads}
        return torch.cat(
            [
                self.norm(f"{prefix}.{name}", c.head_dim).expand(len(self.shard.heads(count)), -1)
                for name, count in counts.items()
            ]
        )

    def _mlp_parts(self, prefix: str, inner: int) -> tuple[list[Part], list[Part]]:
        hidden, own = self.config.hidden_size, self.shard.span(inner)
        gate_up = [Part(f"{prefix}.{n}_proj", inner, hidden, own, _ALL) for n in ("gate", "up")]
        return gate_up, [Part(f"{prefix}.down_proj", hidden, inner, _ALL, own)]

    def _mixture(self, prefix: str, config: ExpertsConfig) -> Mixture:
        """Every rank holds a slice of every expert, so each has the same work to do."""
        router = Part(f"{prefix}.gate", config.count, self.config.hidden_size, _ALL, _ALL)
        inner, names = config.intermediate_size, range(config.count)
        parts = [self._mlp_parts(f"{prefix}.experts.{name}", inner) for name in names]
        gate_up, down = (
            self.backend.pack_experts(torch.stack([self._weight(one) for one in every]))
            for every in zip(*parts, strict=True)
        )
        activation = self.config.hidden_act
        experts = Experts(gate_up, down, config.per_token, config.renormalize, activation)
        return Mixture(self._projection([router]), experts)

    def _projection(self, parts: list[Part], has_bias: bool = False) -> Projection:
        bias = None
        if has_bias:
            biases = [self.weights.take(f"{p.name}.bias", p.outputs)[p.rows] for p in parts]
            bias = torch.cat(biases).to(self.dtype)
            if parts[0].columns != _ALL and self.shard.rank:
                bias = None  # the ranks' products are summed, so only one may add it
        return Projection(tuple(parts), self.backend.pack(self._weight(parts), bias))

    def _weight(self, parts: list[Part]) -> Tensor:
        pieces = [
            self.weights.take(f"{p.name}.weight", p.outputs, p.inputs)[p.rows, p.columns]
            for p in parts
        ]
        weight = torch.cat(pieces).to(self.dtype)
        self.loaded_bytes += weight.nbytes
        return weight
