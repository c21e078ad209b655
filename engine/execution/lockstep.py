"""The step loop of replicas that share their experts.

Each has a scheduler of its own, but every layer of experts needs them all. So they step in
*rounds*, and one that has nothing to compute takes part with an empty step.
"""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial

from ...scheduling.step import Step, StepResult
from .executor import Executor
from .loop import Complete, Plan

_Round = list[tuple[Step, Future[StepResult]]]


class Lockstep:
    def __init__(self, executors: Sequence[Executor], depth: int, stages: int = 1) -> None:
        self._executors, self._depth, self._stages = executors, depth, stages
        self._planned: list[Step | None] = [None] * len(executors)
        self._plans, self._completions = list[Plan](), list[Complete]()
        self._listeners: list[Callable[[], object]] = []
        self._rounds: deque[_Round] = deque()

    def join(self, plan: Plan, complete: Complete, on_done: Callable[[], object]) -> "Lockstep":
        """Once for each replica, in their order. Any of them may then advance them all."""
        self._plans.append(plan)
        self._completions.append(complete)
        self._listeners.append(on_done)
        return self

    @property
    def busy(self) -> bool:
        return bool(self._rounds)

    def advance(self) -> None:
        while self._rounds and _is_over(self._rounds[0]):
            ended = self._rounds.popleft()
            for _, future in ended:
                if future.done():
                    future.result()  # the others may wait for ever for one that has failed
            for complete, (step, future) in zip(self._completions, ended, strict=True):
                if step.chunks:
                    complete(future.result())
        while len(self._rounds) < self._depth and (steps := self._next_round()):
            rows = tuple(max(step.num_tokens, 1) for step in steps)
            self._rounds.append(launched := [])
            for executor, step in zip(self._executors, steps, strict=True):
                step.rows = rows
                launched.append((step, executor.launch(step)))
            for _, future in launched:
                future.add_done_callback(partial(self._tell_all, launched))

    def _next_round(self) -> list[Step]:
        """It is held for a replica that needs its last tokens first, as for drafts or a grammar.

        That replica would otherwise sit out every other round. In a pipeline, any stream does.
        """
        plans = [step or plan() for step, plan in zip(self._planned, self._plans, strict=True)]
        last = self._rounds[-1] if self._rounds and self._stages == 1 else []
        is_held = any(old.chunks and not new for (old, _), new in zip(last, plans, strict=False))
        self._planned = plans if is_held else [None] * len(plans)
        return [step or Step() for step in plans] if any(plans) and not is_held else []

    def _tell_all(self, launched: _Round, _: Future[StepResult]) -> None:
        for listener in self._listeners if _is_over(launched) else ():
            listener()


def _is_over(launched: _Round) -> bool:
    done = [future for _, future in launched if future.done()]
    return len(done) == len(launched) or any(future.exception() for future in done)
