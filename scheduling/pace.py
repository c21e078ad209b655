"""Keeping streams smooth: beside them, prompts get a step's spare seconds. No clock or I/O."""

from itertools import chain

from .sequence import Sequence, State
from .settings import SchedulerSettings
from .step import Chunk, Step
from .step_cost import StepCost

# Unless a gap is asked for. Each step pays for the streams, so a shorter one would cost throughput.
_USUAL_GAP_S, _LEAST_STREAM_STEPS = 0.12, 4
_PLAIN_STEPS_A_MEASUREMENT = 8  # steps without prompts are many, short and alike


class Allowance:
    """What is left for prompts in one step."""

    def __init__(self, cost: StepCost, seconds: float, least_tokens: int) -> None:
        self._cost, self._seconds, self._least_tokens = cost, seconds, least_tokens
        self.is_spent = False

    def tokens(self, start: int) -> int:
        """The most for a chunk that begins there."""
        return max(self._cost.prompt_tokens(start, max(self._seconds, 0)), self._least_tokens, 1)

    def spend(self, chunk: Chunk) -> None:
        self.is_spent = (tokens := len(chunk.tokens)) >= self.tokens(chunk.start)
        self._seconds -= self._cost.prompt_s(chunk.start, tokens)
        self._least_tokens -= tokens


class Pacer:
    """A node has one, since replicas step together: one's prompt stalls the others' streams."""

    def __init__(
        self, settings: SchedulerSettings, cost: StepCost, gap_s: float | None = None
    ) -> None:
        self._settings, self._cost, self._gap_s = settings, cost, gap_s
        self._watched: list[list[Sequence]] = []
        self._plain_steps = 0

    def watch(self, admitted: list[Sequence]) -> None:
        self._watched.append(admitted)

    def allowance(self, step: Step) -> Allowance | None:
        """For a step that has its streams so far. None if no stream would wait for it."""
        if not (streams := list(filter(_is_streaming, chain(*self._watched)))):
            return None
        # One that must see its token before it goes on sits out the other steps in flight.
        stages, cost = self._settings.stages, self._cost
        steps = stages + 1 if stages > 1 or any(each.needs_history for each in streams) else 1
        if self._gap_s:
            step_s = self._gap_s / steps
        else:
            step_s = max(_USUAL_GAP_S / steps, _LEAST_STREAM_STEPS * cost.seconds(step))
        return Allowance(cost, step_s - cost.work_s(step), self._settings.cheap_step_tokens)

    def record(self, step: Step, seconds: float) -> None:
        if seconds <= 0 or step.num_tokens < max(step.rows, default=0):
            return  # it waited for a busier replica
        if step.num_tokens == len(step.chunks) + step.num_drafts:
            self._plain_steps += 1
            if self._plain_steps % _PLAIN_STEPS_A_MEASUREMENT:
                return
        self._cost.record(step, seconds)


def pacer_for(
    settings: SchedulerSettings, rates: tuple[float, float], gap_s: float | None
) -> Pacer | None:
    """`rates` are prompt tokens a second, and seconds a decode step. A gap of 0 means no pacer."""
    return None if gap_s == 0 else Pacer(settings, StepCost(*rates), gap_s)


def _is_streaming(sequence: Sequence) -> bool:
    """It is past its prompt, and wants more than one token."""
    has_gaps = sequence.max_len > sequence.prompt_len + 1
    return has_gaps and sequence.state is State.RUNNING and sequence.backlog <= 1
