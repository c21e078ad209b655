"""Changes to logits that a request asks for: bias, a least length, bad words and the penalties."""

from array import array
from collections.abc import Callable, Collection

import numpy as np
import torch
from torch import Tensor

from ...kernels.device import upload
from ...scheduling.step import SampleRequest
from .recent import Recent

# Finite, so that a grammar that allows nothing else still has a token to draw.
_BANNED = -1e20


def apply_bias(logits: Tensor, draws: Collection[SampleRequest]) -> None:
    rows, tokens, amounts = list[int](), list[int](), list[float]()
    for row, draw in enumerate(draws):
        sampling, bias = draw.sampling, draw.sampling.logit_bias
        if sampling.bad_words:
            bias = bias | dict.fromkeys(_ends_of_bad_words(draw), _BANNED)
        if draw.position < sampling.min_tokens:
            bias = bias | dict.fromkeys(sampling.stop_token_ids, -torch.inf)
        if bias:
            rows += [row] * len(bias)
            tokens += bias
            amounts += bias.values()
    if rows:
        where = tuple(upload([rows, tokens], torch.int64, logits.device))
        logits[where] += upload(amounts, logits.dtype, logits.device)


def _ends_of_bad_words(draw: SampleRequest) -> list[int]:
    assert draw.history is not None
    end = draw.prompt_len + draw.position
    return [
        last
        for *start, last in draw.sampling.bad_words
        if len(start) <= draw.position and draw.history[end - len(start) : end] == start
    ]


class Penalties:
    """Touches only the logits of tokens that a sequence holds, not its whole row."""

    def __init__(self) -> None:
        self._histories = Recent["array[int]"]()

    def apply(
        self,
        logits: Tensor,
        draws: dict[int, SampleRequest],
        last_drawn: Callable[[list[int]], Tensor],
    ) -> None:
        """`last_drawn` gives sequences' tokens of the step before, which the host may lack."""
        self._histories.next_step()
        chosen = [
            (row, sequence, draw)
            for row, (sequence, draw) in enumerate(draws.items())
            if draw.sampling.penalizes
        ]
        if not chosen:
            return
        device = logits.device
        spans, late_places, late_sequences, end = [], [], [], 0
        for _, sequence, draw in chosen:
            # Without a repetition penalty, the prompt does not matter.
            start = 0 if draw.sampling.repetition_penalty != 1 else draw.prompt_len
            known = self._history(sequence, draw)
            late = len(known) < draw.prompt_len + draw.position
            spans.append(np.array(known[start:] + array("q", [0] * late)))
            end += len(spans[-1])
            if late:
                late_places.append(end - 1)
                late_sequences.append(sequence)
        tokens = upload(np.concatenate(spans), torch.int64, device)
        if late_places:
            tokens[upload(late_places, torch.int64, device)] = last_drawn(late_sequences).long()

        # One entry for each token held: whose it is, and whether it is of the output.
        lengths = [len(span) for span in spans]
        owner = upload(np.repeat(np.arange(len(chosen)), lengths), torch.int64, device)
        rows = upload([row for row, _, _ in chosen], torch.int64, device)[owner]
        settings = [draw.sampling for _, _, draw in chosen]
        amounts = [
            (s.repetition_penalty, s.presence_penalty, s.frequency_penalty) for s in settings
        ]
        repetition, presence, frequency = upload(amounts, logits.dtype, device)[owner].unbind(1)
        outputs = [
            np.arange(end - draw.position, end)
            for end, (_, _, draw) in zip(np.cumsum(lengths), chosen, strict=True)
        ]
        output = upload(np.concatenate(outputs), torch.int64, device)

        # A token held twice is assigned the same value twice, but accumulates twice.
        held = logits[rows, tokens]
        logits[rows, tokens] = torch.where(held > 0, held / repetition, held * repetition)
        said = rows[output], tokens[output]
        logits[said] -= presence[output]
        logits.index_put_(said, -frequency[output], accumulate=True)

    def _history(self, sequence: int, draw: SampleRequest) -> "array[int]":
        """The tokens before this draw that the host knows, converted once."""
        assert draw.history is not None
        known = self._histories.get(sequence) or self._histories.put(sequence, array("q"))
        known.extend(draw.history[len(known) : draw.prompt_len + draw.position])
        return known
