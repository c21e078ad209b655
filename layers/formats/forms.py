"""The forms of matrix that a model will have, known before it loads."""

from collections.abc import Sequence
from itertools import product

import torch

from ...checkpoint.checkpoint import Checkpoint
from ...checkpoint.config import ModelConfig
from ...checkpoint.quantization import Rounding
from ...checkpoint.schemes import NVFP4, SMALLEST_GROUP
from ...common.errors import StartupError
from ...kernels.forms import Form
from ...kernels.quantized import Quantized
from ..rounding import rounded


def forms_of(checkpoint: Checkpoint, rounding: Rounding | None) -> tuple[Form, ...]:
    scales = {
        "float32": torch.float32,
        "half": torch.float16 if checkpoint.stored_dtype == "float16" else torch.bfloat16,
        "e4m3": torch.float8_e4m3fn,
        "e8m0": torch.float8_e8m0fnu,
    }
    forms = [
        Form(s.element, s.group, scales[s.scales], s.zeros, s == NVFP4, s.reordered)
        for s in (checkpoint.quantization.schemes if checkpoint.quantization else [])
    ]
    for use in "layer", "vocabulary":
        sample = rounded(torch.ones(1, 512), "", rounding, use, torch.float32)
        forms += [Form.of(sample)] if isinstance(sample, Quantized) else []
    return tuple(dict.fromkeys(forms))


def check_split(config: ModelConfig, forms: Sequence[Form], ranks: int) -> None:
    """Ranks share the inputs of some matrices, and a group can be cut only at some of them."""
    widths, experts = [config.num_attention_heads * config.head_dim], config.experts
    if experts:
        widths.append(experts.intermediate_size)
    if not experts or len(experts.layers) < config.num_hidden_layers:
        widths.append(config.intermediate_size)
    for form, width in product(forms if ranks > 1 else (), widths):
        refusal = f"--tensor-parallel-size {ranks} cannot split"
        if form.reordered and experts:
            raise StartupError(f"{refusal} experts whose inputs are reordered (desc_act)")
        if form.group and width > form.group and width % (ranks * SMALLEST_GROUP):
            raise StartupError(
                f"{refusal} {width} inputs of {form}: "
                f"each rank needs a multiple of {SMALLEST_GROUP}"
            )
