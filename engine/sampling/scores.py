"""Logprobs: of drawn tokens, and of a prompt's own."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.device import upload
from ...protocol.generation import Logprobs
from ...scheduling.step import Scored, Step

_ROWS_AT_ONCE = 64  # bounds the logits held, however long the prompt


@dataclass(frozen=True)
class Scores:
    """Still on the device."""

    chosen: Tensor
    best_ids: Tensor
    best: Tensor

    @classmethod
    def of(cls, logprobs: Tensor, tokens: Tensor, top: int) -> "Scores":
        best = logprobs.topk(min(top, logprobs.shape[-1]))
        return cls(logprobs.gather(-1, tokens[:, None].long())[:, 0], best.indices, best.values)

    def read(self) -> list[Logprobs]:
        rows = zip(self.chosen.tolist(), self.best_ids.tolist(), self.best.tolist(), strict=True)
        return [Logprobs(chosen, list(zip(ids, best, strict=True))) for chosen, ids, best in rows]


class PromptScores:
    """The scores of the tokens that follow a step's rows, for the chunks that ask for them."""

    def __init__(
        self, step: Step, hidden: Tensor, logits_of: Callable[[Tensor, str], Tensor]
    ) -> None:
        """`logits_of` takes rows, and their adapter."""
        self._parts: list[tuple[int, int, Scores]] = []
        first_row = 0
        for chunk in step.chunks:
            if chunk.scoring:
                followers = upload(chunk.scoring.followers, torch.int64, hidden.device)
                for start in range(0, len(followers), _ROWS_AT_ONCE):
                    tokens = followers[start : start + _ROWS_AT_ONCE]
                    logits = logits_of(
                        hidden.narrow(0, first_row + start, len(tokens)), chunk.adapter
                    )
                    scores = Scores.of(logits.log_softmax(dim=-1), tokens, chunk.scoring.top)
                    self._parts.append((chunk.sequence, chunk.start + start, scores))
            first_row += len(chunk.tokens)

    def read(self) -> list[Scored]:
        return [Scored(sequence, start, scores.read()) for sequence, start, scores in self._parts]
