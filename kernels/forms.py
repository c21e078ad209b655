"""All that a kernel may specialise on in a quantised matrix, without its size or its values."""

from dataclasses import dataclass

import torch

from .quantized import ELEMENT_BITS, Element, Quantized, join_nibbles


@dataclass(frozen=True)
class Form:
    element: Element
    group: int | None = None  # None: one scale for each row
    scales: torch.dtype = torch.float32
    zeros: bool = False
    row_scales: bool = False
    reordered: bool = False

    @classmethod
    def of(cls, matrix: Quantized) -> "Form":
        group = matrix.group if matrix.group < matrix.shape[1] else None
        extras = (each is not None for each in (matrix.zeros, matrix.row_scales, matrix.order))
        return cls(matrix.element, group, matrix.scales.dtype, *extras)

    def __str__(self) -> str:
        return f"{self.element} in groups of {self.group}" if self.group else self.element

    def random(
        self, outputs: int, inputs: int, dtype: torch.dtype, generator: torch.Generator
    ) -> Quantized:
        """A matrix of this form, whose products are about as large as its inputs."""
        bits, group = ELEMENT_BITS[self.element], self.group or inputs
        groups = -(-inputs // group)

        def integers(limit: int, width: int) -> torch.Tensor:
            return torch.randint(limit, (outputs, width), generator=generator, dtype=torch.uint8)

        codes = integers(2**bits, inputs)
        if self.element == "fp8":
            codes[codes & 127 == 127] = 0  # NaN
        spread = {"int8": 74, "int4": 4.6, "fp8": 100, "fp4": 2.9}[self.element]
        sizes, size = 2 ** (integers(32, groups) / 16 - 1), 1 / (spread * inputs**0.5)
        row_scales = size * 2 ** (integers(32, 1)[:, 0] / 16 - 1) if self.row_scales else None
        return Quantized(
            self.element,
            join_nibbles(codes) if bits == 4 else codes,
            (sizes if self.row_scales else size * sizes).to(self.scales),
            group,
            dtype,
            zeros=integers(2**bits, groups) if self.zeros else None,
            row_scales=row_scales,
            order=torch.randperm(inputs, generator=generator).int() if self.reordered else None,
        )
