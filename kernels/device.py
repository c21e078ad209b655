"""Moving data between host and device without making the host wait for the device's queue.

On a CPU each of these does the plain thing, so that callers need no second path.
"""

import logging
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

log = logging.getLogger(__name__)


def bind_thread(device: torch.device) -> None:
    """A thread starts on the first GPU, where CUDA calls would run, or at least take memory."""
    if device.type != "cpu":
        torch.cuda.set_device(device)


def pinned(host: Tensor, device: torch.device) -> Tensor:
    """A copy that `device` can read while the host goes on.

    PyTorch keeps such buffers, and hands one out again only after the device has read it.
    """
    return host.pin_memory() if device.type != "cpu" else host


def pin_in_place(host: Tensor, device: torch.device, owner: object) -> None:
    """For as long as `owner` lives. `pinned` would round gigabytes up to a power of two."""
    if device.type == "cpu" or not host.nbytes:
        return
    cuda: Any = torch.cuda.cudart()
    # A failure stays its thread's last error, which that thread's next launch would raise.
    with ThreadPoolExecutor(1, "pinning", bind_thread, (device,)) as thread:
        error = int(thread.submit(cuda.cudaHostRegister, host.data_ptr(), host.nbytes, 0).result())
    if error:
        gib = host.nbytes / 2**30
        log.warning("%.1f GiB cannot be pinned (CUDA error %d), so copies are slower", gib, error)
    else:
        weakref.finalize(owner, lambda: cuda.cudaHostUnregister(host.data_ptr())).atexit = False


def upload(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A list or an array. `torch.tensor(values, device=device)` would wait for all queued work."""
    return pinned(torch.as_tensor(values, dtype=dtype), device).to(device, non_blocking=True)


class Mark:
    """A point in the work that this thread has queued for a device."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._made_at = device, time.perf_counter()
        self._event = None
        if device.type != "cpu":
            # Blocking, so that a waiting thread sleeps rather than spins.
            self._event = torch.cuda.Event(enable_timing=True, blocking=True)
            self._event.record(torch.cuda.current_stream(device))

    def wait(self) -> None:
        if self._event is not None:
            bind_thread(self._device)
            self._event.synchronize()

    def seconds_since(self, earlier: "Mark") -> float:
        """By the device's clock. The device must have passed this mark."""
        if self._event is None or earlier._event is None:
            return self._made_at - earlier._made_at
        return float(earlier._event.elapsed_time(self._event)) / 1000


class SideStream:
    """A queue beside the one that steps run on. Neither waits for the other."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type != "cpu" else None

    def current(self) -> AbstractContextManager[None]:
        bind_thread(self._device)
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)
