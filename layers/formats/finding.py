"""Finding a checkpoint's quantised matrices among its tensors."""

import re
from collections.abc import Iterator, Mapping

from torch import Tensor

from ...checkpoint.schemes import Method, Quantization
from ...common.errors import StartupError
from .awq import Awq
from .base import FLOATS, WeightFormat
from .compressed_tensors import CompressedTensors
from .fp8 import Fp8
from .gptq import Gptq, GptqV2
from .modelopt import ModelOpt
from .mxfp4 import Mxfp4

FORMATS: dict[Method, type[WeightFormat]] = {
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gptq": Gptq,
    "gptq_v2": GptqV2,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
}
# From calibration. Activations are scaled as they come, and only an FP8 cache reads KV's scales.
FOR_ACTIVATIONS = re.compile(
    r"[._](input|output|activation)_(scale|global_scale|zero_point)$"
    r"|\.(q|k|v|kv|prob)_(scale|global_scale|zero_point)$|_proj\.[kv]_bias$|_bmm_quantizer\."
)


def quantised_matrices(
    tensors: Mapping[str, Tensor], quantization: Quantization
) -> Iterator[WeightFormat]:
    kind = FORMATS[quantization.method]
    for name in tensors:
        if not (weight := _weight_of(name, kind)):
            continue
        if weight == name and tensors[name].dtype in FLOATS:  # it was left unquantised
            continue
        module, schemes = weight.removesuffix(".weight"), quantization.schemes
        # A config may name the modules as a later release of their class does.
        if not (scheme := schemes[0] if len(schemes) == 1 else quantization.scheme_of(module)):
            raise StartupError(f"tensor {name} is quantised, but the config has no scheme for it")
        yield kind(tensors, weight, scheme)


def _weight_of(codes: str, kind: type[WeightFormat]) -> str | None:
    """If a tensor of this name can hold a matrix's codes, the matrix's name."""
    for template in kind.NAMES["codes"]:
        start, _, suffix = template.partition("}")
        if codes.endswith(suffix):
            weight = codes.removesuffix(suffix) + (".weight" if start == "{module" else "")
            if weight.endswith(("weight", "_proj")):
                return weight
    return None
