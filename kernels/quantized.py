"""A quantised matrix, in the one form that every checkpoint's format is read into."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

Element = Literal["int8", "int4", "fp8", "fp4"]
ELEMENT_BITS: dict[Element, int] = {"int8": 8, "int4": 4, "fp8": 8, "fp4": 4}
SMALLEST_GROUP = 16
FP4_VALUES = tuple(sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
# A group's extreme goes to whichever of these rounds the group best: a tenth less squared error.
_EXTREME_LEVELS = {"int8": (128, 127, 126), "int4": (8, 7.5, 8.5)}
# bfloat16 would put an extreme half a level out in int8, and extremes are what a model feels most.
_SCALE_TYPES = {"int8": torch.float16, "int4": torch.bfloat16}


@dataclass(frozen=True)
class Quantized:
    """weight = (the code's value - zero) * scale * row scale.

    A float's code is its bits, E4M3 or E2M1, and its zero is 0. An integer's is unsigned, and
    without `zeros` its zero is the middle: 128 or 8.
    """

    element: Element
    codes: Tensor  # uint8 [outputs, inputs], or two to a byte with the first in the low half
    scales: Tensor  # [outputs, groups]: float32, bfloat16, float16, float8_e4m3fn or float8_e8m0fnu
    group: int  # inputs that share a scale: all, or a multiple of 16. The last may be short
    dtype: torch.dtype  # of the model. In float32, no backend rounds activations for this matrix
    zeros: Tensor | None = None  # uint8 [outputs, groups]
    row_scales: Tensor | None = None  # float32 [outputs]
    order: Tensor | None = None  # int32 [inputs]: column j multiplies input order[j]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * 8 // ELEMENT_BITS[self.element]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors().values())

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def to(self, device: torch.device) -> "Quantized":
        return self._with({name: t.to(device) for name, t in self.tensors().items()})

    def dequantize(self) -> Tensor:
        """[outputs, inputs] in float32."""

        def for_each_input(for_each_group: Tensor) -> Tensor:
            return for_each_group.float().repeat_interleave(self.group, dim=1)[:, : self.shape[1]]

        bits = ELEMENT_BITS[self.element]
        codes = self.codes if bits == 8 else split_nibbles(self.codes)
        if self.element == "fp8":
            values = codes.view(torch.float8_e4m3fn).float()
        elif self.element == "fp4":
            values = torch.tensor(FP4_VALUES, device=codes.device)[codes.int()]
        else:
            zeros = 2 ** (bits - 1) if self.zeros is None else for_each_input(self.zeros)
            values = codes.float() - zeros
        values *= for_each_input(self.scales)
        if self.row_scales is not None:
            values *= self.row_scales[:, None]
        return values if self.order is None else values[:, self.order.argsort()]

    def rows(self, rows: slice | Tensor) -> "Quantized":
        return self._with({name: t[rows] for name, t in self.tensors().items() if name != "order"})

    def columns(self, columns: slice) -> "Quantized":
        """A `ValueError` says why these cannot be cut out."""
        inputs, bits = self.shape[1], ELEMENT_BITS[self.element]
        start, stop, _ = columns.indices(inputs)
        if (start, stop) == (0, inputs):
            return self
        if self.order is not None:
            raise ValueError("its inputs are reordered")
        if start * bits % 8 or stop * bits % 8:
            raise ValueError(f"its inputs {start} to {stop} begin or end within a byte")
        if start // self.group == (stop - 1) // self.group:
            group = stop - start
        elif (group := math.gcd(self.group, start)) % SMALLEST_GROUP:
            raise ValueError(f"its input {start} is inside a group of {self.group}")
        groups = torch.arange(start, stop, group) // self.group
        return replace(
            self,
            codes=self.codes[:, start * bits // 8 : stop * bits // 8],
            scales=self.scales[:, groups],
            group=group,
            zeros=None if self.zeros is None else self.zeros[:, groups],
        )

    def stacks_with(self, other: "Quantized") -> bool:
        def form(q: Quantized) -> tuple[object, ...]:
            order = None if q.order is None else q.order.tolist()
            return q.element, q.group, q.scales.dtype, q.tensors().keys(), order

        return form(self) == form(other)

    @staticmethod
    def stack(parts: Sequence["Quantized"]) -> "Quantized":
        """Row after row, in memory of its own. Each part `stacks_with` the first."""
        names = parts[0].tensors().keys() - {"order"}
        return parts[0]._with({n: torch.cat([p.tensors()[n] for p in parts]) for n in names})

    def _with(self, tensors: dict[str, Tensor]) -> "Quantized":
        changes: dict[str, Any] = dict(tensors)
        return replace(self, **changes)


Weight = Tensor | Quantized


def split_nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)


def join_nibbles(codes: Tensor) -> Tensor:
    return codes[..., ::2] | codes[..., 1::2] << 4


def quantize(weight: Tensor, element: Element, dtype: torch.dtype) -> Quantized:
    """Round a matrix with no calibration data: FP8 by rows, and integers in groups of 32."""
    # A piece at a time, so that the float32 copies stay small and in the processor's cache.
    pieces = weight.split(max(2**17 // weight.shape[1], 1))
    rounded = _to_fp8 if element == "fp8" else _to_integers
    return Quantized.stack([rounded(piece.float(), element, dtype) for piece in pieces])


def _to_fp8(weight: Tensor, element: Element, dtype: torch.dtype) -> Quantized:
    largest = torch.finfo(torch.float8_e4m3fn).max
    scales = (weight.abs().amax(dim=1, keepdim=True) / largest).clamp(min=1e-30)
    codes = (weight / scales).clamp(-largest, largest).to(torch.float8_e4m3fn).view(torch.uint8)
    return Quantized(element, codes, scales, weight.shape[1], dtype)


def _to_integers(weight: Tensor, element: Element, dtype: torch.dtype) -> Quantized:
    inputs, group, middle = weight.shape[1], 32, 2 ** (ELEMENT_BITS[element] - 1)
    groups: Tensor = functional.pad(weight, (0, -inputs % group)).unflatten(1, (-1, group))
    low, high = groups.aminmax(dim=2, keepdim=True)
    # There is one more negative level than positive, so the scale's sign gives it to the extreme.
    extremes = torch.where(high > -low, high, low)

    def levels(scales: Tensor) -> Tensor:
        return groups.div(scales).nan_to_num_().round_().clamp_(-middle, middle - 1)

    tried = torch.stack([extremes / -level for level in _EXTREME_LEVELS[element]])
    tried = tried.to(_SCALE_TYPES[element])
    errors = [levels(s).mul_(s).sub_(groups).norm(dim=2, keepdim=True) for s in tried.float()]
    scales = tried.gather(0, torch.stack(errors).min(dim=0, keepdim=True).indices)[0]
    codes = levels(scales.float()).add_(middle).to(torch.uint8).flatten(1)[:, :inputs]
    codes = join_nibbles(codes) if element == "int4" else codes
    return Quantized(element, codes, scales[..., 0], group, dtype)
