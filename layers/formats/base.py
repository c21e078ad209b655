"""What every format has in common: a matrix's tensors, checked as they are taken."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ...checkpoint.schemes import Scheme
from ...common.errors import StartupError
from ...kernels.quantized import Quantized, join_nibbles, split_nibbles

FLOATS = torch.float32, torch.bfloat16, torch.float16
_SCALES = *FLOATS, torch.float8_e4m3fn, torch.float8_e8m0fnu


@dataclass(frozen=True)
class WeightFormat(ABC):
    """One stored matrix. A subclass knows where its tensors are, and how they are packed."""

    # The names that each tensor may have, by its role. Every format has "codes" and "scales".
    NAMES: ClassVar[dict[str, list[str]]]
    TRANSPOSED: ClassVar[bool] = False  # the model's class holds it as [inputs, outputs]

    tensors: Mapping[str, Tensor]  # the checkpoint's, by their stored names
    weight: str  # the name that it would have unquantised
    scheme: Scheme
    expert: int | None = None  # its place, if the tensors hold all of a layer's experts

    @classmethod
    def names(cls, weight: str, role: str) -> list[str]:
        module = weight.rpartition(".")[0]
        return [name.format(weight=weight, module=module) for name in cls.NAMES[role]]

    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """What its tensors imply, for a caller that cannot know it from the config."""

    @abstractmethod
    def read(self, outputs: int, inputs: int, dtype: torch.dtype) -> Quantized: ...

    def stored_names(self) -> list[str]:
        return [self._name(role) for role in self.NAMES if self._has(role)]

    def _name(self, role: str) -> str:
        names = self.names(self.weight, role)
        return next((name for name in names if name in self.tensors), names[0])

    def _has(self, role: str) -> bool:
        return self._name(role) in self.tensors

    def _refusal(self, role: str, problem: str) -> StartupError:
        return StartupError(f"tensor {self._name(role)} {problem}")

    def _stored(self, role: str) -> Tensor:
        if not self._has(role):
            raise StartupError(f"the checkpoint lacks the tensor {self._name(role)}")
        return self.tensors[self._name(role)]

    def _stored_sizes(self, role: str, least: int = 2) -> list[int]:
        if len(sizes := list(self._stored(role).shape)) < least:
            raise self._refusal(role, f"has shape {sizes}, which is not a matrix's")
        return sizes

    def _take(self, role: str, dtypes: Collection[torch.dtype], *shape: int) -> Tensor:
        """Axes of size one may be missing or extra, as writers differ in them."""
        tensor = self._stored(role)
        experts = [] if self.expert is None else self._stored_sizes("codes")[:1]
        meant = [*experts, *shape]
        if [size for size in tensor.shape if size != 1] != [size for size in meant if size != 1]:
            problem = f"has shape {list(tensor.shape)}, but {self.scheme} means {meant}"
            raise self._refusal(role, problem)
        if tensor.dtype not in dtypes:
            raise self._refusal(role, f"is {tensor.dtype}, which does not fit {self.scheme}")
        return tensor.reshape(meant)[... if self.expert is None else self.expert]

    def _group(self, inputs: int) -> int:
        return min(self.scheme.group or inputs, inputs)

    def _grid(self, outputs: int, inputs: int) -> tuple[int, int]:
        """The shape of its scales."""
        return -(-outputs // (self.scheme.rows or outputs)), -(-inputs // self._group(inputs))

    def _for_each_row(self, grid: Tensor, outputs: int) -> Tensor:
        rows = self.scheme.rows or outputs
        return grid if rows == 1 else grid[torch.arange(outputs) // rows]

    def _scales(self, *shape: int, role: str = "scales") -> Tensor:
        scales = self._take(role, (*_SCALES, torch.uint8), *shape)
        if scales.dtype == torch.uint8:  # the bits of a type that the writer's torch lacked
            is_e4m3 = self.scheme.scales == "e4m3"
            scales = scales.view(torch.float8_e4m3fn if is_e4m3 else torch.float8_e8m0fnu)
        if not scales.float().isfinite().all():
            raise self._refusal(role, "has a value that is not finite")
        return scales

    def _row_scales(self, outputs: int, inputs: int) -> Tensor:
        """[outputs, groups], from one scale for each tensor, channel, group or block."""
        return self._for_each_row(self._scales(*self._grid(outputs, inputs)), outputs)

    def _float_codes(self, outputs: int, inputs: int) -> Tensor:
        if self.scheme.element == "fp8":
            return self._take("codes", [torch.float8_e4m3fn], outputs, inputs).view(torch.uint8)
        return self._take("codes", [torch.uint8], outputs, self._code_bytes(inputs))

    def _code_bytes(self, inputs: int) -> int:
        if inputs * self.scheme.bits % 8:
            raise self._refusal("codes", f"has {inputs} inputs, and four bits need an even number")
        return inputs * self.scheme.bits // 8

    def _unsigned(self, signed: Tensor) -> Tensor:
        return signed.view(torch.uint8).add(1 << self.scheme.bits - 1)  # it wraps

    def _unpacked(self, words: Tensor) -> Tensor:
        """One byte for each of the values in the rows of `words`, lowest bits first."""
        packed = as_bytes(words)
        return split_nibbles(packed) if self.scheme.bits == 4 else packed

    def _packed(self, codes: Tensor) -> Tensor:
        return join_nibbles(codes) if self.scheme.bits == 4 else codes

    def _in_order_of_groups(self, codes: Tensor, inputs: int) -> tuple[Tensor, Tensor | None]:
        """Its columns, moved so that each group's are neighbours, and the inputs that they take."""
        if not self._has("groups") and not self.scheme.reordered:
            return codes, None
        groups = self._take("groups", [torch.int32, torch.int64], inputs).long()
        usual = torch.arange(inputs) // self._group(inputs)
        if not self.scheme.reordered and (groups.equal(usual) or groups.max() < 0):  # -1: unused
            return codes, None
        order = groups.argsort(stable=True)
        if not groups[order].equal(usual):
            raise self._refusal("groups", f"does not make groups of {self._group(inputs)}")
        return self._packed(self._unpacked(codes)[:, order]), order.int()


def as_bytes(words: Tensor) -> Tensor:
    return words.flatten().view(torch.uint8).view(len(words), -1)
