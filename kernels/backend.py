"""What the model needs from a set of kernels.

Activations are 2-D and contiguous, one row a token. A backend chooses their dtype: whatever `embed`
returns. One layer's `kv` is a strided view, [block, kv_head, k|v, token, dim], of the whole pool.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Generic, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from .images import ImageRows
from .mixture import Clamp, Routing
from .quantized import Weight

Activation = Literal["silu", "gelu_tanh"]
MlpActivation = Activation | Literal["relu2"]  # which has no gate
Matrix = TypeVar("Matrix")
FP8 = torch.float8_e4m3fn


class KvScales(NamedTuple):
    """One layer's keys and values are these times what the pool holds."""

    key: float = 1.0
    value: float = 1.0


UNSCALED = KvScales()


class GroupTables(NamedTuple):
    """A batch's tensors for each column of the layout but the first, then for recurrent states.

    Rows are as long as the largest batch needs.
    """

    slots: Tensor  # [column, tokens]
    context_lens: Tensor  # [column, sequences] less the tokens before the table's first block
    table_starts: Tensor  # [column, sequences]
    block_table: Tensor


@dataclass(frozen=True)
class Batch:
    """One step's tokens, sequence after sequence. Every tensor is int32, on the model's device."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens] block * block_size + offset; a negative slot stores nothing
    query_starts: Tensor  # [sequences + 1] each sequence's first row
    context_lens: Tensor  # [sequences] tokens to attend to, this step's included
    table_starts: Tensor  # [sequences] where each sequence's blocks begin in `block_table`
    block_table: Tensor  # [blocks]
    max_query_len: int
    max_context_len: int
    # The sum of `context_lens` over sequences with several new tokens, where it is known.
    prefill_context_tokens: int | None = None
    images: ImageRows | None = None  # a step with any is never a captured one
    groups: GroupTables | None = None
    # For recurrent layers, which must read a head's state before they write it.
    state_reads: Tensor | None = None  # [sequences] the slot before its first row; negative: zeros
    state_writes: Tensor | None = None  # [tokens] the slot for the state after it, unless negative

    def of_column(self, column: int) -> "Batch":
        """As the layers of that column see it. `positions` stay, and the maxima still hold."""
        assert self.groups
        tokens, sequences, row = len(self.slots), len(self.context_lens), column - 1
        return replace(
            self,
            slots=self.groups.slots[row, :tokens],
            context_lens=self.groups.context_lens[row, :sequences],
            table_starts=self.groups.table_starts[row, :sequences],
            block_table=self.groups.block_table,
        )

    def of_state(self) -> "Batch":
        assert self.groups
        reads = self.groups.table_starts[-1, : len(self.context_lens)]
        return replace(
            self, state_reads=reads, state_writes=self.groups.slots[-1, : len(self.slots)]
        )


@dataclass(frozen=True)
class SamplingBatch:
    """How to pick one token from each row of logits."""

    temperature: Tensor  # [rows] float32; 0 takes the best token
    top_k: Tensor  # [rows] int32; 0 keeps every token
    top_p: Tensor  # [rows] float32
    min_p: Tensor  # [rows] float32
    keys: Tensor  # [rows] int64; the noise is a pure function of key and token
    # Known on the host, so that a backend can skip work without asking the device.
    any_random: bool
    any_filtered: bool


@dataclass(frozen=True)
class Experts(Generic[Matrix]):
    """MLPs of one shape, of which each token uses a few. Both are from `pack_experts`."""

    gate_up: Matrix
    down: Matrix
    per_token: int
    renormalize: bool  # the chosen experts' shares are made to sum to one
    activation: MlpActivation
    routing: Routing = field(default_factory=Routing)
    clamp: Clamp | None = None  # in place of the activation
    biases: tuple[Tensor | None, Tensor | None] = None, None  # of each: float32 [expert, outputs]
    held: range | None = None  # those that the matrices have. The others' terms are left out.


Forward = Callable[[Batch], Tensor]


class Backend(ABC, Generic[Matrix]):
    name: str
    # The order within one block's keys and values. Pools that differ cannot exchange blocks.
    kv_layout = "k[token,dim] v[token,dim]"
    activations: torch.dtype | None = None  # unless they are of the model's dtype
    prefers_lone_tokens = False  # a few new tokens attend faster as a sequence each

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @abstractmethod
    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        """Keep a host `weight` [outputs, inputs] in its own width, laid out for the kernels."""

    @abstractmethod
    def embed(self, table: Matrix, token_ids: Tensor) -> Tensor:
        """Rows of a packed matrix, so that tied embeddings are held once."""

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix) -> Tensor: ...

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, add: Tensor | None = None) -> Tensor:
        """Add `add` to `x` in place, then return the norm of `x`. `weight` is float32."""

    @abstractmethod
    def norm_heads(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """`x` with an RMS norm on each of its leading heads. `weight` is float32 [heads, dim]."""

    @abstractmethod
    def scale(self, x: Tensor, factor: float) -> Tensor: ...

    @abstractmethod
    def norm_span(self, x: Tensor, weight: Tensor, start: int, eps: float) -> Tensor:
        """`x` with one RMS norm on as many columns from `start` as float32 `weight` has."""

    @abstractmethod
    def add(self, x: Tensor, y: Tensor, gates: Tensor | None = None) -> Tensor:
        """x + y, or with `gates`, which are [row, 1], x + y * sigmoid(gates)."""

    @abstractmethod
    def gate_by(self, x: Tensor, gates: Tensor, activation: Activation, start: int = 0) -> Tensor:
        """activation(gates), times as many of the columns of `x` from `start`."""

    @abstractmethod
    def squared_relu(self, x: Tensor) -> Tensor: ...

    def mlp_activation(self, x: Tensor, activation: MlpActivation) -> Tensor:
        if activation == "relu2":
            return self.squared_relu(x)
        return self.gated_activation(x, activation)

    @abstractmethod
    def pack_experts(self, weights: Iterable[Weight]) -> Matrix:
        """As `pack`, for each expert's matrix in turn. Only `mix_experts` can use the result."""

    @abstractmethod
    def mix_experts(self, x: Tensor, scores: Tensor, experts: Experts[Matrix]) -> Tensor:
        """Each row through its best-scoring experts, summed by the shares of its `scores`."""

    @abstractmethod
    def gated_activation(self, x: Tensor, activation: Activation) -> Tensor:
        """`activation` of the left half of each row, times the right half."""

    @abstractmethod
    def rotate_and_store(
        self, qkv: Tensor, cos_sin: Tensor, kv: Tensor, batch: Batch, kv_scales: KvScales = UNSCALED
    ) -> Tensor:
        """Rotate queries and keys, store keys and values in their slots, and return the queries.

        A row of `qkv` holds the query heads, then the key heads, then the value heads. `cos_sin` is
        float32 [position, n], cosines then sines; element i rotates with element i + n / 2, and
        those of a head past n stay as they are. With no heads in `kv`, a row is all queries.
        In an FP8 pool, whatever is out of range is stored as the largest value, and never as NaN.
        """

    @abstractmethod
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
        """Causal attention over the last `window` tokens. Unused slots may hold anything.

        With `softcap`, a scaled score s counts as softcap * tanh(s / softcap). `sinks` are float32:
        for each query head, one more score in its softmax, whose value is zero.
        """

    @abstractmethod
    def sample(self, logits: Tensor, draws: SamplingBatch) -> Tensor:
        """One int32 token for each row of float32 `logits`, as `sampling.sample` defines it."""

    def keep(self, x: Tensor, buffer: Tensor) -> None:
        """Copy `x` to the first rows of `buffer`, which on a CPU is float32."""
        buffer[: len(x)] = x

    def read_kv(self, kv: Tensor, blocks: Tensor) -> Tensor:
        """What these blocks hold, as float32 [k|v, kv_head, token, dim]."""
        return kv[blocks].permute(2, 1, 0, 3, 4).flatten(2, 3).float()

    def copy_blocks(self, pool: Tensor, sources: Tensor, targets: Tensor) -> None:
        """Copy whole blocks of the contiguous pool. No target is also a source."""
        pool[targets] = pool[sources]

    def capture(self, forward: Forward, largest: Batch) -> Forward:
        """A faster `forward` for batches whose tensors are leading slices of `largest`'s.

        `forward` calls nothing but this backend's kernels. What the returned function returns may
        be overwritten by its next call.
        """
        return forward
