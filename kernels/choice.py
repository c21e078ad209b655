"""Which kernels a process runs."""

import logging
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch

from ..common.errors import StartupError
from .backend import Backend
from .cpu.backend import CpuBackend
from .cpu.library import fastest_instruction_set, runnable_libraries
from .reference import ReferenceBackend
from .selfcheck import KernelUses

log = logging.getLogger(__name__)

_NOT_BUILT = "the C++ kernels were not built; install a C++17 compiler, then install batonkv again"


def choose_backend(name: str, device: torch.device, threads: int) -> Backend[Any]:
    """The backend called `name`, or with "auto" the fastest that this machine has.

    "cpu" takes the best instruction set; a name such as "cpu-avx2" forces one.
    """
    if name == "auto":
        name = _fastest(device)
    if name == "reference":
        torch.set_num_threads(threads)
        return ReferenceBackend(device)
    if name.partition("-")[0] == "cpu":
        return _cpu_backend(name, device, threads)
    if name in ("triton", "flash-attn"):
        return _gpu_backend(name, device, threads)
    raise StartupError(
        f"there is no backend {name!r}; choose auto, cpu, triton, flash-attn or reference"
    )


def checked_backend(
    name: str, device: torch.device, threads: int, check: Callable[[Backend[Any]], None]
) -> tuple[Backend[Any], list[str]]:
    """That backend, or the next plainer one that passes `check`; and those that failed it."""
    backend, failed = choose_backend(name, device, threads), []
    while backend.name != "reference":
        try:
            check(backend)
            break
        except Exception as error:  # a kernel that does not compile or launch has failed too
            plainer = "triton" if backend.name == "flash-attn" else "reference"
            log.error(
                "SELF-CHECK FAILED for the %s kernels, so the slower %s ones run instead. %s: %s",
                *(backend.name, plainer, type(error).__name__, error),
            )
            failed.append(backend.name)
        backend = choose_backend(plainer, device, threads)
    return backend, failed


def tune_backend(
    backend: Backend[Any], uses: KernelUses, dtype: torch.dtype, block_size: int, ranks: int
) -> None:
    if backend.device.type != "cpu" and backend.name != "reference":
        from .gpu.backend import TritonBackend
        from .gpu.tuning import tune

        assert isinstance(backend, TritonBackend)
        tune(backend, uses, dtype, block_size, ranks)
        torch.cuda.empty_cache()


def _fastest(device: torch.device) -> str:
    if device.type != "cpu":
        if not find_spec("triton"):
            log.warning("Running the slow reference kernels, because Triton is not installed")
            return "reference"
        from .gpu.flash import find_flash_attention

        generation, _ = torch.cuda.get_device_capability(device)
        return "flash-attn" if find_flash_attention(generation) else "triton"
    if not runnable_libraries():
        log.warning("Running the slow reference kernels, because %s", _NOT_BUILT)
        return "reference"
    return "cpu"


def _cpu_backend(name: str, device: torch.device, threads: int) -> CpuBackend:
    libraries = runnable_libraries()
    if device.type != "cpu":
        raise StartupError(f"the {name} backend cannot run on the device {device}")
    if not libraries:
        raise StartupError(_NOT_BUILT)
    instruction_set = name.partition("-")[2] or fastest_instruction_set()
    if instruction_set not in libraries:
        choices = ", ".join(f"cpu-{runnable}" for runnable in libraries)
        raise StartupError(f"this machine cannot run the backend {name!r}; it has {choices}")
    # The kernels have their own threads, and torch's would spin on the same cores.
    torch.set_num_threads(1)
    return CpuBackend(instruction_set, libraries[instruction_set], threads, fixed_point=True)


def _gpu_backend(name: str, device: torch.device, threads: int) -> Backend[Any]:
    if not find_spec("triton"):
        raise StartupError(f"the {name} backend needs Triton, which is not installed")
    from .gpu.backend import TritonBackend
    from .gpu.flash import FlashBackend

    torch.set_num_threads(min(threads, 4))  # the host only unpacks weights
    return TritonBackend(device) if name == "triton" else FlashBackend(device)
