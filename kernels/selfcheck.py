"""The start-up comparison of a backend with the reference, at a model's own shapes.

Each trial runs twice on the same values: on the backend, and on the reference, on the host and in
float32. It goes through the backend's interface alone, so any layout of weights or KV will do.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..checkpoint.config import ExpertsConfig, ModelConfig, ModelShape
from .backend import Activation, Backend, Experts, SamplingBatch
from .reference import ReferenceBackend
from .scattered import scattered_batch

# Of a row's length. Rounding stays several times below these, and a wrong index lands near one.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
# The first context spans several tiles of keys, and is long enough for decode to split it.
_CONTEXTS = 139, 35, 1
_WINDOW = 50
_EXPERT_WIDTH = 64  # whole experts would take minutes to fill and to run on the host


class MismatchError(Exception):
    """A fast path computed something else than the plain one."""


@dataclass(frozen=True)
class KernelUses:
    """What one model asks of the kernels."""

    shape: ModelShape
    activation: Activation = "silu"
    head_norms: bool = False
    experts: ExpertsConfig | None = None
    softcap: bool = False

    @classmethod
    def of(cls, config: ModelConfig) -> "KernelUses":
        return cls(config, config.hidden_act, config.head_norms, config.experts)


def check_kernels(
    backend: Backend[Any], uses: KernelUses, dtype: torch.dtype, block_size: int
) -> None:
    """Raise `MismatchError` for the first kernel that is wrong. It also compiles them all."""
    ours = _Trials(backend, uses, dtype, dtype).run(block_size)
    reference = ReferenceBackend(torch.device("cpu"))
    theirs = _Trials(reference, uses, dtype, torch.float32).run(block_size)
    for (kernel, actual), (_, expected) in zip(ours, theirs, strict=True):
        compare(kernel, actual, expected, _TOLERANCE[dtype])


def compare(what: str, actual: Tensor, expected: Tensor, tolerance: float) -> None:
    """Row by row, so that one wrong token cannot hide among right ones. NaN never passes."""
    actual, expected = actual.cpu(), expected.cpu()
    if not expected.is_floating_point():
        if not torch.equal(actual, expected):
            raise MismatchError(f"{what} gave {actual.tolist()}, not {expected.tolist()}")
        return
    distances = (actual.float() - expected.float()).norm(dim=-1)
    error = float((distances / expected.float().norm(dim=-1).clamp(min=1e-12)).max())
    if not error <= tolerance:
        raise MismatchError(f"{what} is off by {error:.2g}, where {tolerance} is allowed")


class _Trials:
    def __init__(
        self, backend: Backend[Any], uses: KernelUses, rounding: torch.dtype, dtype: torch.dtype
    ) -> None:
        self._ops, self._device = backend, backend.device
        self._uses, self._config = uses, uses.shape
        self._rounding, self._dtype = rounding, dtype
        self._generator = torch.Generator().manual_seed(0)

    def run(self, block_size: int) -> Iterator[tuple[str, Tensor]]:
        yield from self._rowwise()
        yield from self._paged(block_size)
        if self._uses.experts:
            yield from self._experts(self._uses.experts)
        yield "sample", self._sample()

    def _rowwise(self) -> Iterator[tuple[str, Tensor]]:
        ops, config = self._ops, self._config
        hidden, inner, eps = config.hidden_size, config.intermediate_size, 1e-6
        for rows, inputs in (1, hidden), (5, inner), (40, hidden):
            # More outputs would only repeat the same tiles.
            matrix = ops.pack(self._values(200, inputs), self._values(200))
            yield "linear", ops.linear(self._activations(rows, inputs), matrix)
            # Whole panels, which a CPU compresses, and an outlier that is large enough to show.
            weight = self._values(256, inputs)
            weight[3, 5] = 2 ** round(math.log2(8 * math.sqrt(inputs)))
            matrix = ops.pack(weight)
            yield "linear with an outlier", ops.linear(self._activations(rows, inputs), matrix)
        yield "embed", self._embedded(weight)
        x, gains = self._activations(3, hidden), self._floats(1, hidden)[0]
        yield "rms_norm", ops.rms_norm(x, gains, eps)
        yield "rms_norm with a residual", ops.rms_norm(x, gains, eps, self._activations(3, hidden))
        yield "rms_norm's residual", x
        gates = self._activations(3, 2 * inner)
        yield "gated_activation", ops.gated_activation(gates, self._uses.activation)
        yield "scale", ops.scale(self._activations(3, hidden), 0.3)
        if self._uses.head_norms:
            normed, dim = config.num_attention_heads + config.num_key_value_heads, config.head_dim
            qkv = self._activations(3, (normed + config.num_key_value_heads) * dim)
            yield "norm_heads", ops.norm_heads(qkv, self._floats(normed, dim), eps)

    def _experts(self, config: ExpertsConfig) -> Iterator[tuple[str, Tensor]]:
        ops, hidden, count = self._ops, self._config.hidden_size, config.count
        gate_up, down = (
            ops.pack_experts(self._values(count, *shape) / 16)
            for shape in [(2 * _EXPERT_WIDTH, hidden), (hidden, _EXPERT_WIDTH)]
        )
        activation = self._uses.activation
        experts = Experts(gate_up, down, config.per_token, config.renormalize, activation)
        for rows in 3, 40 * count // config.per_token:  # a token or none for each expert, and many
            # Ranks, so that no two scores tie where the choice is made.
            ranks = torch.rand(rows, count, generator=self._generator).argsort()
            scores = self._embedded((ranks / -8).to(self._rounding).to(self._dtype))
            yield "mix_experts", ops.mix_experts(self._activations(rows, hidden), scores, experts)

    def _paged(self, block_size: int) -> Iterator[tuple[str, Tensor]]:
        """Prompts; then their last tokens anew, beside a chunk and alone; then on copied blocks."""
        ops, config = self._ops, self._config
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        dim, scale = config.head_dim, config.head_dim**-0.5
        angles = self._floats(max(_CONTEXTS), dim // 2)
        cos_sin = torch.cat([angles.cos(), angles.sin()], dim=-1)
        steps = {"prefill": _CONTEXTS, "a mixed batch": (7, 1, 1), "decode": (1, 1, 1)}
        batches = {}
        for name, new_tokens in steps.items():
            lengths = list(zip(_CONTEXTS, new_tokens, strict=True))
            batches[name], blocks = scattered_batch(lengths, block_size, device=self._device)
        shape = 2 * blocks, kv_heads, 2, 2, block_size, dim
        pool = torch.full(shape, math.nan, dtype=self._dtype, device=self._device)
        kv = pool[:, :, 1]
        for name, batch in batches.items():
            qkv = self._activations(len(batch.slots), (heads + 2 * kv_heads) * dim)
            queries = ops.rotate_and_store(qkv, cos_sin, kv, batch)
            yield f"rotary in {name}", queries
            yield f"attention in {name}", ops.attention(queries, kv, batch, scale)
            yield f"a window in {name}", ops.attention(queries, kv, batch, scale, _WINDOW)
            if self._uses.softcap:  # low enough for these scores to reach
                yield f"a soft cap in {name}", ops.attention(queries, kv, batch, scale, None, 1.5)
        sources = torch.arange(blocks, device=self._device)
        ops.copy_blocks(pool, sources, sources + blocks)
        yield "copy_blocks", ops.attention(queries, kv[blocks:], batch, scale)

    def _sample(self) -> Tensor:
        def column(*values: float) -> Tensor:
            return torch.tensor(values, device=self._device)

        draws = SamplingBatch(
            temperature=column(0, 0.7, 2.0),
            top_k=column(0, 0, 20).int(),
            top_p=column(1, 1, 0.5),
            min_p=column(0, 0, 0.01),
            keys=column(1, 2**62 + 12345, 2**40 + 99),
            any_random=True,
            any_filtered=True,
        )
        return self._ops.sample(self._floats(3, self._config.vocab_size), draws)

    def _activations(self, rows: int, width: int) -> Tensor:
        return self._embedded(self._values(rows, width))

    def _embedded(self, values: Tensor) -> Tensor:
        """In whichever dtype the backend computes."""
        ids = torch.arange(len(values), dtype=torch.int32, device=self._device)
        return self._ops.embed(self._ops.pack(values), ids)

    def _values(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._rounding).to(self._dtype)

    def _floats(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._device)
