"""Sizing and allocating the KV pool."""

import math
import mmap
from contextlib import suppress

import torch
from torch import Tensor

from ...common.errors import StartupError
from ...common.machine import usable_memory_bytes

_GIB = 2**30
_HOST_POOL_MAX_BYTES = 4 * _GIB
_PROCESS_BYTES = 600 * 2**20  # Python, torch and activations


def default_num_blocks(block_bytes: int, weight_bytes: int, memory_share: float) -> int:
    """Half of what the model leaves free, up to 4 GiB: a laptop has other things to do."""
    total = int(usable_memory_bytes() * memory_share)
    pool_bytes = min((total - weight_bytes - _PROCESS_BYTES) // 2, _HOST_POOL_MAX_BYTES)
    if pool_bytes < block_bytes:
        raise StartupError(
            f"no memory is left for KV: the weights take {weight_bytes / _GIB:.1f} GiB "
            f"of the {total / _GIB:.1f} GiB that this process may use"
        )
    return pool_bytes // block_bytes


def allocate_pool(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, flag: str = "--num-blocks"
) -> Tensor:
    """Zeroed. On the host, a page costs memory only once a block on it has been used."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    size = math.prod(shape) * dtype.itemsize
    if size > usable_memory_bytes():
        raise StartupError(
            f"{flag} asks for {size / _GIB:.1f} GiB, "
            f"but this process may use {usable_memory_bytes() / _GIB:.1f} GiB"
        )
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # a kernel built without them
            pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)
