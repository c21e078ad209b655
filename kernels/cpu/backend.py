"""The backend whose kernels are C++. Each method checks its tensors and describes one call."""

import logging
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..backend import (
    FP8,
    UNSCALED,
    Activation,
    Backend,
    Batch,
    Experts,
    Forward,
    KvScales,
    SamplingBatch,
)
from ..quantized import Quantized, Weight
from .capture import NotReplayableError, Recording, Replay
from .library import Argument, Call, Library, words
from .memory import HugePages
from .quantized import pack_quantized

log = logging.getLogger(__name__)

# The enums of kernels.h.
_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, FP8: 3}
_ACTIVATIONS = {"silu": 1, "gelu_tanh": 2, "relu2": 0}

_CACHED_BYTES = 2**18  # they fit a core's own cache


class PackedMatrix(NamedTuple):
    """`Matrix` in kernels.h."""

    panels: Tensor
    bias: Tensor | None
    dtype: int
    outputs: int
    inputs: int
    outliers: Tensor | None = None
    outlier_starts: Tensor | None = None
    lowest_exponent: int = 0
    quantization: Tensor | None = None
    steps: Tensor | None = None


class CpuBackend(Backend[PackedMatrix]):
    activations = torch.float32
    kv_layout = "k[dim,token] v[token,dim], rows interleaved in pairs if bfloat16"

    def __init__(
        self, instruction_set: str, library_path: str, threads: int, fixed_point: bool = False
    ) -> None:
        """With `fixed_point`, bfloat16 is multiplied as integers where that is faster."""
        super().__init__(torch.device("cpu"))
        self.name = f"cpu-{instruction_set}"
        self.library = Library(library_path, threads)
        self._memory = HugePages()
        # With narrow vectors, expanding weights takes longer than reading them whole.
        self._compresses = instruction_set != "portable"
        self.fixed_point = fixed_point and self.library.prefers_fixed_point

    def pack(self, weight: Weight, bias: Tensor | None = None) -> PackedMatrix:
        (outputs, inputs), dtype = weight.shape, weight.dtype
        width, streams = self.library.panel_width, self.library.matrix_streams
        padding = 0, -inputs % (2 * streams), 0, -outputs % width
        if bias is not None:
            bias = functional.pad(bias.float(), padding[2:])
        if isinstance(weight, Quantized):
            codes, form = pack_quantized(weight, self.library, self._memory)
            return PackedMatrix(codes, bias, _DTYPES[dtype], outputs, inputs, quantization=form)
        weight = functional.pad(weight, padding) if any(padding) else weight.contiguous()
        # [panel, column, round, stream, pair]; a pair of bfloat16 stays together, as one word.
        split = weight.view(len(weight) // width, width, -1, streams, 2)
        if dtype == torch.bfloat16:
            split = split.view(torch.int32)
        panels = split.permute(3, 0, 2, 4, 1)
        length, gap = panels[0].numel(), self.library.stream_gap_bytes // panels.itemsize
        compresses = self._compresses and dtype == torch.bfloat16
        # Huge pages also for a passing copy: small ones take longer to fault in than to fill.
        memory = HugePages() if compresses else self._memory
        packed = memory.zeros((streams, length + gap), panels.dtype)
        # Each stream takes a little of every cache line, so go a few panels at a time.
        count = max(_CACHED_BYTES // split[0].nbytes, 1)
        places = packed[:, :length].view(panels.shape)
        for place, some in zip(places.split(count, 1), panels.split(count, 1), strict=True):
            place.copy_(some)
        plain = PackedMatrix(packed, bias, _DTYPES[dtype], outputs, inputs)
        if self.fixed_point and dtype == torch.bfloat16:
            plain = plain._replace(steps=self._steps(plain, len(split)))
        return self._compressed(plain, len(split)) if compresses else plain

    def _steps(self, plain: PackedMatrix, panels: int) -> Tensor | None:
        """Each output's unit in fixed point. A matrix with an absurd weight stays with floats."""
        steps = torch.empty(panels * self.library.panel_width, dtype=torch.float32)
        self.library.run_once(Call("measure_steps", panels, (steps, *plain)))
        return steps if steps.isfinite().all() else None

    def _compressed(self, plain: PackedMatrix, panels: int) -> PackedMatrix:
        """The same weights in 12 bits each, as matrix.h describes, if few are outliers."""
        bits = plain.panels.view(torch.int16).flatten()
        sample = bits[:: len(bits) // 2**16 | 1]
        exponents = (sample >> 7 & 255).bincount(minlength=256)
        lowest = int(exponents.unfold(0, 16, 1).sum(dim=1).argmax())
        room = self._memory.zeros(plain.panels.shape, plain.panels.dtype)
        most = len(bits) // 256
        outliers = torch.empty(most + 1, dtype=torch.int64)
        starts = torch.empty(panels + 1, dtype=torch.int64)
        arguments = room, outliers, starts, most, lowest, *plain
        self.library.run_once(Call("compress", panels, arguments))
        if (count := int(starts[-1])) > most:
            return plain._replace(panels=room.copy_(plain.panels))
        return plain._replace(
            panels=self._memory.shrink(room, len(room) * 3 // 4),
            outliers=self._kept(outliers[: count + 1]),
            outlier_starts=self._kept(starts),
            lowest_exponent=lowest,
        )

    def _kept(self, tensor: Tensor) -> Tensor:
        return self._memory.zeros(tensor.shape, tensor.dtype).copy_(tensor)

    def embed(self, table: PackedMatrix, token_ids: Tensor) -> Tensor:
        rows = token_ids.numel()
        return self._call("embed", rows, table.inputs, _dense(token_ids, torch.int32, rows), *table)

    def linear(self, x: Tensor, matrix: PackedMatrix) -> Tensor:
        rows = x.shape[0]
        x = _dense(x, torch.float32, rows, matrix.inputs)
        return self._call("linear", rows, matrix.outputs, x, *matrix, 0)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, add: Tensor | None = None) -> Tensor:
        rows, width = x.shape
        x, weight = _dense(x, torch.float32, rows, width), _dense(weight, torch.float32, width)
        add = None if add is None else _dense(add, torch.float32, rows, width)
        return self._call("rms_norm", rows, width, x, add, weight, width, float(eps))

    def norm_heads(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        (rows, width), (heads, dim) = x.shape, weight.shape
        x = _dense(x, torch.float32, rows, max(width, heads * dim))
        weight = _dense(weight, torch.float32, heads, dim)
        return self._call("norm_heads", rows, width, x, weight, width, heads, dim, float(eps))

    def scale(self, x: Tensor, factor: float) -> Tensor:
        rows, width = x.shape
        x = _dense(x, torch.float32, rows, width)
        return self._call("scale", rows, width, x, width, float(factor))

    def keep(self, x: Tensor, buffer: Tensor) -> None:
        rows, width = x.shape
        into = _floats(buffer[:rows], rows, width)
        call = Call("scale", rows, (into, _floats(x, rows, width), width, 1.0))
        recording = Recording.current.get()
        (recording.calls.append if recording else self.library.run_once)(call)

    def norm_span(self, x: Tensor, weight: Tensor, start: int, eps: float) -> Tensor:
        (rows, width), span = x.shape, weight.numel()
        x = _dense(x, torch.float32, rows, max(width, start + span))
        weight = _dense(weight, torch.float32, span)
        return self._call("norm_span", rows, width, x, weight, width, start, span, float(eps))

    def add(self, x: Tensor, y: Tensor, gates: Tensor | None = None) -> Tensor:
        rows, width = x.shape
        x, y = _floats(x, rows, width), _floats(y, rows, width)
        return self._call("add", rows, width, x, y, _optional(gates, rows, 1), width)

    def gate_by(self, x: Tensor, gates: Tensor, activation: Activation, start: int = 0) -> Tensor:
        (rows, width), stride = gates.shape, x.shape[1]
        x, gates = _floats(x, rows, max(stride, start + width)), _floats(gates, rows, width)
        sizes = width, stride, start
        return self._call("gate_by", rows, width, x, gates, *sizes, _ACTIVATIONS[activation])

    def squared_relu(self, x: Tensor) -> Tensor:
        rows, width = x.shape
        return self._call("squared_relu", rows, width, _floats(x, rows, width), width)

    def pack_experts(self, weights: Iterable[Weight]) -> PackedMatrix:
        """In place of panels, the result has an array of `Matrix`, one for each expert."""
        each = [self.pack(weight) for weight in weights]
        table = torch.tensor([words(matrix) for matrix in each])
        vars(table)["keeps_alive"] = each
        return each[0]._replace(panels=table)

    def mix_experts(self, x: Tensor, scores: Tensor, experts: Experts[PackedMatrix]) -> Tensor:
        (rows, count), width = scores.shape, experts.down.outputs
        routing, held = experts.routing, experts.held or range(count)
        if len(held) != len(experts.down.panels) or held.stop > count:
            raise ValueError(f"{count} scores do not fit {len(experts.down.panels)} experts")
        return self._call(
            "mix_experts",
            rows,
            width,
            _dense(x, torch.float32, rows, width),
            _dense(scores, torch.float32, rows, count),
            experts.gate_up.panels,
            experts.down.panels,
            _optional(experts.biases[0], len(held), experts.gate_up.outputs),
            _optional(experts.biases[1], len(held), width),
            count,
            held.start,
            len(held),
            experts.per_token,
            int(experts.renormalize),
            _ACTIVATIONS[experts.activation],
            *map(float, experts.clamp or (0, 0)),
            int(routing.sigmoid),
            _optional(routing.correction, count),
            routing.groups,
            routing.kept_groups,
            _optional(routing.gains, count),
        )

    def gated_activation(self, x: Tensor, activation: Activation) -> Tensor:
        rows, width = x.shape[0], x.shape[1] // 2
        x = _dense(x, torch.float32, rows, 2 * width)
        return self._call("gated_activation", rows, width, x, width, _ACTIVATIONS[activation])

    def rotate_and_store(
        self, qkv: Tensor, cos_sin: Tensor, kv: Tensor, batch: Batch, kv_scales: KvScales = UNSCALED
    ) -> Tensor:
        rows, kv_heads, dim = qkv.shape[0], kv.shape[1], kv.shape[-1]
        heads = max(qkv.shape[1] // dim - 2 * kv_heads, 1)
        turned = min(cos_sin.shape[1] // 2 * 2, dim)
        return self._call(
            "rotate_and_store",
            rows,
            heads * dim,
            _dense(qkv, torch.float32, rows, (heads + 2 * kv_heads) * dim),
            heads,
            _dense(cos_sin, torch.float32, cos_sin.shape[0], turned),
            cos_sin.shape[0],
            turned,
            _dense(batch.positions, torch.int32, rows),
            _dense(batch.slots, torch.int32, rows),
            *_kv_layer(kv, kv_scales),
        )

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
        rows, kv_heads, dim = queries.shape[0], kv.shape[1], kv.shape[-1]
        heads = queries.shape[1] // (kv_heads * dim) * kv_heads
        sequences, blocks = batch.context_lens.numel(), batch.block_table.numel()
        return self._call(
            "attention",
            rows,
            heads * dim,
            _dense(queries, torch.float32, rows, heads * dim),
            heads,
            _dense(batch.query_starts, torch.int32, sequences + 1),
            _dense(batch.context_lens, torch.int32, sequences),
            _dense(batch.table_starts, torch.int32, sequences),
            _dense(batch.block_table, torch.int32, blocks),
            blocks,
            float(scale),
            window,
            float(softcap or 0),
            _optional(sinks, heads),
            int(self.fixed_point),
            *_kv_layer(kv, kv_scales),
            sequences=sequences,
        )

    def read_kv(self, kv: Tensor, blocks: Tensor) -> Tensor:
        (block_size, dim), panels = kv.shape[-2:], kv[blocks].flatten(3).float()
        if kv.dtype == torch.bfloat16:
            for panel, columns in zip(panels.unbind(2), (block_size, dim), strict=True):
                pairs = panel[..., : panel.shape[-1] // (2 * columns) * 2 * columns]
                pairs.copy_(pairs.unflatten(2, (-1, columns, 2)).mT.flatten(2).clone())
        keys = panels[:, :, 0].unflatten(2, (dim, block_size)).mT
        values = panels[:, :, 1].unflatten(2, (block_size, dim))
        return torch.stack([keys, values]).transpose(1, 2).flatten(2, 3)

    def sample(self, logits: Tensor, draws: SamplingBatch) -> Tensor:
        rows, vocab = logits.shape
        tokens = torch.empty(rows, dtype=torch.int32)
        temperature = top_k = top_p = min_p = keys = None
        if draws.any_random:
            temperature = _dense(draws.temperature.contiguous(), torch.float32, rows)
            keys = _dense(draws.keys.contiguous(), torch.int64, rows)
            if draws.any_filtered:
                top_k = _dense(draws.top_k.contiguous(), torch.int32, rows)
                top_p = _dense(draws.top_p.contiguous(), torch.float32, rows)
                min_p = _dense(draws.min_p.contiguous(), torch.float32, rows)
        logits = _dense(logits.contiguous(), torch.float32, rows, vocab)
        arguments = tokens, logits, vocab, temperature, top_k, top_p, min_p, keys
        self.library.run_once(Call("sample", rows, arguments))
        return tokens

    def capture(self, forward: Forward, largest: Batch) -> Forward:
        try:
            return Replay(self.library, self._memory, forward, largest)
        except NotReplayableError as error:
            log.warning("Steps run one kernel at a time, which is slower: %s", error)
            return forward

    def _call(
        self, kernel: str, rows: int, width: int, *arguments: Argument, sequences: int = 0
    ) -> Tensor:
        """Run or record a kernel whose output is `rows` by `width`."""
        if recording := Recording.current.get():
            return recording.add(kernel, rows, width, arguments)
        out = torch.empty(rows, width, dtype=torch.float32)
        self.library.run_once(Call(kernel, rows, (out, *arguments)), sequences)
        return out


def _dense(tensor: Tensor, dtype: torch.dtype, *shape: int) -> Tensor:
    """A kernel sees only an address, so anything else that it assumes is checked here."""
    if tensor.dtype != dtype or tensor.shape != shape or not tensor.is_contiguous():
        raise ValueError(
            f"expected contiguous {dtype} of shape {shape}, but got {tensor.dtype} "
            f"of shape {tuple(tensor.shape)} with strides {tensor.stride()}"
        )
    return tensor


def _floats(tensor: Tensor, *shape: int) -> Tensor:
    return _dense(tensor, torch.float32, *shape)


def _optional(tensor: Tensor | None, *shape: int) -> Tensor | None:
    return None if tensor is None else _floats(tensor, *shape)


def _kv_layer(kv: Tensor, scales: KvScales) -> tuple[Argument, ...]:
    """`KvLayer` in kernels.h."""
    (blocks, heads, _, block_size, dim), strides = kv.shape, kv.stride()
    if dim % 2 or strides[-1] != 1 or (block_size > 1 and strides[-2] != dim):
        raise ValueError("each block's keys and values must be contiguous, with an even head size")
    return kv, _DTYPES[kv.dtype], blocks, heads, block_size, dim, *strides[:3], *map(float, scales)
