"""The all-reduces of small steps, as one kernel of torch's that reads the other GPUs' memory.

Ranks must choose alike, so every verdict here is that of the least lucky one.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor
from torch.distributed import _symmetric_memory as symmetric

from ...kernels.gpu.graphs import CudaRecorder
from ...kernels.gpu.race import MARGIN, device_seconds

log = logging.getLogger(__name__)

_SIZES = [2**power for power in range(12, 21)]  # in values: from one token's to a few hundred's
_ALIGNMENT = 8  # in values. The kernel wants the term and the buffer aligned alike
_MEETING = timedelta(seconds=60)  # torch 2.13's last barrier keeps its own limit of five minutes


@dataclass(frozen=True)
class SmallSums:
    """The kernel leaves its barriers as it found them, so a graph may replay it."""

    buffer: Tensor  # which the others read; as long as the largest sum that it is faster for
    group_name: str

    def takes(self, own: Tensor) -> bool:
        """Only by what all ranks' terms have in common."""
        size, fits = own.numel(), own.dtype == self.buffer.dtype
        return fits and 0 < size <= len(self.buffer) and size % _ALIGNMENT == 0

    def __call__(self, own: Tensor) -> Tensor:
        """Each rank adds in the same order, so all get the same bits."""
        if not own.is_contiguous() or own.storage_offset() % _ALIGNMENT:
            own = own.clone(memory_format=torch.contiguous_format)
        shared, ops = self.buffer[: own.numel()].view_as(own), torch.ops.symm_mem
        total: Tensor = ops.one_shot_all_reduce_copy(shared, own, "sum", self.group_name)
        return total


def faster_small_sums(
    group: Any, device: torch.device, dtype: torch.dtype, in_graphs: bool
) -> SmallSums | None:
    """For GPUs of one machine. Every rank of `group` calls it, and all or none get None."""
    try:
        return _Trial(group, device, dtype).run(in_graphs)
    except _Failed as cause:
        log.warning("Symmetric memory failed, so NCCL does every sum. %s", cause)
        return None


class _Failed(Exception):
    """Raised on every rank at the same point."""


class _Trial:
    def __init__(self, group: Any, device: torch.device, dtype: torch.dtype) -> None:
        self._group, self._device, self._dtype = group, device, dtype
        self._random = torch.Generator().manual_seed(group.rank())

    def run(self, in_graphs: bool) -> SmallSums | None:
        # The kernel's barrier spins on a peer's memory, with atomics that PCIe may lack.
        if not self._everywhere(self._has_nvlink()):
            log.info("Symmetric memory goes unused, as NVLink does not join all of these GPUs")
            return None
        with self._together():
            buffer = symmetric.empty(_SIZES[-1], dtype=self._dtype, device=self._device)
        with self._together(), _waiting_at_most(_MEETING, self._group.get_group_store()):
            symmetric.rendezvous(buffer, self._group)
        best = self._race(buffer)
        if best and in_graphs:
            own = torch.zeros_like(best.buffer)
            with self._together():
                replay = CudaRecorder(self._device)(partial(best, own))
            for _ in range(2):  # the second finds what the first has left
                self._check(replay, own)
        return best

    def _has_nvlink(self) -> bool:
        own = torch.tensor([self._device.index], device=self._device)
        gpus = [torch.empty_like(own) for _ in range(self._group.size())]
        distributed.all_gather(gpus, own, group=self._group)
        with self._together():
            links = _nvlinks()[int(own)]
        return all(links[int(gpu)] for gpu in gpus if gpu != own)

    def _race(self, buffer: Tensor) -> SmallSums | None:
        """Every rank reads every term, so past some size NCCL wins."""
        best, times = None, []
        for size in _SIZES:
            sums, own = SmallSums(buffer[:size], self._group.group_name), buffer.new_zeros(size)
            paths = partial(sums, own), partial(distributed.all_reduce, own, group=self._group)
            self._check(paths[0], own)
            new, old = (device_seconds(path, self._device, repeats=20) for path in paths)
            times.append(f"{size}: {new * 1e6:.1f} against {old * 1e6:.1f}")
            if not self._everywhere(new < MARGIN * old):
                break
            best = sums
        log.info(
            "Symmetric memory is faster up to %d values. Microseconds against NCCL's, for %s",
            *(len(best.buffer) if best else 0, "; ".join(times)),
        )
        return best

    def _check(self, add_up: Callable[[], Tensor], own: Tensor) -> None:
        """With small whole numbers, whose sum is exact in any order."""
        own.copy_(torch.randint(-3, 4, own.shape, generator=self._random))
        distributed.all_reduce(expected := own.clone(), group=self._group)
        with self._together():
            if not torch.equal(add_up(), expected):
                raise ValueError(f"its sum of {len(own)} values is not NCCL's")

    def _everywhere(self, holds: bool) -> bool:
        verdict = torch.tensor(int(holds), device=self._device)
        distributed.all_reduce(verdict, distributed.ReduceOp.MIN, group=self._group)
        return bool(verdict)

    @contextmanager
    def _together(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # torch does not promise these calls from release to release
            self._everywhere(False)
            raise _Failed(f"{type(error).__name__}: {error}") from error
        if not self._everywhere(True):
            raise _Failed("Another rank has the cause")


def _nvlinks() -> list[list[int]]:
    """How many join each two of the visible GPUs, directly or through a switch."""
    internal: Any = torch._C
    detect = internal._distributed_c10d._detect_dma_connectivity
    return list(detect(internal._autograd.DeviceType.CUDA, "nvlink").matrix)


@contextmanager
def _waiting_at_most(limit: timedelta, store: Any) -> Iterator[None]:
    """Ranks meet through the store. One that fails there would keep the others for hours."""
    usual = store.timeout
    store.set_timeout(limit)
    try:
        yield
    finally:
        store.set_timeout(usual)
