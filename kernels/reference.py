"""Plain PyTorch kernels: slow, obvious, and what every other backend is tested against."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from . import sampling
from .backend import FP8, UNSCALED, Activation, Backend, Batch, Experts, KvScales, SamplingBatch
from .quantized import Quantized, Weight


class PlainMatrix(NamedTuple):
    weight: Weight  # of experts: [expert, outputs, inputs], or one's rows after another's
    bias: Tensor | None
    orders: Tensor | None = None  # of experts whose inputs are reordered: [expert, inputs]

    def values(self, rows: slice | Tensor = slice(None)) -> Tensor:
        if isinstance(self.weight, Quantized):
            return self.weight.rows(rows).dequantize().to(self.weight.dtype)
        return self.weight[rows]

    def expert(self, index: int, count: int) -> Tensor:
        if not isinstance(self.weight, Quantized):
            return self.weight[index]
        size, order = (
            self.weight.shape[0] // count,
            None if self.orders is None else self.orders[index],
        )
        own = self._replace(weight=replace(self.weight, order=order))
        return own.values(slice(index * size, (index + 1) * size))


class ReferenceBackend(Backend[PlainMatrix]):
    name = "reference"

    def pack(self, weight: Weight, bias: Tensor | None = None) -> PlainMatrix:
        return PlainMatrix(weight.to(self.device), None if bias is None else bias.to(self.device))

    def embed(self, table: PlainMatrix, token_ids: Tensor) -> Tensor:
        if isinstance(table.weight, Quantized):
            return table.values(token_ids)
        return functional.embedding(token_ids, table.weight)

    def linear(self, x: Tensor, matrix: PlainMatrix) -> Tensor:
        return functional.linear(x, matrix.values(), matrix.bias)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, add: Tensor | None = None) -> Tensor:
        if add is not None:
            x += add
        wide = x.float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)

    def norm_heads(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        heads, rest = x.tensor_split([weight.numel()], dim=1)
        normed = self.rms_norm(heads.unflatten(1, weight.shape), weight, eps)
        return torch.cat([normed.flatten(1), rest], dim=1)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def pack_experts(self, weights: Iterable[Weight]) -> PlainMatrix:
        each: list[Any] = [weight.to(self.device) for weight in weights]
        if not isinstance(each[0], Quantized):
            return PlainMatrix(torch.stack(each), None)
        orders = None if each[0].order is None else torch.stack([one.order for one in each])
        return PlainMatrix(Quantized.stack(each), None, orders)

    def mix_experts(self, x: Tensor, scores: Tensor, experts: Experts[PlainMatrix]) -> Tensor:
        def product(x: Tensor, matrix: PlainMatrix, biases: Tensor | None, expert: int) -> Tensor:
            bias = None if biases is None else biases[expert].to(x.dtype)
            return functional.linear(x, matrix.expert(expert, len(held)), bias)

        shares, chosen = experts.routing.choose(scores, experts.per_token, experts.renormalize)
        out, held = torch.zeros_like(x, dtype=torch.float32), experts.held or range(scores.shape[1])
        for expert in (held.index(each) for each in chosen.unique().tolist() if each in held):
            rows, choices = torch.where(chosen == held[expert])
            gates, clamp = (
                product(x[rows], experts.gate_up, experts.biases[0], expert),
                experts.clamp,
            )
            gated = clamp(gates) if clamp else self.mlp_activation(gates, experts.activation)
            output = product(gated, experts.down, experts.biases[1], expert)
            out[rows] += output * shares[rows, choices, None]
        return out.to(x.dtype)

    def gated_activation(self, x: Tensor, activation: Activation) -> Tensor:
        gate, up = x.chunk(2, dim=-1)
        return self.gate_by(up, gate, activation)

    def gate_by(self, x: Tensor, gates: Tensor, activation: Activation, start: int = 0) -> Tensor:
        x = x.narrow(-1, start, gates.shape[-1])
        if activation == "silu":
            return functional.silu(gates) * x
        return functional.gelu(gates, approximate="tanh") * x

    def squared_relu(self, x: Tensor) -> Tensor:
        return x.relu().square()

    def add(self, x: Tensor, y: Tensor, gates: Tensor | None = None) -> Tensor:
        return x + y if gates is None else x.addcmul(y, gates.sigmoid())

    def norm_span(self, x: Tensor, weight: Tensor, start: int, eps: float) -> Tensor:
        before, span, after = x.tensor_split([start, start + len(weight)], dim=1)
        return torch.cat([before, self.rms_norm(span.contiguous(), weight, eps), after], dim=1)

    def rotate_and_store(
        self, qkv: Tensor, cos_sin: Tensor, kv: Tensor, batch: Batch, kv_scales: KvScales = UNSCALED
    ) -> Tensor:
        _, kv_heads, _, block_size, dim = kv.shape
        heads = qkv.unflatten(-1, (-1, dim))  # [token, head, dim]
        cos, sin = cos_sin[batch.positions, None].chunk(2, dim=-1)
        half, query_heads = cos.shape[-1], heads.shape[1] - 2 * kv_heads
        turning, values = heads.float().tensor_split([query_heads + kv_heads], dim=1)
        first, second, rest = turning.tensor_split([half, 2 * half], dim=-1)
        rotated = torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)
        queries, keys = rotated.tensor_split([query_heads], dim=1)
        keys_values = torch.stack([keys * (1 / kv_scales.key), values * (1 / kv_scales.value)], 2)
        if kv.dtype == FP8:
            largest = torch.finfo(FP8).max
            keys_values = keys_values.nan_to_num(largest).clamp(-largest, largest)
        stored = batch.slots >= 0
        slots = batch.slots[stored]
        kv[slots // block_size, :, :, slots % block_size] = keys_values[stored].to(kv.dtype)
        return queries.flatten(1).to(qkv.dtype).contiguous()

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
        block_size, dim = kv.shape[-2:]
        out = torch.zeros_like(queries)
        for (start, end), context, first_block in zip(
            pairwise(batch.query_starts.tolist()),
            batch.context_lens.tolist(),
            batch.table_starts.tolist(),
            strict=True,
        ):
            blocks = batch.block_table[first_block : first_block + -(-context // block_size)]
            # [block, head, k|v, token, dim] -> [k|v, head, context, dim]
            keys, values = kv[blocks].permute(2, 1, 0, 3, 4).flatten(2, 3)[:, :, :context].float()
            positions = torch.arange(context, device=self.device)
            distance = positions[context - (end - start) :, None] - positions
            visible = (distance >= 0) & (distance < (window or context))
            own = queries[start:end].unflatten(-1, (-1, dim)).transpose(0, 1).float()
            attended = attend(own, keys, values, visible, scale * kv_scales.key, softcap, sinks)
            out[start:end] = attended.transpose(0, 1).flatten(1) * kv_scales.value
        return out

    def sample(self, logits: Tensor, draws: SamplingBatch) -> Tensor:
        return sampling.sample(logits, draws)


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Tensor,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Over [head, token, dim], where several query heads may share a head of keys and values."""
    if not softcap and sinks is None:
        return functional.scaled_dot_product_attention(
            queries[None], keys[None], values[None], visible, scale=scale, enable_gqa=True
        )[0]
    grouped = queries.unflatten(0, (len(keys), -1))
    scores = grouped @ keys[:, None].mT * scale
    scores = (softcap * torch.tanh(scores / softcap) if softcap else scores).where(
        visible, -torch.inf
    )
    attended = (scores.softmax(-1) @ values[:, None]).flatten(0, 1)
    if sinks is None:
        return attended
    return attended * (scores.logsumexp(-1).flatten(0, 1) - sinks[:, None]).sigmoid()[..., None]
