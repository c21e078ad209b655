"""What a step will take, learned from what steps have taken. No clock or I/O.

A step reads the weights or multiplies by them, whichever takes longer, and attends. That makes five
costs, each times an amount. A Kalman filter follows their logarithms, so they stay positive, and a
surprise is put down to whichever is least well known.
"""

import math

import numpy as np
from numpy.typing import NDArray

from .step import Step

_WEIGHTS, _PRODUCTS = [0], [1, 3]  # places among the costs, which are in the order of `_amounts`
# How far off each first guess may be, as a logarithm.
_DOUBT = np.diag(np.square([0.3, 0.7, 0.7, 0.3, 1.0]))
_FORGETTING = 0.002  # of what a measurement has shown about each
# The machine's speed moves all of them together: at first, and between two measurements.
_SPEED_DOUBT, _SPEED_DRIFT = 0.5, 0.05
_NOISE = 0.15
_MOST_DEVIATIONS = 2  # or one stall, or a kernel's compilation, would undo all that is known
_LEAST_SHARE = 0.01  # of its first guess; a cost that is nothing in any step could never rise again
# Guesses at the context whose attention costs as much as a token's products.
_STREAM_DEPTH, _PROMPT_DEPTH = 1024, 4096


class StepCost:
    def __init__(self, prompt_tokens_per_s: float, decode_step_s: float) -> None:
        token_s = 1 / prompt_tokens_per_s
        self._costs = np.array(
            [decode_step_s, token_s, token_s / _STREAM_DEPTH, token_s, token_s / _PROMPT_DEPTH]
        )
        self._least, self._doubt = _LEAST_SHARE * self._costs, _DOUBT + _SPEED_DOUBT**2

    def seconds(self, step: Step) -> float:
        return float(self._parts(step).sum())

    def work_s(self, step: Step) -> float:
        """Without reading the weights, which a prompt's products would hide."""
        return float(self._costs[1:] @ _amounts(step)[1:])

    def prompt_s(self, start: int, tokens: int) -> float:
        """A chunk's work."""
        token_s, pair_s = self._costs[-2:]
        return float(tokens * (token_s + pair_s * (start + tokens / 2)))

    def prompt_tokens(self, start: int, seconds: float) -> int:
        """The longest chunk whose work fits."""
        token_s, pair_s = self._costs[-2:]
        first_s = token_s + pair_s * start
        return int(2 * seconds / (first_s + math.sqrt(first_s**2 + 2 * pair_s * seconds)))

    def record(self, step: Step, seconds: float) -> None:
        parts = self._parts(step)
        shares = parts / (expected_s := parts.sum())
        doubt = self._doubt + _FORGETTING * (_DOUBT - self._doubt) + _SPEED_DRIFT**2
        blame = doubt @ shares
        variance = shares @ blame + _NOISE**2
        most = _MOST_DEVIATIONS * math.sqrt(variance)
        surprise = min(max(math.log(seconds / expected_s), -most), most)
        self._costs = np.maximum(self._costs * np.exp(blame / variance * surprise), self._least)
        self._doubt = doubt - np.outer(blame, blame) / variance

    def _parts(self, step: Step) -> NDArray[np.float64]:
        parts: NDArray[np.float64] = self._costs * _amounts(step)
        parts[min(_WEIGHTS, _PRODUCTS, key=lambda places: parts[places].sum())] = 0
        return parts


def _amounts(step: Step) -> tuple[float, ...]:
    """The pass over the weights; streams' tokens, and the pairs that attend; the prompts' too."""
    streamed = stream_pairs = prompted = prompt_pairs = 0.0
    for chunk in step.chunks:
        if (tokens := len(chunk.tokens)) - chunk.drafts == 1:
            streamed, stream_pairs = streamed + tokens, stream_pairs + chunk.start
        else:
            prompted += tokens
            prompt_pairs += tokens * (chunk.start + tokens / 2)
    return 1, streamed, stream_pairs, prompted, prompt_pairs
