"""gpt-oss: attention sinks, a window in every other layer, and clamped experts with biases."""

from typing import Any

import torch
from torch import Tensor

from ..checkpoint.config import ModelConfig
from ..checkpoint.gpt_oss import gpt_oss_config
from ..checkpoint.mixture import MixtureConfig
from ..kernels.backend import Experts
from ..kernels.mixture import Clamp
from ..layers.attention import Attention
from ..layers.experts import fused_experts
from ..layers.linear import ALL, Part, Pass
from ..layers.loader import Loader
from ..layers.norms import RmsNorm
from .decoder import Block, Decoder


class ClampedMixture:
    def __init__(self, loader: Loader, config: ModelConfig, name: str) -> None:
        m, hidden, self._shard = config.experts, config.hidden_size, loader.shard
        assert isinstance(m, MixtureConfig) and m.clamp
        inner = m.intermediate_size
        held, own = loader.shard.experts(m.count, inner)
        # The stored rows alternate between the gate and what it lets through.
        halves = [slice(2 * own.start + half, 2 * own.stop, 2) for half in (0, 1)]
        up = Part(f"{name}.experts.gate_up_proj", 2 * inner, hidden, ALL, ALL)
        down = Part(f"{name}.experts.down_proj", hidden, inner, ALL, own)

        def bias(part: Part, rows: list[slice]) -> Tensor:
            whole = loader.weights.take(f"{part.name}_bias", m.count, part.outputs)
            own = torch.cat([whole[held.start : held.stop, each] for each in rows], dim=1)
            return own.to(loader.backend.device, torch.float32)

        up_bias, down_bias = bias(up, halves), bias(down, [ALL])
        self._experts = Experts(
            fused_experts(loader, up, m.count, halves, transposed=True),
            fused_experts(loader, down, m.count, [ALL], transposed=True),
            m.per_token,
            m.renormalize,
            config.hidden_act,
            clamp=Clamp(*m.clamp),
            biases=(up_bias, None if own.start else down_bias),  # once in the ranks' sum
            held=held,
        )
        router = Part(f"{name}.router", m.count, hidden, ALL, ALL)
        self._router = loader.fixed_projection(router, has_bias=True, use="router")

    def __call__(self, x: Tensor, step: Pass) -> Tensor:
        scores = step.ops.linear(x, self._router.matrix)
        return self._shard.sum(self._shard.mix(step.ops, x, scores, self._experts))


class GptOssBlock:
    def __init__(self, loader: Loader, config: ModelConfig, index: int, cos_sin: Tensor) -> None:
        name, window, heads = (
            f"model.layers.{index}",
            config.windows[index],
            config.num_attention_heads,
        )
        sinks = loader.floats(f"{name}.self_attn.sinks", heads)[loader.shard.span(heads)].clone()
        self._before_attention = RmsNorm(loader, config, f"{name}.input_layernorm")
        self._attention = Attention(
            loader, config, f"{name}.self_attn", cos_sin, window, sinks=sinks
        )
        self._before_mlp = RmsNorm(loader, config, f"{name}.post_attention_layernorm")
        self._mlp = ClampedMixture(loader, config, f"{name}.mlp")

    def __call__(self, residual: Tensor, update: Tensor | None, kv: Tensor, step: Pass) -> Tensor:
        update = self._attention(self._before_attention(residual, step, add=update), kv, step)
        return self._mlp(self._before_mlp(residual, step, add=update), step)


class GptOss(Decoder):
    @classmethod
    def configure(cls, config: Any) -> ModelConfig:
        return gpt_oss_config(config)

    def block(self, loader: Loader, index: int) -> Block:
        return GptOssBlock(loader, self.config, index, self.cos_sin(self.config.rope_parameters))
