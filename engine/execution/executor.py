"""Whatever runs a scheduler's steps: a `Runner` alone, or ranks on this machine and on others."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from typing import Protocol

from ...scheduling.step import Step, StepResult
from .changes import StepWriter


class Executor(Protocol):
    def launch(self, step: Step) -> Future[StepResult]:
        """Never waits. Steps run, and end, in the order of their launches."""


class RankExecutor:
    def __init__(
        self,
        own: Executor | None,  # if one of the ranks is this process
        others: Sequence[Callable[[bytes], None]],
        next_result: Callable[[], Future[StepResult]] | None = None,  # if one of those samples
    ) -> None:
        self.steps, self.sent_bytes = {"work": 0, "idle": 0}, 0
        self._own, self._others, self._next_result = own, others, next_result
        self._writer = StepWriter(with_draws=next_result is not None)

    def launch(self, step: Step) -> Future[StepResult]:
        changes = self._writer.write(step)
        self.steps["work" if step.chunks else "idle"] += 1
        self.sent_bytes += len(changes) * len(self._others)
        for send in self._others:
            send(changes)
        own = self._own.launch(step) if self._own else None
        if not self._next_result:
            assert own
            return own
        result = self._next_result()
        if own:
            own.add_done_callback(partial(_pass_failure_on, result))
        return result


def _pass_failure_on(result: Future[StepResult], own: Future[StepResult]) -> None:
    if error := own.exception():
        with suppress(InvalidStateError):
            result.set_exception(error)
