"""Which part of a model one rank holds, and how the ranks' results become whole again."""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace
from torch import Tensor

from ..checkpoint.config import ModelShape


@dataclass(frozen=True)
class Shard:
    """As it stands, the whole model. With several ranks, `RankShard` adds the communication."""

    rank: int = 0
    size: int = 1
    can_replay: bool = True  # whether a captured step would include the communication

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

    def smallest(self, value: int) -> int:
        """Of the values that the ranks have."""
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
