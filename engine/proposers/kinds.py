"""The two kinds of proposer: a small model reads tokens, and a head the served model's states."""

from functools import partial
from itertools import accumulate

from torch import Tensor

from ...kernels.backend import Batch, Forward
from ...models.drafters.head import Head
from ...models.model import Model
from ...scheduling.settings import SchedulerSettings
from ...scheduling.step import Chunk, Step
from ..execution.capture import checked_capture
from ..sampling.grammar import Grammars
from ..sampling.sampler import SampledTokens
from .proposer import Proposer


class SmallModelProposer(Proposer):
    def __init__(
        self,
        drafter: Model,
        vocab: int,
        limits: SchedulerSettings,
        grammars: Grammars | None,
        capture: bool,
    ) -> None:
        super().__init__(drafter, vocab, limits, grammars)
        self._forward: Forward = partial(drafter.forward, pool=self._pool)
        if capture and drafter.can_capture:
            captured = checked_capture(drafter, self._forward, self._inputs, self._limits)
            self._forward = captured or self._forward

    def _first_states(self, step: Step, wanted: list[Chunk]) -> Tensor | None:
        states = self._run(self._inputs.load(Step(step.drafter)))
        ends = accumulate(len(chunk.tokens) for chunk in step.drafter)
        last = {chunk.sequence: end - 1 for chunk, end in zip(step.drafter, ends, strict=True)}
        return states[self._indices([last[each.sequence] for each in wanted])] if wanted else None

    def _first_row(self, own: Chunk) -> int:
        return own.end

    def _next_states(self, batch: Batch, states: Tensor) -> Tensor:
        return self._run(batch)

    def _run(self, batch: Batch) -> Tensor:
        if (vocab := self._drafter.shape.vocab_size) < self._vocab:
            batch.token_ids.clamp_(max=vocab - 1)
        return self._forward(batch)


class HeadProposer(Proposer):
    """It runs on every row of a step, since only the next step knows which drafts were right."""

    def __init__(
        self, head: Head, vocab: int, limits: SchedulerSettings, grammars: Grammars | None
    ) -> None:
        super().__init__(head, vocab, limits, grammars)
        self._head = head
        self._states: Tensor | None = None  # from the last step
        self._offsets: dict[int, int] = {}  # by sequence: from a row in its KV to one of those

    def observe(self, step: Step, hidden: Tensor, drawn: SampledTokens | None) -> None:
        self._states, self._offsets = None, {}
        if not step.drafter:
            return
        starts = {chunk.sequence: chunk.start for chunk in step.drafter}
        rows, sources, targets, row, source = list[int](), list[int](), list[int](), 0, 0
        for chunk in step.chunks:
            draws = 1 + chunk.drafts if chunk.draw else 0
            if chunk.sequence in starts:
                self._offsets[chunk.sequence] = len(rows) - starts[chunk.sequence]
                rows += range(row, row + len(chunk.tokens))
                sources += range(source, source + draws)
                targets += range(len(rows) - draws, len(rows))
            row, source = row + len(chunk.tokens), source + draws
        batch = self._inputs.load(Step(step.drafter))
        if drawn and sources:
            batch.token_ids[self._indices(targets)] = drawn.tokens[self._indices(sources)]
        self._states = self._next_states(batch, self._head.read(hidden, self._indices(rows)))

    def _first_states(self, step: Step, wanted: list[Chunk]) -> Tensor | None:
        if not wanted:
            return None
        assert self._states is not None
        rows = [self._offsets[each.sequence] + each.start - 1 for each in wanted]
        return self._states[self._indices(rows)]

    def _first_row(self, own: Chunk) -> int:
        return own.start

    def _next_states(self, batch: Batch, states: Tensor) -> Tensor:
        return self._head.forward(batch, self._pool, states=states)


def proposer_for(
    drafter: Model, vocab: int, limits: SchedulerSettings, grammars: Grammars | None, capture: bool
) -> Proposer:
    if isinstance(drafter, Head):
        return HeadProposer(drafter, vocab, limits, grammars)
    return SmallModelProposer(drafter, vocab, limits, grammars, capture)
