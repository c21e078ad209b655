"""Gemma 3: a norm on both sides of attention and of the MLP, and a rotary base for windows."""

from torch import Tensor

from ..checkpoint.config import ModelConfig
from ..layers.attention import Attention
from ..layers.linear import Pass
from ..layers.loader import Loader
from ..layers.mlp import Mlp
from ..layers.norms import RmsNorm
from .decoder import Block, Decoder


class Gemma3Block:
    def __init__(self, loader: Loader, config: ModelConfig, index: int, cos_sin: Tensor) -> None:
        name, window = f"model.layers.{index}", config.windows[index]
        self._before_attention = RmsNorm(loader, config, f"{name}.input_layernorm")
        self._attention = Attention(loader, config, f"{name}.self_attn", cos_sin, window)
        self._after_attention = RmsNorm(loader, config, f"{name}.post_attention_layernorm")
        self._before_mlp = RmsNorm(loader, config, f"{name}.pre_feedforward_layernorm")
        self._mlp = Mlp(loader, config, f"{name}.mlp")
        self._after_mlp = RmsNorm(loader, config, f"{name}.post_feedforward_layernorm")

    def __call__(self, residual: Tensor, update: Tensor | None, kv: Tensor, step: Pass) -> Tensor:
        x = self._before_attention(residual, step, add=update)
        update = self._after_attention(self._attention(x, kv, step), step)
        x = self._before_mlp(residual, step, add=update)
        return self._after_mlp(self._mlp(x, step), step)


class Gemma3(Decoder):
    def block(self, loader: Loader, index: int) -> Block:
        c = self.config
        rope = c.windowed_rope if c.windows[index] else c.rope_parameters
        return Gemma3Block(loader, c, index, self.cos_sin(rope))
