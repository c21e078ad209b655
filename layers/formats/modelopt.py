"""NVIDIA's Model Optimizer: FP8, NVFP4, MXFP4 and INT8."""

from typing import ClassVar

import torch

from ...checkpoint.schemes import NVFP4
from ...kernels.quantized import Quantized
from .base import WeightFormat


class ModelOpt(WeightFormat):
    NAMES: ClassVar = {
        "codes": ["{weight}"],
        "scales": ["{weight}_scale"],
        "factor": ["{weight}_scale_2"],
    }

    def shape(self) -> tuple[int, ...]:
        *leading, width = self._stored_sizes("codes")
        return *leading, width * 8 // self.scheme.bits

    def read(self, outputs: int, inputs: int, dtype: torch.dtype) -> Quantized:
        if self.scheme.element == "int8":
            codes = self._unsigned(self._take("codes", [torch.int8], outputs, inputs))
        else:
            codes = self._float_codes(outputs, inputs)
        factor = None
        if self.scheme == NVFP4:
            factor = self._scales(role="factor").float().expand(outputs)
        scales, group = self._row_scales(outputs, inputs), self._group(inputs)
        return Quantized(self.scheme.element, codes, scales, group, dtype, row_scales=factor)
