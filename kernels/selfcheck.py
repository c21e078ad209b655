"""The start-up comparison of a backend with the reference, at a model's own shapes.

Each trial runs twice on the same values: on the backend, and on the reference, on the host and in
float32. It goes through the backend's interface alone, so any layout of weights or KV will do.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..checkpoint.config import ExpertsConfig, ModelConfig, ModelShape
from ..checkpoint.hybrid import HybridConfig
from ..checkpoint.latent import LatentConfig
from ..checkpoint.layer_caches import Attended
from ..checkpoint.mixture import MixtureConfig
from .backend import FP8, UNSCALED, Activation, Backend, Experts, KvScales, SamplingBatch
from .forms import Form
from .hybrid_choice import hybrid_trials
from .latent_choice import latent_trials
from .mixture import Clamp, Routing
from .quantized import Weight
from .reference import ReferenceBackend
from .scattered import scattered_batch

# Of a row's length. Rounding stays several times below these, and a wrong index lands near one.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
# Where a backend may round activations to 8 bits, or round a key the other way.
_EIGHT_BIT_TOLERANCE = 0.1
_KV_SCALES = KvScales(key=0.3, value=0.005)  # a few values in a hundred are then out of range
# The first context spans several tiles of keys, and is long enough for decode to split it.
_CONTEXTS = 139, 35, 1
_WINDOW = 50
_EXPERT_WIDTH = 64  # whole experts would take minutes to fill and to run on the host

Results = Iterator[tuple[str, Tensor]]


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
    forms: tuple[Form, ...] = ()  # of its quantised matrices
    fp8_kv: bool = False
    sinks: bool = False
    rotary_dim: int | None = None  # if only so much of a head turns

    @classmethod
    def of(cls, config: ModelConfig) -> "KernelUses":
        uses = cls(config, config.hidden_act, config.head_norms, config.experts)
        # Only the configs of lineages that have these name them.
        sinks, rotary_dim = getattr(config, "sinks", False), getattr(config, "rotary_dim", None)
        return replace(uses, sinks=sinks, rotary_dim=rotary_dim)


def check_kernels(
    backend: Backend[Any], uses: KernelUses, dtype: torch.dtype, block_size: int
) -> None:
    """Raise `MismatchError` for the first kernel that is wrong. It also compiles them all."""
    reference = ReferenceBackend(torch.device("cpu"))
    both = _Trials(backend, uses, dtype, dtype), _Trials(reference, uses, dtype, torch.float32)

    def agree(runs: Iterable[Results], tolerance: float) -> None:
        for (kernel, actual), (_, expected) in zip(*runs, strict=True):
            compare(kernel, actual, expected, tolerance)

    usual = _TOLERANCE[dtype]
    agree((each.run() for each in both), usual)
    tolerance = _EIGHT_BIT_TOLERANCE if uses.fp8_kv else usual
    if isinstance(uses.shape, LatentConfig):
        agree([each.latent(block_size, uses.shape) for each in both], tolerance)
    else:
        for sizes in kv_head_sizes(uses.shape):
            agree([each.paged(block_size, *sizes) for each in both], tolerance)
    for form in uses.forms:
        tolerance = usual if dtype == torch.float32 else _EIGHT_BIT_TOLERANCE
        agree((each.quantized(form) for each in both), tolerance)


def kv_head_sizes(shape: ModelShape) -> list[tuple[int, int]]:
    """Their number and size, for each size that a layer has."""
    layers = (layer for layer in shape.layer_caches() if isinstance(layer, Attended))
    counts = {layer.dim: math.gcd(layer.heads, shape.num_key_value_heads) for layer in layers}
    return [(count, dim) for dim, count in counts.items()]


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

    def run(self) -> Results:
        yield from self._rowwise()
        if self._uses.experts:
            yield from self._experts(self._uses.experts)
        if isinstance(self._config, HybridConfig) and (sizes := self._config.recurrence):
            yield from hybrid_trials(self._ops, sizes, self._activations, self._floats)
        yield "sample", self._sample()

    def quantized(self, form: Form) -> Results:
        ops, hidden, inner = self._ops, self._config.hidden_size, self._config.intermediate_size
        # Not every number of outputs takes the same path.
        for rows, outputs, inputs in (1, 256, hidden), (5, 200, inner), (70, 256, hidden):
            weight = self._matrix(outputs, inputs, form)
            matrix = ops.pack(weight, self._values(outputs) if rows > 1 else None)
            yield f"linear on {form}", ops.linear(self._activations(rows, inputs), matrix)
        yield f"embed on {form}", self._embedded(weight)
        if self._uses.experts:
            yield from self._experts(self._uses.experts, form)

    def _rowwise(self) -> Results:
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
        other = self._activations(3, hidden)
        yield "add", ops.add(x, other, self._activations(3, 1))
        yield "gate_by", ops.gate_by(x, other, self._uses.activation)
        yield "squared_relu", ops.squared_relu(x)
        yield "norm_span", ops.norm_span(x, gains[: hidden // 2], 1, eps)
        if self._uses.head_norms:
            normed, dim = config.num_attention_heads + config.num_key_value_heads, config.head_dim
            qkv = self._activations(3, (normed + config.num_key_value_heads) * dim)
            yield "norm_heads", ops.norm_heads(qkv, self._floats(normed, dim), eps)

    def _experts(self, config: ExpertsConfig, form: Form | None = None) -> Results:
        m = MixtureConfig.of(config)
        ops, hidden, count = self._ops, m.latent_size or self._config.hidden_size, config.count
        first = _EXPERT_WIDTH if m.activation else 2 * _EXPERT_WIDTH
        gate_up, down = (
            ops.pack_experts(self._matrix(*shape, form) for _ in range(count))
            for shape in [(first, hidden), (hidden, _EXPERT_WIDTH)]
        )
        correction = self._floats(count) / 4 if m.corrected else None
        routing = Routing.of(m, correction, self._device)
        activation, clamp = m.activation or self._uses.activation, m.clamp and Clamp(*m.clamp)
        experts = Experts(gate_up, down, m.per_token, m.renormalize, activation, routing, clamp)
        if m.biased:
            biases = self._floats(count, first), self._floats(count, hidden)
            experts = replace(experts, biases=biases)
        for rows in 3, 40 * count // config.per_token:  # a token or none for each expert, and many
            # Ranks, so that no two scores tie where the choice is made.
            ranks = torch.rand(rows, count, generator=self._generator).argsort()
            scores = self._embedded((ranks / -8).to(self._rounding).to(self._dtype))
            mixed = ops.mix_experts(self._activations(rows, hidden), scores, experts)
            yield f"mix_experts on {form}" if form else "mix_experts", mixed

    def paged(self, block_size: int, kv_heads: int, dim: int) -> Results:
        """Prompts; then their last tokens anew, beside a chunk and alone; then on copied blocks."""
        ops, heads, scale = self._ops, self._config.num_attention_heads, dim**-0.5
        angles = self._floats(max(_CONTEXTS), (self._uses.rotary_dim or dim) // 2)
        cos_sin = torch.cat([angles.cos(), angles.sin()], dim=-1)
        steps = {"prefill": _CONTEXTS, "a mixed batch": (7, 1, 1), "decode": (1, 1, 1)}
        batches = {}
        for name, new_tokens in steps.items():
            lengths = list(zip(_CONTEXTS, new_tokens, strict=True))
            batches[name], blocks = scattered_batch(lengths, block_size, device=self._device)
        shape = 2 * blocks, kv_heads, 2, 2, block_size, dim
        dtype, scales = (FP8, _KV_SCALES) if self._uses.fp8_kv else (self._dtype, UNSCALED)
        pool = torch.full(shape, math.nan, dtype=dtype, device=self._device)
        kv = pool[:, :, 1]

        def attend(kv: Tensor, window: int | None = None, softcap: float | None = None) -> Tensor:
            return ops.attention(queries, kv, batch, scale, window, softcap, scales)

        for name, batch in batches.items():
            qkv = self._activations(len(batch.slots), (heads + 2 * kv_heads) * dim)
            queries = ops.rotate_and_store(qkv, cos_sin, kv, batch, scales)
            yield f"rotary in {name}", queries
            yield f"attention in {name}", attend(kv)
            yield f"a window in {name}", attend(kv, window=_WINDOW)
            if self._uses.softcap:  # low enough for these scores to reach
                yield f"a soft cap in {name}", attend(kv, softcap=1.5)
            if self._uses.sinks:  # high enough to take a good part of the softmax
                sinks = self._floats(heads) + 4
                sunk = ops.attention(queries, kv, batch, scale, _WINDOW, None, scales, sinks)
                yield f"sinks in {name}", sunk
        sources = torch.arange(blocks, device=self._device)
        ops.copy_blocks(pool, sources, sources + blocks)
        yield "copy_blocks", attend(kv[blocks:])

    def latent(self, block_size: int, config: LatentConfig) -> Results:
        dtype = FP8 if self._uses.fp8_kv else self._dtype
        return latent_trials(self._ops, config, block_size, dtype, self._values, self._activations)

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

    def _matrix(self, outputs: int, inputs: int, form: Form | None) -> Weight:
        if form is None:
            return self._values(outputs, inputs) / 16
        return form.random(outputs, inputs, self._dtype, self._generator)

    def _embedded(self, values: Weight) -> Tensor:
        """In whichever dtype the backend computes."""
        ids = torch.arange(values.shape[0], dtype=torch.int32, device=self._device)
        return self._ops.embed(self._ops.pack(values), ids)

    def _values(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._rounding).to(self._dtype)

    def _floats(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._device)
