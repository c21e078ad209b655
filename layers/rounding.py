"""`--quantization`: rounding a 16-bit checkpoint's matrices as they load."""

from typing import Literal

import torch
from torch import Tensor

from ..checkpoint.quantization import Rounding
from ..common.errors import StartupError
from ..kernels.quantized import Weight, quantize

Use = Literal["layer", "vocabulary", "router"]


def rounded(
    weight: Tensor, name: str, rounding: Rounding | None, use: Use, dtype: torch.dtype
) -> Weight:
    """`weight` has whole rows, so that its values do not depend on how many ranks share it."""
    # A slight error in a router picks other experts, and one in the head goes into the logits.
    if not rounding or use == "router" or (use, rounding) == ("vocabulary", "fp8"):
        return weight
    if not (torch.stack(weight.aminmax()).float().abs() < 1e6).all():  # int8's scales are float16
        raise StartupError(
            f"--quantization {rounding}: {name} has a value that is not finite, or over a million"
        )
    if use == "vocabulary" or (rounding == "int4" and weight.shape[1] % 2):  # a byte holds two
        rounding = "int8"
    return quantize(weight, rounding, dtype)
