"""Which GPU an engine takes, and how much of its memory is left for the KV pool."""

import gc
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from ...common.errors import StartupError
from ...kernels.device import bind_thread
from ...models.model import Model
from ...protocol.generation import Sampling
from ...scheduling.settings import SchedulerSettings
from ...scheduling.step import Chunk, SampleRequest, Step
from ..settings import EngineSettings
from .lora import Adapters
from .memory import allocate_pool
from .runner import Runner

log = logging.getLogger(__name__)

_GIB = 2**30
_UNSEEN_BYTES = _GIB  # what PyTorch does not count: the CUDA context, loaded code, NIXL


def choose_device(settings: EngineSettings) -> tuple[torch.device, float]:
    """The device, made current, and the fraction of a GPU's memory that this node may use.

    Nodes of one machine take its GPUs in turn. Those that land on the same one split it evenly.
    """
    name, count = settings.device, 0 if settings.device == "cpu" else _usable_gpus(settings.device)
    if name == "cpu" or (name == "auto" and not count):
        return torch.device("cpu"), 1.0
    if not (match := re.fullmatch(r"auto|cuda(?::([0-9]+))?", name)):
        raise StartupError(f"--device {name} is not supported; use auto, cpu, cuda or cuda:N")
    if int(match[1] or 0) >= count:
        raise StartupError(f"--device {name}: torch {torch.__version__} sees {count} GPUs")
    gpus = [int(match[1])] if match[1] else range(count)
    turn = settings.node_index % len(gpus)
    sharers = len(range(turn, settings.node_count, len(gpus)))
    device = torch.device("cuda", gpus[turn])
    bind_thread(device)
    return device, settings.gpu_memory_utilization / sharers


def _usable_gpus(name: str) -> int:
    """torch counts them through NVML, which also answers where CUDA itself cannot start."""
    if (count := torch.cuda.device_count()) and not torch.cuda.is_available():
        try:
            torch.cuda.init()  # the one call that raises the cause
        except RuntimeError as error:
            cause = " ".join(str(error).split())
            raise StartupError(
                f"--device {name}: this machine has a GPU, but torch {torch.__version__} cannot "
                f"use it; --device cpu does without. {cause}"
            ) from None
    return count


@dataclass(frozen=True)
class MemoryBudget:
    """In bytes. It counts this process's own use, so nodes that start together do not interfere."""

    total: int
    free: int  # with the weights loaded
    fraction: float
    weights: int
    working: int  # activations, graphs and sampling at their largest

    def num_blocks(self, block_bytes: int) -> int:
        overhead = self.working + _UNSEEN_BYTES
        allowed = int(self.total * self.fraction) - self.weights - overhead
        pool = min(allowed, self.free - overhead)
        numbers = (
            f"this node may use {self.fraction:.0%} of the GPU's {self.total / _GIB:.1f} GiB; "
            f"the weights take {self.weights / _GIB:.1f}, steps need {overhead / _GIB:.1f}, "
            f"and {self.free / _GIB:.1f} are free"
        )
        if pool < block_bytes:
            raise StartupError(
                f"no memory is left for KV: {numbers}. Raise --gpu-memory-utilization, "
                "or lower --max-num-batched-tokens or --max-num-seqs"
            )
        if pool < allowed:
            log.warning("The KV pool is smaller than asked, as other processes use this GPU")
        log.info("%.1f GiB are left for KV: %s", pool / _GIB, numbers)
        return pool // block_bytes


def measure_memory(
    model: Model,
    limits: SchedulerSettings,
    fraction: float,
    capture: bool,
    adapters: Adapters | None,
    drafter: Model | None = None,
) -> MemoryBudget:
    """Rehearse on a small pool. The graphs hold its address, so they are captured again later."""
    device = model.backend.device
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    weights = torch.cuda.memory_reserved(device)
    rehearse(model, limits, capture, adapters, drafter)
    working = torch.cuda.max_memory_reserved(device) - weights
    gc.collect()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return MemoryBudget(total, free, fraction, weights, working)


def rehearse(
    model: Model,
    limits: SchedulerSettings,
    capture: bool,
    adapters: Adapters | None = None,
    drafter: Model | None = None,
) -> None:
    """Run the step that needs most memory: every token, and a costly draw for each sequence."""
    sequences = min(limits.max_num_seqs, limits.max_num_batched_tokens)
    length, longer = divmod(limits.max_num_batched_tokens, sequences)
    lengths = [min(length + (i < longer), limits.max_model_len - 1) for i in range(sequences)]
    sampling = Sampling(max_tokens=1, seed=0, top_p=0.9, repetition_penalty=1.1, logprobs=20)
    draw = SampleRequest(sampling, choice=0, position=0, history=[0], prompt_len=1)
    # All in one block, since the result does not matter.
    chunks = [Chunk(i, 0, [0] * n, [0] * limits.blocks_for(n), draw) for i, n in enumerate(lengths)]
    chunks[0].adapter = adapters.example if adapters else ""
    blocks, slots = max(limits.blocks_for(max(lengths)), 6), min(limits.state_slots, 6)
    limits = replace(limits, num_blocks=blocks, state_slots=slots)
    shape = model.kv_shape(limits.arena_pages, limits.block_size)
    pool = allocate_pool(shape, model.kv_dtype, model.backend.device)
    runner = Runner(model, pool, limits, capture, adapters=adapters, drafter=drafter)
    read = [chunk for chunk in chunks if chunk.end <= limits.drafter_context]
    runner.launch(Step(chunks, num_tokens=sum(lengths), drafter=read)).result()


@contextmanager
def room_for(what: str, device: torch.device) -> Iterator[None]:
    """Turn running out of GPU memory into one line with the numbers."""
    try:
        yield
    except torch.OutOfMemoryError:
        free, total = torch.cuda.mem_get_info(device)
        raise StartupError(
            f"{device} has no room for {what}: of its {total / _GIB:.1f} GiB, this node holds "
            f"{torch.cuda.memory_reserved(device) / _GIB:.1f} and {free / _GIB:.1f} are free"
        ) from None
