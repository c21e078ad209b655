"""Memory in huge pages. A step reads every weight, and with small pages keeps missing the TLB."""

import contextlib
import math
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

_HUGE_PAGE_BYTES = 2 << 20
_REGION_BYTES = 64 << 20
_ALIGNMENT_BYTES = 4096


class HugePages:
    """Hands out tensors from large mappings, so that small ones share a page too.

    A page takes up memory once it is written, and a mapping goes when its last tensor does.
    """

    def __init__(self) -> None:
        self._region: mmap.mmap | None = None
        self._offset = self._last_address = 0

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        count = math.prod(shape)
        size = _aligned(count * dtype.itemsize)
        if self._region is None or self._offset + size > len(self._region):
            self._region, self._offset = _map(max(size, _REGION_BYTES))
        tensor = torch.frombuffer(self._region, dtype=dtype, count=count, offset=self._offset)
        self._offset, self._last_address = self._offset + size, tensor.data_ptr()
        return tensor.view(*shape)

    def shrink(self, tensor: Tensor, rows: int) -> Tensor:
        """Its first rows. The others, which must not have been written, are handed out again."""
        if tensor.data_ptr() == self._last_address:
            self._offset -= _aligned(tensor.nbytes) - _aligned(tensor[:rows].nbytes)
        return tensor[:rows]


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES


def _map(size: int) -> tuple[mmap.mmap, int]:
    """A mapping, and the offset from which it has `size` bytes that begin at a huge page."""
    region = mmap.mmap(-1, size + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # Linux may be built without them
            region.madvise(mmap.MADV_HUGEPAGE)
    return region, -torch.frombuffer(region, dtype=torch.uint8).data_ptr() % _HUGE_PAGE_BYTES
