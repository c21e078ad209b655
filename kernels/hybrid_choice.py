"""A backend's kernels for recurrent hybrids, and their trials for the self-check."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..checkpoint.hybrid import Recurrence
from .backend import Backend
from .cpu.backend import CpuBackend
from .cpu.hybrid import CpuHybridKernels
from .hybrid import HybridKernels, RecurrentLayer
from .scattered import scattered_batch

# For each sequence of a step: its rows, the slot that it reads, and those that its last rows write.
_STEPS = {
    "prefill": [(37, -1, [0]), (2, -1, [2]), (1, -1, [1])],
    "a mixed batch": [(3, 2, [2, 3, 4]), (6, 0, [0]), (1, 1, [1])],
    "decode": [(1, 2, [2]), (1, 3, [3]), (1, 4, [4]), (1, 0, [5]), (1, 0, [1])],
}


def hybrid_kernels(backend: Backend[Any]) -> HybridKernels:
    if isinstance(backend, CpuBackend):
        return CpuHybridKernels(backend)
    if backend.name == "reference":
        return HybridKernels()
    from .gpu.hybrid import TritonHybridKernels  # only a GPU's install has Triton

    return TritonHybridKernels()


def hybrid_trials(
    backend: Backend[Any],
    r: Recurrence,
    activations: Callable[[int, int], Tensor],
    floats: Callable[..., Tensor],
) -> Iterator[tuple[str, Tensor]]:
    ops, device, channels = hybrid_kernels(backend), backend.device, sum(r.widths)
    layer = trial_layer(r, floats, device)
    states, tails = (
        torch.full((6, r.heads, 2, *shape), math.nan, device=device)[:, :, 1]
        for shape in r.cache().shapes
    )
    for name, sequences in _STEPS.items():
        batch, _ = scattered_batch([(rows, rows) for rows, _, _ in sequences], device=device)
        reads = [slot for _, slot, _ in sequences]
        writes = [each for rows, _, slots in sequences for each in ([-1] * rows + slots)[-rows:]]
        batch = replace(
            batch,
            state_reads=batch.slots.new_tensor(reads),
            state_writes=batch.slots.new_tensor(writes),
        )
        x = activations(len(writes), r.heads * (channels + r.widths[2]))
        yield f"the convolution in {name}", (mixed := ops.convolve(x, layer, tails, batch))
        scanned = ops.scan(mixed, activations(len(x), 2 * r.value_heads), layer, states, batch)
        yield f"the scan in {name}", scanned
        yield f"gated_norm in {name}", ops.gated_norm(scanned, x, layer)
    yield "the states", states.flatten(1)
    yield "the convolution's tails", tails.flatten(1)
    x = activations(3, 6 * 24)
    yield "without_gates", ops.without_gates(x, 2, 24)
    yield "gate_heads", ops.gate_heads(activations(3, 2 * 24), x, 2, 24)


def trial_layer(
    r: Recurrence, floats: Callable[..., Tensor], device: torch.device
) -> RecurrentLayer:
    channels = sum(r.widths)
    return RecurrentLayer(
        r,
        planar_columns([*r.widths, r.widths[2]], [r.values_a_key] * 2, r.heads).to(device),
        *(floats(r.heads, r.taps, channels), floats(r.heads, channels), floats(r.value_heads)),
        *(floats(r.value_heads).abs() / 8, floats(r.value_heads) / 8),
        *(floats(r.value_heads * r.value_dim), 1e-6),
    )


def planar_columns(in_x: list[int], in_rates: list[int], heads: int) -> Tensor:
    """`RecurrentLayer.columns` where all heads' first part comes before any one's second."""
    starts = [
        heads * sum(widths[:index]) + torch.arange(heads) * width
        for widths in (in_x, in_rates)
        for index, width in enumerate(widths)
    ]
    return torch.stack(starts, dim=1).int()
