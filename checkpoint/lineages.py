"""Tuned lineages that transformers' config classes read, for sums that need no torch."""

from collections.abc import Callable
from typing import Any

from .config import ModelConfig
from .gemma4 import Gemma4Config
from .gpt_oss import gpt_oss_config
from .latent import LATENT_ARCHITECTURES, latent_config
from .partly_rotary import glm4_moe_config, minimax_m2_config

# A `ValueError` leaves a checkpoint to the general tier.
LINEAGE_CONFIGS: dict[str, Callable[[Any], ModelConfig]] = {
    "Gemma4ForCausalLM": Gemma4Config.of,
    "Gemma4ForConditionalGeneration": Gemma4Config.of,
    "Glm4MoeForCausalLM": glm4_moe_config,
    "GptOssForCausalLM": gpt_oss_config,
    "MiniMaxM2ForCausalLM": minimax_m2_config,
    **dict.fromkeys(LATENT_ARCHITECTURES, latent_config),
}
