"""What the engine needs from a model, of either tier."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from ..checkpoint.cache_layout import CacheLayout
from ..checkpoint.config import ModelShape
from ..checkpoint.parallelism import Parallelism
from ..checkpoint.quantization import Rounding
from ..checkpoint.schemes import Scheme
from ..checkpoint.splitting import check_split
from ..common.errors import StartupError
from ..kernels.backend import FP8, Batch
from ..kernels.selfcheck import KernelUses
from ..layers.cache_views import layer_views
from ..layers.linear import Project, Projection
from ..layers.loader import Target

Tier = Literal["tuned", "general"]


class Model(ABC):
    can_capture = True  # `forward` calls nothing but the backend's kernels
    head_name = "lm_head"  # of the part that gives the logits
    layout: CacheLayout | None = None  # unless it is plain; an engine sets it before any step
    incoming: Tensor  # [token, hidden] from the stage before, if there is one
    elsewhere: frozenset[str] = frozenset()  # the modules of other stages
    weights_digest: str
    weight_bytes: int
    projections: Sequence[Projection]  # those that are handed to a caller's `project`

    def __init__(self, shape: ModelShape, target: Target) -> None:
        self.shape, self.shard = shape, target.shard
        self.backend, self.dtype = target.backend, target.dtype
        self.kv_dtype = FP8 if target.kv.fp8 else target.dtype

    @abstractmethod
    def forward(self, batch: Batch, pool: Tensor, project: Project | None = None) -> Tensor:
        """Store the batch's KV in `pool`, and return its last hidden states, [token, hidden].

        On any stage but the last, they are the next one's `incoming`.
        """

    @abstractmethod
    def logits(self, hidden: Tensor, project: Project | None = None) -> Tensor:
        """[row, vocab] in float32, on every rank."""

    def expect_rows(self, most: int) -> None:
        """Make `incoming`. Checks and rehearsals run on its first values, which all ranks share."""
        noise = torch.randn(
            most, self.shape.hidden_size, generator=torch.Generator().manual_seed(0)
        )
        self.incoming = noise.to(self.backend.device, self.backend.activations or self.dtype)

    def project(self, x: Tensor, projection: Projection) -> Tensor:
        if projection.composed:
            return projection.composed(x)
        return self.backend.linear(x, projection.matrix)

    def kv_shape(self, num_blocks: int, block_size: int) -> tuple[int, ...]:
        """[block, kv_head, layer, k|v, token, dim], so that a block is one range of memory."""
        if self.layout:
            return num_blocks, len(self.shard.heads(self.layout.lanes)), self.layout.lane_values
        s = self.shard.own_heads(self.shape)
        layers = len(self.shard.layers(self.shape))
        return num_blocks, s.num_key_value_heads, layers, 2, block_size, s.head_dim

    def layer_views(self, pool: Tensor, batch: Batch) -> Iterable[tuple[Any, Batch]]:
        """Each layer's part of the pool, and the batch with its group's tables."""
        if self.layout:
            return layer_views(self.layout, self.shard, pool, batch)
        return ((kv, batch) for kv in pool.unbind(2))


@dataclass(frozen=True)
class Blueprint:
    """What is known of a model before its weights are read."""

    tier: Tier
    uses: KernelUses
    build: Callable[[Target], Model]
    kv_note: str = ""  # sets its KV apart from that of the same checkpoint run by other code
    why_not_tuned: str = ""
    can_split: bool = True  # over ranks
    rounding: Rounding | None = None  # for its `Target`
    schemes: Sequence[Scheme] = ()  # of its layers' quantised matrices

    def check_ranks(self, node: Parallelism) -> None:
        if node.tensor > 1 and not self.can_split:
            raise StartupError(
                f"--tensor-parallel-size {node.tensor}: "
                "this model's class has no plan for splitting it"
            )
        node.check(self.uses.shape)
        check_split(self.uses.shape, self.schemes, node.tensor, node.experts)
