"""The kernels of recurrent hybrids in C++, `src/hybrid.cpp`."""

import torch
from torch import Tensor

from ..backend import Batch
from ..hybrid import HybridKernels, RecurrentLayer
from .backend import CpuBackend, _dense
from .library import Argument


class CpuHybridKernels(HybridKernels):
    def __init__(self, backend: CpuBackend) -> None:
        self._call = backend._call

    def convolve(self, x: Tensor, layer: RecurrentLayer, tails: Tensor, batch: Batch) -> Tensor:
        r, rows, sequences = layer.sizes, len(x), len(batch.context_lens)
        slots = _slots(tails, (r.heads, *r.cache().shapes[1]), batch, rows)
        arguments = *_rows(x, rows), *_layer(layer), *slots
        width = r.heads * sum(r.widths)
        return self._call("convolve", rows, width, *arguments, sequences=sequences)

    def scan(
        self, mixed: Tensor, rates: Tensor, layer: RecurrentLayer, states: Tensor, batch: Batch
    ) -> Tensor:
        r, rows, sequences = layer.sizes, len(mixed), len(batch.context_lens)
        mixed = _dense(mixed, torch.float32, rows, r.heads * sum(r.widths))
        slots = _slots(states, (r.heads, *r.cache().shapes[0]), batch, rows)
        arguments = mixed, *_rows(rates, rows), *_layer(layer), *slots
        return self._call("scan", rows, len(layer.gains), *arguments, sequences=sequences)

    def gated_norm(self, scanned: Tensor, x: Tensor, layer: RecurrentLayer) -> Tensor:
        rows, width = len(x), len(layer.gains)
        scanned = _dense(scanned, torch.float32, rows, width)
        return self._call("gated_norm", rows, width, scanned, *_rows(x, rows), *_layer(layer))

    def without_gates(self, x: Tensor, heads: int, dim: int) -> Tensor:
        rows, width = x.shape
        return self._call(
            "without_gates", rows, width - heads * dim, 0, *_rows(x, rows), heads, dim
        )

    def gate_heads(self, attended: Tensor, x: Tensor, heads: int, dim: int) -> Tensor:
        rows, width = len(x), heads * dim
        attended = _dense(attended, torch.float32, rows, width)
        return self._call("gate_heads", rows, width, attended, *_rows(x, rows), heads, dim)


def _rows(x: Tensor, rows: int) -> tuple[Argument, ...]:
    """`Projected` in hybrid.h, and likewise below."""
    return _dense(x, torch.float32, rows, x.shape[1]), x.shape[1]


def _layer(layer: RecurrentLayer) -> tuple[Argument, ...]:
    r = layer.sizes
    sizes = int(r.delta_rule), r.heads, r.values_a_key, r.key_dim, r.value_dim, r.taps
    weights = (_dense(each, torch.float32, *each.shape) for each in layer[2:-1])
    return *sizes, _dense(layer.columns, torch.int32, r.heads, 6), *weights, float(layer.eps)


def _slots(slots: Tensor, shape: tuple[int, ...], batch: Batch, rows: int) -> tuple[Argument, ...]:
    assert batch.state_reads is not None and batch.state_writes is not None
    if slots.shape[1:] != shape:
        raise ValueError(f"expected slots of shape {shape}, but got {tuple(slots.shape[1:])}")
    sequences = len(batch.context_lens)
    return (
        _dense(slots[0, 0], torch.float32, *shape[1:]),
        *(len(slots), slots.stride(0), slots.stride(1)),
        _dense(batch.query_starts, torch.int32, sequences + 1),
        _dense(batch.state_reads, torch.int32, sequences),
        _dense(batch.state_writes, torch.int32, rows),
    )
