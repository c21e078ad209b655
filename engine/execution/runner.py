"""Runs steps on the model, in order, on a thread of its own.

On a GPU that thread only queues work, and never waits for the device. A second thread waits for
each step's end and reads its tokens, while the next step runs.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from ...kernels.backend import Batch
from ...kernels.device import Mark, SideStream, bind_thread, upload
from ...models.model import Model
from ...scheduling.settings import SchedulerSettings
from ...scheduling.step import PENDING, Result, SampleRequest, Step, StepResult
from ..proposers.kinds import proposer_for
from ..proposers.verify import draws_after_drafts, one_token_a_chunk, up_to_first_wrong_draft
from ..sampling.grammar import Grammars
from ..sampling.sampler import SampledTokens, Sampler
from ..sampling.scores import PromptScores
from .capture import checked_capture
from .groups import snapshot_copies
from .images import Vision
from .inputs import InputBuffers
from .lora import Adapters, Runs


@dataclass(frozen=True)
class _Queued:
    step: Step
    prompts: PromptScores
    drawn: SampledTokens | None
    start: Mark
    end: Mark
    drafting: Mark | None  # when that began


class Runner:
    def __init__(
        self,
        model: Model,
        pool: Tensor,
        settings: SchedulerSettings,
        capture: bool = True,
        grammars: Grammars | None = None,
        adapters: Adapters | None = None,
        vision: Vision | None = None,
        drafter: Model | None = None,
    ) -> None:
        self._model, self._pool, self._backend = model, pool, model.backend
        self._device = device = self._backend.device
        self._inputs, self._vision = InputBuffers(settings, device), vision
        self._adapters, self._settings = adapters, settings
        vocab = model.shape.vocab_size
        self._proposer = drafter and proposer_for(drafter, vocab, settings, grammars, capture)
        capture &= model.can_capture and model.shard.can_replay
        eager = partial(model.forward, pool=pool)
        captured = checked_capture(model, eager, self._inputs, settings) if capture else eager
        self._forward, self.capture_failed = captured or eager, captured is None
        if adapters:  # a capture of their own, so that a step without any pays nothing
            eager = partial(adapters.forward, pool=pool)
            adapters.select([("", 1), (adapters.example, settings.max_num_batched_tokens - 1)])
            capture &= adapters.can_capture
            captured = checked_capture(model, eager, self._inputs, settings) if capture else eager
            self._adapted_forward = captured or eager
            self.capture_failed |= captured is None
        self._sampler = Sampler(self._backend, grammars)
        self._last: SampledTokens | None = None
        self._thread = self._reader = ThreadPoolExecutor(1, "compute", bind_thread, (device,))
        if device.type != "cpu":
            self._reader = ThreadPoolExecutor(1, "results", bind_thread, (device,))
        self._read_stream, self._is_out_of_step = SideStream(device), False

    def launch(self, step: Step) -> Future[StepResult]:
        return self._reader.submit(self._read, self._thread.submit(self._queue_in_turn, step))

    def _queue_in_turn(self, step: Step) -> _Queued:
        """Ranks pair their exchanges by order, so the others would take it for one that failed."""
        if self._is_out_of_step:
            raise RuntimeError("an earlier step has failed on this rank")
        try:
            return self._queue(step)
        except Exception:
            self._is_out_of_step = self._model.shard.node.ranks > 1
            raise

    @torch.inference_mode()
    def _queue(self, step: Step) -> _Queued:
        drafting = None
        if self._proposer and step.drafter:
            drafting, step = Mark(self._device), self._proposer.propose(step)
        start = Mark(self._device)
        if step.copies:
            self._backend.copy_blocks(self._pool, *self._indices(step.copies).unbind(1))
        self._copy_snapshots(step, "load")
        inputs, shard = self._inputs, self._model.shard
        batch = inputs.load(self._with_drafts_apart(step)) if step.chunks else inputs.idle()
        self._fill_pending(step, batch)
        shard.begin_step(step.rows)
        if shard.stage:
            shard.receive(self._model.incoming[: len(batch.token_ids)])
            start = Mark(self._device)
        hidden = self._hidden(step, batch)
        if self._copy_snapshots(step, "save"):
            shard.sum(hidden.new_zeros(1))  # a step ends only once every rank has its part
        if not shard.is_last:
            shard.pass_on(hidden)
            step = Step()  # nothing is scored or drawn here
        prompts = PromptScores(step, hidden, self._prompt_logits)
        self._last = self._sample(step, hidden)
        if self._proposer and step.chunks:
            self._proposer.observe(step, hidden, self._last)
        return _Queued(step, prompts, self._last, start, Mark(self._device), drafting)

    @torch.inference_mode()
    def _read(self, queueing: Future[_Queued]) -> StepResult:
        queued = queueing.result()
        queued.end.wait()
        with self._read_stream.current():  # the steps' own stream has the next one in it by now
            sampled: list[Result] = [*queued.prompts.read()]
            drawn = queued.drawn.read() if queued.drawn else []
        sampled += up_to_first_wrong_draft(queued.step, drawn) if queued.step.num_drafts else drawn
        draft_seconds = queued.start.seconds_since(queued.drafting) if queued.drafting else 0.0
        return StepResult(sampled, queued.end.seconds_since(queued.start), draft_seconds)

    def _hidden(self, step: Step, batch: Batch) -> Tensor:
        eager: Callable[[Batch, Tensor], Tensor]
        eager, captured = self._model.forward, self._forward
        if self._adapters and any(chunk.adapter for chunk in step.chunks):
            self._adapters.select((chunk.adapter, len(chunk.tokens)) for chunk in step.chunks)
            eager, captured = self._adapters.forward, self._adapted_forward
        if self._vision and (images := self._vision.rows_of(step)):
            return eager(replace(batch, images=images), self._pool)
        return captured(batch)

    def _with_drafts_apart(self, step: Step) -> Step:
        """Not with a recurrent state, which each token must get from the one before."""
        settings = self._settings
        split = step.num_drafts and self._backend.prefers_lone_tokens and not settings.state_slots
        fits = step.num_tokens <= settings.max_num_seqs
        return one_token_a_chunk(step) if split and fits else step

    def _copy_snapshots(self, step: Step, which: Literal["load", "save"]) -> bool:
        """Whether there were any."""
        if not self._settings.state_slots:
            return False
        lanes = self._pool.flatten(0, 1)
        snapshots = list(snapshot_copies(step, self._settings, self._pool.shape[1], which))
        for copies in snapshots:
            self._backend.copy_blocks(lanes, *self._indices(copies).unbind(1))
        return bool(snapshots)

    def _fill_pending(self, step: Step, batch: Batch) -> None:
        """Feed in the last step's tokens, which the scheduler had not seen when it planned this."""
        if self._last is None:
            return
        drawn_row = {sequence: row for row, sequence in enumerate(self._last.draws)}
        moves, row = [], 0
        for chunk in step.chunks:
            if chunk.tokens[0] == PENDING:
                moves.append((drawn_row[chunk.sequence], row))
            row += len(chunk.tokens)
        if len(moves) == row == len(drawn_row) and all(a == b for a, b in moves):
            batch.token_ids.copy_(self._last.tokens)  # the same streams go on, as they mostly do
        elif moves:
            sources, targets = self._indices(moves).unbind(1)
            batch.token_ids[targets] = self._last.tokens[sources]

    def _sample(self, step: Step, hidden: Tensor) -> SampledTokens | None:
        draws, rows, end = dict[int, SampleRequest](), list[int](), 0
        for chunk in step.chunks:
            end += len(chunk.tokens)
            if chunk.draw:
                draws[chunk.sequence] = chunk.draw
                rows += range(end - 1 - chunk.drafts, end)
            if chunk.drafts:
                draws |= draws_after_drafts(chunk)
        if not draws:
            return None
        if len(rows) < len(hidden):
            hidden = hidden[self._indices(rows)]
        runs = ((chunk.adapter, 1 + chunk.drafts) for chunk in step.chunks if chunk.draw)
        return self._sampler.sample(self._logits(hidden, runs), draws)

    def _prompt_logits(self, hidden: Tensor, adapter: str) -> Tensor:
        return self._logits(hidden, [(adapter, len(hidden))])

    def _logits(self, hidden: Tensor, runs: Runs) -> Tensor:
        return self._adapters.logits(hidden, runs) if self._adapters else self._model.logits(hidden)

    def _indices(self, values: list[int] | list[tuple[int, int]]) -> Tensor:
        return upload(values, torch.int64, self._device)
