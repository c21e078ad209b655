"""The forms of matrix that a model will have, known before it loads."""

import torch

from ...checkpoint.quantization import Rounding
from ...checkpoint.schemes import NVFP4, Quantization
from ...kernels.forms import Form
from ...kernels.quantized import Quantized
from ..rounding import rounded


def forms_of(
    stored: Quantization | None, stored_dtype: str | None, rounding: Rounding | None
) -> tuple[Form, ...]:
    scales = {
        "float32": torch.float32,
        "half": torch.float16 if stored_dtype == "float16" else torch.bfloat16,
        "e4m3": torch.float8_e4m3fn,
        "e8m0": torch.float8_e8m0fnu,
    }
    forms = [
        Form(s.element, s.group, scales[s.scales], s.zeros, s == NVFP4, s.reordered)
        for s in (stored.schemes if stored else [])
    ]
    for use in "layer", "vocabulary":
        sample = rounded(torch.ones(1, 512), "", rounding, use, torch.float32)
        forms += [Form.of(sample)] if isinstance(sample, Quantized) else []
    return tuple(dict.fromkeys(forms))
