"""Which code runs a checkpoint: the first tier that works."""

from dataclasses import replace

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.config import ModelConfig
from ..checkpoint.families import FAMILIES
from ..checkpoint.general import transformers_config
from ..checkpoint.hybrid import QWEN_HYBRIDS
from ..checkpoint.latent import LATENT_ARCHITECTURES, IgnoredKeyError
from ..checkpoint.quantization import (
    QuantizationName,
    nearest_rounding,
    resolve_rounding,
    schemes_of,
)
from ..common.errors import StartupError
from ..kernels.selfcheck import KernelUses
from ..layers.formats.forms import forms_of
from ..layers.loader import Target
from ..layers.weights import RandomWeights, StoredWeights
from .decoder import Decoder
from .deepseek import Deepseek
from .gemma3 import Gemma3
from .gemma4 import Gemma4
from .glm4_moe import Glm4Moe
from .gpt_oss import GptOss
from .llama import Llama
from .minimax_m2 import MiniMaxM2
from .model import Blueprint, Model
from .nemotron_h import NemotronH
from .qwen3_5 import Qwen35
from .smollm3 import SmolLm3

TUNED: dict[str, type[Decoder]] = {
    **dict.fromkeys(FAMILIES, Llama),
    "Gemma3ForCausalLM": Gemma3,
    "Gemma3ForConditionalGeneration": Gemma3,
    "SmolLM3ForCausalLM": SmolLm3,
    "Gemma4ForCausalLM": Gemma4,
    "Gemma4ForConditionalGeneration": Gemma4,
    "Glm4MoeForCausalLM": Glm4Moe,
    "GptOssForCausalLM": GptOss,
    "MiniMaxM2ForCausalLM": MiniMaxM2,
    **dict.fromkeys(QWEN_HYBRIDS, Qwen35),
    "NemotronHForCausalLM": NemotronH,
    **dict.fromkeys(LATENT_ARCHITECTURES, Deepseek),
}


def blueprint_of(
    checkpoint: Checkpoint, dummy: bool = False, quantization: QuantizationName | None = None
) -> Blueprint:
    """Reads no weights. With `dummy`, building reads none either, and makes them up."""
    rounding = resolve_rounding(quantization, checkpoint.quantization)
    if dummy and checkpoint.quantization:
        rounding = rounding or nearest_rounding(checkpoint.quantization)
    found = _of_first_tier(checkpoint, dummy)
    forms = forms_of(checkpoint.quantization, checkpoint.stored_dtype, rounding)
    uses = replace(found.uses, forms=forms)
    schemes = schemes_of(checkpoint.quantization, rounding)
    return replace(found, uses=uses, rounding=rounding, schemes=schemes)


def _of_first_tier(checkpoint: Checkpoint, dummy: bool) -> Blueprint:
    try:
        config = tuned_config(checkpoint)
    except IgnoredKeyError as reason:
        raise StartupError(f"{checkpoint.architecture} cannot be served: {reason}") from None
    except ValueError as reason:
        if checkpoint.options.model_impl == "batonkv":
            raise StartupError(f"--model-impl batonkv: {reason}") from None
        from .general.blueprint import general_blueprint  # transformers' models are slow to load

        return general_blueprint(checkpoint, dummy, str(reason))

    def build(target: Target) -> Model:
        folder, quantization = checkpoint.folder, checkpoint.quantization
        weights = RandomWeights() if dummy else StoredWeights(folder, quantization)
        return TUNED[checkpoint.architecture](config, weights, target)

    return Blueprint("tuned", KernelUses.of(config), build)


def tuned_config(checkpoint: Checkpoint) -> ModelConfig:
    """A `ValueError` says why there is none."""
    if isinstance(checkpoint.config, ModelConfig):
        return checkpoint.config
    if reason := checkpoint.config.why_not_tuned:
        raise ValueError(reason)
    if not (lineage := TUNED.get(checkpoint.architecture)):
        raise ValueError(f"batonkv has no code of its own for {checkpoint.architecture}")
    config = transformers_config(checkpoint.raw_config)
    if not getattr(config, "is_causal", True):  # every class in transformers heeds it
        raise ValueError("is_causal=false is not tuned")
    return lineage.configure(config)
