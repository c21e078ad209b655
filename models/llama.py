"""Llama, and the families that differ from it in numbers, biases, head norms or experts."""

from torch import Tensor

from ..checkpoint.config import ModelConfig
from ..layers.attention import Attention
from ..layers.linear import Pass
from ..layers.loader import Loader
from ..layers.mlp import Mixture, Mlp
from ..layers.norms import RmsNorm
from .decoder import Block, Decoder, scaled


class LlamaBlock:
    def __init__(self, loader: Loader, config: ModelConfig, index: int, cos_sin: Tensor) -> None:
        name, window = f"model.layers.{index}", config.windows[index] if config.windows else None
        self._before_attention = RmsNorm(loader, config, f"{name}.input_layernorm")
        self._attention = Attention(loader, config, f"{name}.self_attn", cos_sin, window)
        self._before_mlp = RmsNorm(loader, config, f"{name}.post_attention_layernorm")
        self._mlp = (
            Mixture(loader, config, config.experts, f"{name}.mlp")
            if config.experts and index in config.experts.layers
            else Mlp(loader, config, f"{name}.mlp")
        )
        self._gain = config.residual_multiplier

    def __call__(self, residual: Tensor, update: Tensor | None, kv: Tensor, step: Pass) -> Tensor:
        x = self._before_attention(residual, step, add=update)
        update = scaled(self._attention(x, kv, step), self._gain, step)
        x = self._before_mlp(residual, step, add=update)
        return scaled(self._mlp(x, step), self._gain, step)


class Llama(Decoder):
    def block(self, loader: Loader, index: int) -> Block:
        return LlamaBlock(loader, self.config, index, self.cos_sin(self.config.rope_parameters))
