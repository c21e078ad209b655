"""The Triton backend. The matrix products that cuBLAS can do stay with PyTorch."""

from typing import Any

import torch
import triton
from torch import Tensor

from ...common.errors import StartupError
from ..backend import UNSCALED, Activation, Batch, Experts, Forward, KvScales, SamplingBatch
from ..quantized import Quantized, Weight
from ..reference import PlainMatrix, ReferenceBackend
from . import dequantize, grouped, product, rowwise, sampling, scaled
from .attention import Chip, Scoring
from .decode import decode_attention
from .experts import mix_experts
from .graphs import BucketedSteps, CudaRecorder
from .prefill import prefill_attention

H100 = Chip(132, 227 * 1024)


class ScaledMatrix(PlainMatrix):
    """One that torch multiplies in FP8."""


class TritonBackend(ReferenceBackend):
    name = "triton"
    prefers_lone_tokens = True

    def __init__(self, device: torch.device, chip: Chip | None = None) -> None:
        super().__init__(device)
        self.chip = chip or _chip_of(device)
        self.groups_past: int | None = None  # tokens, for `grouped_mm`; tuning.py sets it

    def pack(self, weight: Weight, bias: Tensor | None = None) -> PlainMatrix:
        if not isinstance(weight, Quantized):
            return super().pack(weight, bias)
        dense = Quantized.stack([weight]).to(self.device)  # the kernels take no strides
        if fp8 := scaled.for_scaled_product(dense):
            return ScaledMatrix(*super().pack(fp8, bias))
        return super().pack(dense, bias)

    def embed(self, table: PlainMatrix, token_ids: Tensor) -> Tensor:
        if isinstance(table.weight, Quantized):
            return dequantize.embed(table.weight, token_ids)
        return super().embed(table, token_ids)

    def linear(self, x: Tensor, matrix: PlainMatrix) -> Tensor:
        if not isinstance(matrix.weight, Quantized):
            return super().linear(x, matrix)
        multiply = scaled.linear if isinstance(matrix, ScaledMatrix) else product.linear
        return multiply(x.contiguous(), matrix.weight, matrix.bias)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, add: Tensor | None = None) -> Tensor:
        return rowwise.rms_norm(x, weight, eps, add)

    def norm_heads(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rowwise.norm_heads(x, weight, eps)

    def mix_experts(self, x: Tensor, scores: Tensor, experts: Experts[PlainMatrix]) -> Tensor:
        is_large = self.groups_past is not None and len(x) > self.groups_past
        return mix_experts(x, scores, experts, is_large and grouped.suits(experts))

    def gated_activation(self, x: Tensor, activation: Activation) -> Tensor:
        return rowwise.gated_activation(x, activation)

    def rotate_and_store(
        self, qkv: Tensor, cos_sin: Tensor, kv: Tensor, batch: Batch, kv_scales: KvScales = UNSCALED
    ) -> Tensor:
        return rowwise.rotate_and_store(qkv, cos_sin, kv, batch, kv_scales)

    def attention(
        self,
        queries: Tensor,
        kv: Tensor,
        batch: Batch,
        scale: float,
        window: int | None = None,
        softcap: float | None = None,
        kv_scales: KvScales = UNSCALED,
        sinks: Tensor | None = None,
    ) -> Tensor:
        scoring = Scoring(scale * kv_scales.key, window, softcap, kv_scales.value, sinks)
        if batch.max_query_len > 1:
            out = self._prefill(queries, kv, batch, scoring)
        else:
            out = torch.empty_like(queries)
        # A lone prompt, or any batch of equal chunks, has no row for the decode kernel.
        equal = len(queries) == len(batch.context_lens) * batch.max_query_len
        if batch.max_query_len == 1 or not equal:
            decode_attention(out, queries, kv, batch, scoring, self.chip.processors)
        return out

    def _prefill(self, queries: Tensor, kv: Tensor, batch: Batch, scoring: Scoring) -> Tensor:
        """Attention whose rows are undefined for sequences with one new token."""
        out = torch.empty_like(queries)
        prefill_attention(out, queries, kv, batch, scoring, self.chip)
        return out

    def sample(self, logits: Tensor, draws: SamplingBatch) -> Tensor:
        return sampling.sample(logits, draws)

    def copy_blocks(self, pool: Tensor, sources: Tensor, targets: Tensor) -> None:
        rowwise.copy_blocks(pool, sources, targets)

    def capture(self, forward: Forward, largest: Batch) -> Forward:
        if self.device.type != "cpu":
            return BucketedSteps(forward, largest, CudaRecorder(self.device))
        return BucketedSteps(forward, largest, record=lambda step: step)


def _chip_of(device: torch.device) -> Chip:
    if device.type != "cpu":
        gpu: Any = torch.cuda.get_device_properties(device)
        return Chip(gpu.multi_processor_count, gpu.shared_memory_per_block_optin)
    if not triton.knobs.runtime.interpret:
        raise StartupError("the Triton kernels need an NVIDIA GPU, or TRITON_INTERPRET=1")
    return Chip(1, H100.shared_bytes)  # the interpreter runs one program at a time
