"""What a step's images add to its batch."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class BothWays(NamedTuple):
    """Tokens of one image that see each other, the later ones too."""

    row: int  # of the first, in the step
    tokens: int


@dataclass(frozen=True)
class ImageRows:
    rows: Tensor  # [image tokens] their places in the step
    features: Tensor | None  # [image tokens, depth, hidden] from the tower, if there are any
    positions: Tensor | None  # [3, tokens] of the whole step, in place of `Batch.positions`
    both_ways: list[BothWays]
    in_full_attention: bool  # else they do so only in layers with a window
