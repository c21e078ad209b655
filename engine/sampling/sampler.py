"""From logits to tokens, under each sequence's own settings.

Whatever is kept between steps is a cache of a sequence's tokens, so any node can continue any
request. Nothing here waits for the device, but for `SampledTokens.read`.
"""

import struct
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from ...kernels.backend import Backend, SamplingBatch
from ...kernels.device import upload
from ...protocol.generation import Sampling
from ...scheduling.step import Sampled, SampleRequest
from .beams import hide_unlikely_stops
from .grammar import Grammars
from .penalties import Penalties, apply_bias
from .scores import Scores

_MIN_TEMPERATURE = 1e-5  # below it, dividing overflows and the best token wins anyway


def noise_key(draw: SampleRequest) -> int:
    """The same on every node, so that any of them can continue a request."""
    place = struct.pack("<QII", draw.sampling.seed, draw.choice, draw.position)
    return xxh3_64_intdigest(place) >> 1


@dataclass(frozen=True)
class SampledTokens:
    """A step's tokens, still on the device."""

    draws: dict[int, SampleRequest]  # by sequence, in the order of the rows
    tokens: Tensor
    scores: dict[int, tuple[list[int], Scores]]  # rows and their scores, by how many they asked for
    failures: dict[int, str]  # by sequence

    def read(self) -> list[Sampled]:
        results = list(map(Sampled, self.draws, self.tokens.tolist()))
        for rows, scores in self.scores.values():
            for row, logprobs in zip(rows, scores.read(), strict=True):
                results[row].logprobs = logprobs
        if self.failures:
            for result in results:
                result.failure = self.failures.get(result.sequence)
        return results


class Sampler:
    def __init__(self, backend: Backend[Any], grammars: Grammars | None) -> None:
        self._backend, self._grammars = backend, grammars
        self._penalties = Penalties()
        self._last: SampledTokens | None = None
        self._uploaded: tuple[list[Sampling], SamplingBatch] | None = None

    def sample(self, logits: Tensor, draws: dict[int, SampleRequest]) -> SampledTokens:
        """Overwrites `logits`. Scores are taken first, so they are the model's own."""
        rows = list(draws.values())
        scored = _rows_by_logprobs(rows)
        indices = {top: self._tensor(wanted, torch.int64) for top, wanted in scored.items()}
        logprobs = {top: logits[wanted].log_softmax(dim=-1) for top, wanted in indices.items()}
        for top, wanted in scored.items():
            hide_unlikely_stops(logprobs[top], [rows[row] for row in wanted])

        apply_bias(logits, rows)
        self._penalties.apply(logits, draws, self._last_drawn)
        failures = self._grammars.apply(logits, draws) if self._grammars else {}
        tokens = self._backend.sample(logits, self._settings(rows, vocab=logits.shape[-1]))

        scores = {
            top: (wanted, Scores.of(logprobs[top], tokens[indices[top]], top))
            for top, wanted in scored.items()
        }
        self._last = SampledTokens(draws, tokens, scores, failures)
        return self._last

    def _last_drawn(self, sequences: list[int]) -> Tensor:
        assert self._last
        row_of = {sequence: row for row, sequence in enumerate(self._last.draws)}
        return self._last.tokens[self._tensor([row_of[each] for each in sequences], torch.int64)]

    def _settings(self, draws: list[SampleRequest], vocab: int) -> SamplingBatch:
        """Most steps draw for the same requests as the last, and need only new keys, if any."""
        settings = [draw.sampling for draw in draws]
        if self._uploaded is None or self._uploaded[0] != settings:
            self._uploaded = settings, self._upload(settings, self._keys(draws), vocab)
            return self._uploaded[1]
        same = self._uploaded[1]
        return replace(same, keys=self._keys(draws)) if same.any_random else same

    def _keys(self, draws: list[SampleRequest]) -> Tensor:
        return self._tensor([noise_key(draw) for draw in draws], torch.int64)

    def _upload(self, settings: list[Sampling], keys: Tensor, vocab: int) -> SamplingBatch:
        temperatures = [s.temperature * (s.temperature >= _MIN_TEMPERATURE) for s in settings]
        return SamplingBatch(
            temperature=self._tensor(temperatures, torch.float32),
            top_k=self._tensor([min(s.top_k, vocab) for s in settings], torch.int32),
            top_p=self._tensor([s.top_p for s in settings], torch.float32),
            min_p=self._tensor([s.min_p for s in settings], torch.float32),
            keys=keys,
            any_random=any(temperatures),
            any_filtered=any(s.top_k or s.top_p < 1 or s.min_p for s in settings),
        )

    def _tensor(self, values: list[Any], dtype: torch.dtype) -> Tensor:
        return upload(values, dtype, self._backend.device)


def _rows_by_logprobs(draws: list[SampleRequest]) -> dict[int, list[int]]:
    """A beam may ask for thousands of logprobs; that must not be the cost of every other row."""
    rows: dict[int, list[int]] = {}
    for row, draw in enumerate(draws):
        if draw.sampling.logprobs is not None:
            rows.setdefault(draw.sampling.logprobs, []).append(row)
    return rows
