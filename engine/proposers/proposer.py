"""Making a step's drafts, just before the step checks them.

A draft is drawn as its token will be: under the same settings, and with the same noise.
"""

from abc import ABC, abstractmethod
from dataclasses import replace

import torch
from msgspec.structs import replace as with_fields
from torch import Tensor
from torch.nn import functional

from ...kernels.backend import Batch
from ...kernels.device import upload
from ...models.model import Model
from ...scheduling.settings import SchedulerSettings
from ...scheduling.step import Chunk, Step
from ..execution.inputs import InputBuffers
from ..execution.memory import allocate_pool
from ..sampling.grammar import Grammars
from ..sampling.sampler import SampledTokens, Sampler
from .verify import draws_for_guesses

_UNLIKELY = -1e4


class Proposer(ABC):
    def __init__(
        self, drafter: Model, vocab: int, limits: SchedulerSettings, grammars: Grammars | None
    ) -> None:
        self._drafter, self._vocab, self._device = drafter, vocab, drafter.backend.device
        context = limits.drafter_context
        self._limits = replace(limits, groups=(), state_slots=0, max_model_len=context)
        shape = drafter.kv_shape(limits.num_blocks, limits.block_size)
        self._pool = allocate_pool(shape, drafter.kv_dtype, self._device)
        self._inputs = InputBuffers(self._limits, self._device)
        self._sampler = Sampler(drafter.backend, grammars)

    @abstractmethod
    def _first_states(self, step: Step, wanted: list[Chunk]) -> Tensor | None:
        """Those that give the first drafts, for these of the drafter's chunks."""

    @abstractmethod
    def _first_row(self, own: Chunk) -> int:
        """In the drafter's KV: where it reads its first draft."""

    @abstractmethod
    def _next_states(self, batch: Batch, states: Tensor) -> Tensor: ...

    def observe(self, step: Step, hidden: Tensor, drawn: SampledTokens | None) -> None:  # noqa: B027
        """The served model has run the step."""

    def propose(self, step: Step) -> Step:
        """The step, with drafts in the places that were kept for them."""
        by_sequence = {chunk.sequence: chunk for chunk in step.drafter}
        # Longest first, so that those that go on are always the first rows.
        asking = sorted((c for c in step.chunks if c.drafts), key=lambda chunk: -chunk.drafts)
        own = [by_sequence[chunk.sequence] for chunk in asking]
        if (states := self._first_states(step, own)) is None:
            return step
        drawn: list[Tensor] = []
        for depth in range(asking[0].drafts):
            live = [chunk for chunk in asking if chunk.drafts > depth]
            if depth:
                rows = [
                    Chunk(each.sequence, self._first_row(each) + depth - 1, [0], each.blocks)
                    for each in own[: len(live)]
                ]
                batch = self._inputs.load(Step(rows))
                batch.token_ids.copy_(drawn[-1][: len(live)])
                states = self._next_states(batch, states[: len(live)])
            drawn.append(self._draw(states, live, drawn))
        guesses = dict(zip((chunk.sequence for chunk in asking), _by_row(drawn), strict=True))
        chunks = [
            with_fields(c, tokens=c.tokens[: -c.drafts] + guesses[c.sequence]) if c.drafts else c
            for c in step.chunks
        ]
        return with_fields(step, chunks=chunks)

    def _draw(self, states: Tensor, chunks: list[Chunk], drawn: list[Tensor]) -> Tensor:
        # Reading tokens waits for the device, and most draws need only their number.
        follows = drawn and any(chunk.draw and chunk.draw.history for chunk in chunks)
        guesses = _by_row(drawn) if follows else [[0] * len(drawn)] * len(chunks)
        logits = self._drafter.logits(states)
        if surplus := logits.shape[1] - self._vocab:  # two models may pad one vocabulary unalike
            logits = functional.pad(logits, (0, -surplus), value=_UNLIKELY)
        draws = draws_for_guesses(zip(chunks, guesses, strict=False))
        return self._sampler.sample(logits, draws).tokens.clamp(0, self._vocab - 1)

    def _indices(self, values: list[int]) -> Tensor:
        return upload(values, torch.int64, self._device)


def _by_row(drawn: list[Tensor]) -> list[list[int]]:
    tokens = iter(torch.cat(drawn).tolist())
    rows: list[list[int]] = [[] for _ in range(len(drawn[0]))]
    for depth in drawn:
        for row in rows[: len(depth)]:
            row.append(next(tokens))
    return rows
