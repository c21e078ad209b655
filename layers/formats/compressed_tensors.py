"""compressed-tensors, as llm-compressor writes it: FP8, INT8, INT4, MXFP4 and NVFP4."""

from typing import ClassVar

import torch
from torch import Tensor

from ...checkpoint.schemes import NVFP4
from ...kernels.quantized import Quantized
from .base import WeightFormat, as_bytes


class CompressedTensors(WeightFormat):
    NAMES: ClassVar = {
        "codes": ["{weight}_packed", "{weight}"],
        "scales": ["{weight}_scale"],
        "divisor": ["{weight}_global_scale"],
        "zeros": ["{weight}_zero_point"],
        "groups": ["{weight}_g_idx"],
        "shape": ["{weight}_shape"],
    }

    def shape(self) -> tuple[int, ...]:
        *leading, width = self._stored_sizes("codes")
        if self._has("shape"):  # the last word of a row may not be full
            return *leading, int(self._take("shape", [torch.int32, torch.int64], 2)[1])
        in_each = {torch.int32: 32, torch.uint8: 8}.get(self._stored("codes").dtype)
        return *leading, width * in_each // self.scheme.bits if in_each else width

    def read(self, outputs: int, inputs: int, dtype: torch.dtype) -> Quantized:
        zeros = row_scales = None
        if self.scheme.element in ("fp8", "fp4"):
            codes = self._float_codes(outputs, inputs)
        else:
            codes, zeros = self._integer_codes(outputs, inputs), self._zeros(outputs, inputs)
        codes, order = self._in_order_of_groups(codes, inputs)
        if self.scheme == NVFP4 or self._has("divisor"):
            if not (divisor := self._scales(role="divisor").float()):
                raise self._refusal("divisor", "is zero")
            row_scales = (1 / divisor).expand(outputs)
        scales, group = self._row_scales(outputs, inputs), self._group(inputs)
        return Quantized(self.scheme.element, codes, scales, group, dtype, zeros, row_scales, order)

    def _integer_codes(self, outputs: int, inputs: int) -> Tensor:
        width = self._code_bytes(inputs)
        if self._name("codes") == self.weight:
            return self._packed(self._unsigned(self._take("codes", [torch.int8], outputs, inputs)))
        return as_bytes(self._take("codes", [torch.int32], outputs, -(-width // 4)))[:, :width]

    def _zeros(self, outputs: int, inputs: int) -> Tensor | None:
        if not self.scheme.zeros:
            return None
        rows, groups = self._grid(outputs, inputs)
        if self._stored("zeros").dtype == torch.int32:  # packed down the columns
            words = self._take("zeros", [torch.int32], -(-rows * self.scheme.bits // 32), groups)
            zeros = self._unpacked(words.T)[:, :rows].T
        else:
            zeros = self._unsigned(self._take("zeros", [torch.int8], rows, groups))
        return self._for_each_row(zeros, outputs)
