"""gpt-oss's MXFP4: all of a layer's experts in one tensor, in blocks of 16 bytes."""

from typing import ClassVar

import torch

from ...kernels.quantized import Quantized
from .base import WeightFormat


class Mxfp4(WeightFormat):
    NAMES: ClassVar = {"codes": ["{weight}_blocks"], "scales": ["{weight}_scales"]}
    TRANSPOSED = True

    def shape(self) -> tuple[int, ...]:
        *leading, blocks, width = self._stored_sizes("codes", least=3)
        return *leading, blocks * width * 2

    def read(self, outputs: int, inputs: int, dtype: torch.dtype) -> Quantized:
        group = self._group(inputs)
        codes = self._take("codes", [torch.uint8], *self._grid(outputs, inputs), group // 2)
        return Quantized("fp4", codes.flatten(1), self._row_scales(outputs, inputs), group, dtype)
