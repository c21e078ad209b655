"""Beam search, as transformers defines it. Beams are ordinary sequences on shared blocks."""

from collections.abc import Iterator
from dataclasses import dataclass
from heapq import merge, nlargest
from itertools import chain, filterfalse, islice
from operator import attrgetter

from msgspec.structs import replace

from ..protocol.generation import FinishReason, Logprobs, Sampling, Token

_score = attrgetter("score")


@dataclass(frozen=True, slots=True)
class Beam:
    """An output so far, as a list linked backwards, so that beams share their past."""

    parent: "Beam | None" = None
    token: int = -1
    length: int = 0
    score: float = 0.0  # the sum of its tokens' logprobs
    logprobs: Logprobs | None = None
    source: int = -1  # the sequence that proposed its last token


class BeamSearch:
    """In each round every beam proposes tokens, and the best `n` of all proposals go on."""

    def __init__(self, sampling: Sampling, max_tokens: int) -> None:
        self._sampling, self._max_tokens = sampling, max_tokens
        self._proposals: list[Iterator[Beam]] = []  # each beam's, best first
        self._finished: list[Beam] = []  # the best `n`, best first
        # For the beams' own draws: `n` tokens that do not stop, and the stop tokens that may rank
        # among the best `n` or be shown. The sampler hides the other stop tokens.
        shown = sampling.logprobs or 0
        stops = min(len(sampling.stop_token_ids), max(sampling.n, shown))
        wanted = max(sampling.n + stops, shown)
        self.draw_settings = replace(sampling, temperature=0.0, min_tokens=0, logprobs=wanted)

    def propose(self, beam: Beam, source: int, likeliest: list[tuple[int, float]]) -> None:
        self._proposals.append(self._continuations(beam, source, likeliest))

    def end_round(self) -> list[Beam]:
        """The beams that go on. None do when the search is over."""
        width = self._sampling.n
        # Merged lazily, since few of the proposals are ever looked at.
        ranked, self._proposals = merge(*self._proposals, key=_score, reverse=True), []
        best = list(islice(ranked, width))
        ended = [beam for beam in best if self._finish_reason(beam)]
        self._finished = nlargest(width, self._finished + ended, key=self._merit)
        if not best or best[0].length == self._max_tokens:
            return []
        running = list(islice(filterfalse(self._finish_reason, chain(best, ranked)), width))
        if running and len(self._finished) == width:
            can_improve = self._merit(running[0]) > self._merit(self._finished[-1])
            return running if can_improve else []
        return running

    def results(self) -> list[Token]:
        """Every token of every choice, the best choice first."""
        tokens = []
        for choice, beam in enumerate(self._finished):
            path = []
            while beam.parent:
                reason = self._finish_reason(beam)
                path.append(Token(choice, beam.length - 1, beam.token, reason, beam.logprobs))
                beam = beam.parent
            tokens += path[::-1]
        return tokens

    def _continuations(
        self, beam: Beam, source: int, likeliest: list[tuple[int, float]]
    ) -> Iterator[Beam]:
        sampling = self._sampling
        top = None if sampling.logprobs is None else likeliest[: sampling.logprobs]
        for token, logprob in likeliest:
            if beam.length >= sampling.min_tokens or token not in sampling.stop_token_ids:
                scores = None if top is None else Logprobs(logprob, top)
                yield Beam(beam, token, beam.length + 1, beam.score + logprob, scores, source)

    def _finish_reason(self, beam: Beam) -> FinishReason | None:
        if beam.token in self._sampling.stop_token_ids:
            return "stop"
        return "length" if beam.length == self._max_tokens else None

    def _merit(self, beam: Beam) -> float:
        return float(beam.score / beam.length**self._sampling.length_penalty)
