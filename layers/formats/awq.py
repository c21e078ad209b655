"""AWQ's GEMM layout: a row for each input, and eight outputs in each word."""

from typing import ClassVar

import torch
from torch import Tensor

from ...kernels.quantized import Quantized
from .base import WeightFormat

_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # in a word, of each of its outputs


class Awq(WeightFormat):
    NAMES: ClassVar = {
        "codes": ["{module}.qweight"],
        "scales": ["{module}.scales"],
        "zeros": ["{module}.qzeros"],
    }

    def shape(self) -> tuple[int, ...]:
        *leading, inputs, words = self._stored_sizes("codes")
        return *leading, words * 8, inputs

    def read(self, outputs: int, inputs: int, dtype: torch.dtype) -> Quantized:
        self._code_bytes(inputs)
        _, groups = self._grid(outputs, inputs)
        codes = self._packed(self._by_output("codes", outputs, inputs))
        scales, zeros = self._scales(groups, outputs).T, self._by_output("zeros", outputs, groups)
        return Quantized("int4", codes, scales, self._group(inputs), dtype, zeros)

    def _by_output(self, role: str, outputs: int, count: int) -> Tensor:
        values = self._unpacked(self._take(role, [torch.int32], count, -(-outputs // 8)))
        return torch.unflatten(values, 1, (-1, 8))[..., _PLACES].flatten(1).T[:outputs]
