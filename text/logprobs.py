"""Logprobs by token id, as vLLM gives them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ..protocol.generation import Logprobs
from .vocabulary import Vocabulary


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int | None  # from 1; None for a chosen token that is not among the likeliest asked for
    decoded_token: str


PromptLogprobs = list[dict[int, Logprob] | None]


def by_token(chosen: int, scores: Logprobs, vocabulary: Vocabulary) -> dict[int, Logprob]:
    entries = {chosen: Logprob(scores.chosen, None, vocabulary.name(chosen))}
    for rank, (token, logprob) in enumerate(scores.top, start=1):
        entries[token] = Logprob(logprob, rank, vocabulary.name(token))
    return entries


def of_prompt(
    prompt: list[int], scores: Iterable[Logprobs], vocabulary: Vocabulary
) -> Iterator[dict[int, Logprob] | None]:
    """Nothing predicts the first token, so it has no score."""
    yield None
    for token, score in zip(prompt[1:], scores, strict=True):
        yield by_token(token, score, vocabulary)
