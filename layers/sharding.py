"""Which part of a model one rank holds, and how the ranks' results become whole again."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from ..checkpoint.config import ModelShape
from ..checkpoint.parallelism import ONE_RANK, Parallelism
from ..kernels.backend import Backend, Experts


@dataclass(frozen=True)
class Shard:
    """As it stands, the whole model. With several ranks, `RankShard` adds the communication."""

    rank: int = 0  # among the `size` that split the same layers, for the same sequences
    size: int = 1
    can_replay: bool = True  # whether a captured step would include the communication
    _: KW_ONLY
    stage: int = 0
    replica: int = 0
    node: Parallelism = ONE_RANK

    @property
    def stages(self) -> int:
        return self.node.pipeline

    @property
    def replicas(self) -> int:
        return self.node.data

    @property
    def in_node(self) -> int:
        """Its number among all of the node's ranks."""
        return self.node.rank(self.stage, self.replica, self.rank)

    @property
    def is_last(self) -> bool:
        return self.stage == self.stages - 1

    def layers(self, config: ModelShape) -> range:
        return self.node.stages(config)[self.stage]

    def span(self, count: int) -> slice:
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def heads(self, count: int) -> range:
        """With more ranks than heads, neighbours hold the same one."""
        span = self.span(count)
        return range(span.start, max(span.stop, span.start + 1))

    def own_heads(self, config: ModelShape) -> ModelShape:
        return replace(
            config,
            num_attention_heads=len(self.heads(config.num_attention_heads)),
            num_key_value_heads=len(self.heads(config.num_key_value_heads)),
        )

    def experts(self, count: int, inner: int) -> tuple[range, slice]:
        """The experts that it holds, and its span of each one's inner width."""
        if not self.node.experts:
            return range(count), self.span(inner)
        holder = Shard(self.replica * self.size + self.rank, self.replicas * self.size)
        return holder.heads(count), slice(0, inner)

    def with_faster_sums(self, dtype: torch.dtype, capture: bool) -> "Shard":
        """Every rank calls it at once, to time the ways that `sum` has on their devices."""
        return self

    def smallest(self, value: int) -> int:
        """Of the values that all of the node's ranks have."""
        return value

    def agree(self, token_ids: Tensor) -> None:
        """Every rank samples, so that all make the same calls. Only the first's tokens count."""

    def embed(self, look_up: Callable[[Tensor], Tensor], token_ids: Tensor, vocab: int) -> Tensor:
        """`look_up` takes indices into this rank's span of the vocabulary."""
        return look_up(token_ids)

    def sum(self, partial: Tensor) -> Tensor:
        return partial

    def join(self, own: Tensor, width: int) -> Tensor:
        """Whole rows, from each rank's span of their `width`."""
        return own

    def begin_step(self, rows: tuple[int, ...]) -> None:
        """With how many rows each replica has in it. None means that all have as many."""

    def mix(self, ops: Backend[Any], x: Tensor, scores: Tensor, experts: Experts[Any]) -> Tensor:
        """This rank's term of the `sum` that is the experts' result."""
        return ops.mix_experts(x, scores, experts)

    def receive(self, hidden: Tensor) -> None:
        """Fill it with what the stage before has passed on."""

    def pass_on(self, hidden: Tensor) -> None:
        """To the next stage, without waiting for that."""
