"""Adapters' products on a GPU, through torch's own. No shape depends on a step's adapters."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..low_rank import Bank, LowRankProduct

# Up to these, a step is bound by reading weights and by launches, so arithmetic is cheap.
_FEW_ROWS = _FEW_RANKS = 512
_ALIGNMENT = 8  # values: `grouped_mm` wants rows that start at multiples of 16 bytes


class MaskedProduct(LowRankProduct):
    """cuBLAS takes each row through all the slots at once, with the other slots' ranks zeroed."""

    name = "masked"
    can_capture = True

    def group(self, slot_of_row: Tensor, slots: int) -> Tensor:
        """[row, 1, slot, 1]: whether the slot is another's."""
        others = slot_of_row[:, None] != torch.arange(slots, device=slot_of_row.device)
        return others[:, None, :, None]

    def add(self, base: Tensor, x: Tensor, bank: Bank, groups: Tensor) -> Tensor:
        narrow = functional.linear(x, bank.shrink.flatten(0, 2))
        narrow = narrow.unflatten(1, bank.shrink.shape[:3]).masked_fill_(groups, 0).flatten(2)
        expand = bank.expand.flatten(0, 1)
        for part, columns in enumerate(bank.columns):
            base[:, columns].addmm_(narrow[:, part], expand[:, columns])
        return base


class _Sorted(NamedTuple):
    others: Tensor  # for `MaskedProduct`
    order: Tensor  # rows by slot, then those without one, then a spare that `grouped_mm` wants
    ends: Tensor  # [slot] int32, in that order
    places: Tensor  # [row] in that order
    plain: Tensor  # [row, 1] whether it has no slot


class GroupedProduct(LowRankProduct):
    """torch's `grouped_mm`, where a masked product would waste too much."""

    name = "grouped"
    can_capture = True

    def __init__(self) -> None:
        self._masked = MaskedProduct()

    @staticmethod
    def serves(device: torch.device, dtype: torch.dtype) -> bool:
        """Elsewhere it loops over the groups, for which it must wait for the device."""
        if device.type == "cpu" or dtype != torch.bfloat16 or not hasattr(functional, "grouped_mm"):
            return False
        return torch.cuda.get_device_capability(device)[0] in (9, 10)

    def group(self, slot_of_row: Tensor, slots: int) -> _Sorted:
        plain = slot_of_row < 0
        keys = slot_of_row.masked_fill(plain, slots)
        order, each = keys.argsort(), torch.arange(slots, device=keys.device)
        ends = (keys <= each[:, None]).sum(1, dtype=torch.int32)
        others = self._masked.group(slot_of_row, slots)
        return _Sorted(others, functional.pad(order, (0, 1)), ends, order.argsort(), plain[:, None])

    def add(self, base: Tensor, x: Tensor, bank: Bank, groups: _Sorted) -> Tensor:
        _, slots, rank, inputs = bank.shrink.shape
        sizes = rank, inputs, *(columns.stop for columns in bank.columns)
        small = len(x) <= _FEW_ROWS and slots * rank <= _FEW_RANKS
        if small or any(size % _ALIGNMENT for size in sizes):
            return self._masked.add(base, x, bank, groups.others)
        ordered = x.index_select(0, groups.order)
        for shrink, columns in zip(bank.shrink, bank.columns, strict=True):
            narrow = functional.grouped_mm(ordered, shrink.mT, offs=groups.ends)
            term = functional.grouped_mm(narrow, bank.expand[:, :, columns], offs=groups.ends)
            # It leaves the rows past the last group unwritten.
            base[:, columns].add_(term.index_select(0, groups.places).masked_fill_(groups.plain, 0))
        return base
