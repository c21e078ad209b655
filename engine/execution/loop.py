"""The step loop: the next step is planned and launched before the last one's tokens are read."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait

from ...scheduling.step import Step, StepResult
from .executor import Executor

Plan = Callable[[], Step | None]
Complete = Callable[[StepResult], None]


def steps_in_flight(overlap: bool, stages: int) -> int:
    """One for each stage, and one that the first can begin at once."""
    return stages + overlap


class StepLoop:
    """Never blocks unless asked to, so that an event loop can drive it."""

    def __init__(
        self,
        executor: Executor,
        plan: Plan,
        complete: Complete,
        on_step_done: Callable[[], object] = lambda: None,  # may be called on another thread
        *,
        overlap: bool,
        stages: int = 1,
    ) -> None:
        self._executor, self._plan, self._complete = executor, plan, complete
        self._depth = steps_in_flight(overlap, stages)
        self._on_step_done = on_step_done
        self._in_flight: deque[Future[StepResult]] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._in_flight)

    def advance(self) -> None:
        """Take in the steps that are done, and launch as many as may be in flight."""
        while self._in_flight and self._in_flight[0].done():
            self._complete(self._in_flight.popleft().result())
        while len(self._in_flight) < self._depth and (step := self._plan()):
            future = self._executor.launch(step)
            future.add_done_callback(lambda _: self._on_step_done())
            self._in_flight.append(future)

    def wait(self) -> None:
        """Block until `advance` has a step to take in."""
        if self._in_flight:
            wait([self._in_flight[0]])
