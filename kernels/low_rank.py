"""Where adapters' factors lie, and the plain product that the others are checked against."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Bank:
    """For one stack of matrices, the factors of an adapter in each slot.

    The tensors never move, so a captured step serves whichever adapters they come to hold. Every
    value is finite, and zero past the rank that its slot has for its part.
    """

    shrink: Tensor  # [part, slot, rank, inputs]
    expand: Tensor  # [slot, rank, outputs]: the parts side by side, with their scales applied
    ranks: Tensor  # [part, slot] int32, on the host
    starts: Tensor  # [parts + 1] int32, on the host: each part's first output
    columns: tuple[slice, ...]  # the same

    @classmethod
    def over(cls, memory: Tensor, slots: int, rank: int, inputs: int, widths: list[int]) -> "Bank":
        """An empty one, in the first `size` values of the zeroed `memory`."""
        starts, middle = list(accumulate(widths, initial=0)), len(widths) * slots * rank * inputs
        return cls(
            memory[:middle].view(len(widths), slots, rank, inputs),
            memory[middle : cls.size(slots, rank, inputs, widths)].view(slots, rank, starts[-1]),
            torch.zeros(len(widths), slots, dtype=torch.int32),
            torch.tensor(starts, dtype=torch.int32),
            tuple(slice(*span) for span in pairwise(starts)),
        )

    @staticmethod
    def size(slots: int, rank: int, inputs: int, widths: list[int]) -> int:
        return slots * rank * (len(widths) * inputs + sum(widths))

    def write(self, part: int, slot: int, shrink: Tensor, expand: Tensor) -> None:
        """Host factors, [rank, inputs] and [rank, outputs], into a part that is empty."""
        rank = len(shrink)
        self.shrink[part, slot, :rank] = shrink
        self.expand[slot, :rank, self.columns[part]] = expand
        self.ranks[part, slot] = rank

    def clear(self, part: int, slot: int) -> None:
        self.shrink[part, slot].zero_()
        self.expand[slot, :, self.columns[part]].zero_()
        self.ranks[part, slot] = 0


class LowRankProduct:
    """As it stands, in plain PyTorch: two products for each adapter and part."""

    name = "reference"
    can_capture = False

    def group(self, slot_of_row: Tensor, slots: int) -> Any:
        """What `add` needs to know of a step's rows. `slot_of_row` is int32, and -1 for none."""
        used = set(slot_of_row.tolist()) - {-1}
        return {slot: torch.where(slot_of_row == slot)[0] for slot in used}

    def add(self, base: Tensor, x: Tensor, bank: Bank, groups: Any) -> Tensor:
        """`base`, plus each row of `x` through its slot's factors. It may overwrite `base`."""
        for slot, rows in groups.items():
            for part, columns in enumerate(bank.columns):
                rank = int(bank.ranks[part, slot])
                narrow = x[rows] @ bank.shrink[part, slot, :rank].T.to(x.dtype)
                base[rows, columns] += narrow @ bank.expand[slot, :rank, columns].to(x.dtype)
        return base
