"""`quant_method: fp8`: E4M3 values, with a scale for each tensor, channel or block."""

from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from ...kernels.quantized import Quantized
from .base import WeightFormat


class Fp8(WeightFormat):
    # In spite of its name, the first multiplies too.
    NAMES: ClassVar = {"codes": ["{weight}"], "scales": ["{weight}_scale_inv", "{weight}_scale"]}

    def shape(self) -> tuple[int, ...]:
        return tuple(self._stored_sizes("codes"))

    def read(self, outputs: int, inputs: int, dtype: torch.dtype) -> Quantized:
        codes, count = self._float_codes(outputs, inputs), self._stored("scales").numel()
        if self.scheme.rows is None and count == self._stored("codes").shape[:-1].numel():
            # Its config does not tell a scale for each channel from one for the tensor.
            self = replace(self, scheme=replace(self.scheme, rows=1))
        scales = self._row_scales(outputs, inputs)
        return Quantized("fp8", codes.contiguous(), scales, self._group(inputs), dtype)


class TransposedFp8(Fp8):
    """Stored as [expert, inputs, outputs] in square blocks, and its scales likewise."""

    def _stored(self, role: str) -> Tensor:
        return super()._stored(role).mT
