"""Adapters' products by the C++ kernel, `src/low_rank.cpp`."""

import torch
from torch import Tensor

from ..low_rank import Bank, LowRankProduct
from .backend import _DTYPES, CpuBackend, _dense


class CpuProduct(LowRankProduct):
    can_capture = True

    def __init__(self, backend: CpuBackend) -> None:
        self._call, self.name = backend._call, backend.name

    def group(self, slot_of_row: Tensor, slots: int) -> Tensor:
        return slot_of_row  # the kernel sorts them itself

    def add(self, base: Tensor, x: Tensor, bank: Bank, groups: Tensor) -> Tensor:
        rows, inputs, outputs = x.shape[0], bank.shrink.shape[-1], bank.expand.shape[-1]
        return self._call(
            "add_low_rank",
            rows,
            outputs,
            _dense(base, torch.float32, rows, outputs),
            _dense(x, torch.float32, rows, inputs),
            _dense(groups, torch.int32, rows),
            *(bank.shrink, bank.expand, bank.ranks, bank.starts),
            *(_DTYPES[bank.shrink.dtype], *bank.shrink.shape, outputs),
            0,
        )
