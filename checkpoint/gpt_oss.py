"""gpt-oss's config."""

from typing import Any

from msgspec.structs import replace

from .config import ModelConfig, llama_part
from .families import layer_windows
from .mixture import MixtureConfig


class GptOssConfig(ModelConfig, frozen=True):
    sinks: bool = True


def gpt_oss_config(config: Any) -> GptOssConfig:
    # In transformers 5.17 the class has neither field.
    clamp = getattr(config, "swiglu_limit", 7.0), getattr(config, "swiglu_alpha", 1.702)
    if min(clamp) <= 0:
        raise ValueError("swiglu_limit and swiglu_alpha must be positive")
    experts = MixtureConfig.in_every_layer(config, clamp=clamp, biased=True)
    keys = config.to_dict() | {"hidden_act": "silu"}  # its class reads no other
    return replace(llama_part(keys, GptOssConfig), experts=experts, windows=layer_windows(keys))
