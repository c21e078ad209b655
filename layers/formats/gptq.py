"""GPTQ: a column for each output, whose inputs are packed into words."""

from typing import ClassVar

import torch
from torch import Tensor

from ...kernels.quantized import Quantized
from .base import WeightFormat, as_bytes


class GptqV2(WeightFormat):
    NAMES: ClassVar = {
        "codes": ["{module}.qweight"],
        "scales": ["{module}.scales"],
        "zeros": ["{module}.qzeros"],
        "groups": ["{module}.g_idx"],
    }

    def shape(self) -> tuple[int, ...]:
        *leading, words, outputs = self._stored_sizes("codes")
        return *leading, outputs, words * 32 // self.scheme.bits

    def read(self, outputs: int, inputs: int, dtype: torch.dtype) -> Quantized:
        (_, groups), width, s = self._grid(outputs, inputs), self._code_bytes(inputs), self.scheme
        words = self._take("codes", [torch.int32], -(-width // 4), outputs)
        codes, order = self._in_order_of_groups(as_bytes(words.T)[:, :width], inputs)
        zeros = self._unpacked(self._zero_words(groups, -(-outputs * s.bits // 32))).T[:outputs]
        is_symmetric = not s.zeros and bool((zeros == 2 ** (s.bits - 1)).all())
        kept, scales = None if is_symmetric else zeros, self._scales(groups, outputs).T
        return Quantized(s.element, codes, scales, self._group(inputs), dtype, kept, order=order)

    def _zero_words(self, *shape: int) -> Tensor:
        return self._take("zeros", [torch.int32], *shape)


class Gptq(GptqV2):
    def _zero_words(self, *shape: int) -> Tensor:
        """Each zero point is stored less one. A zero has borrowed from its neighbour."""
        return super()._zero_words(*shape) + (0x11111111 if self.scheme.bits == 4 else 0x01010101)
