"""A production `NodeCore` whose steps take the time that a profile gives them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from ...kvtransfer.settings import FetchSettings
from ...node.core import NodeCore
from ...protocol.cluster import Role
from ...protocol.messages import Address, Output, ToNode
from ...scheduling.pace import pacer_for
from ...scheduling.sequence import Sequence, State
from ...scheduling.settings import SchedulerSettings
from ...scheduling.step import Sampled, Step
from .clock import Clock
from .profile import Profile
from .wire import SimulatedWire

OUTPUT_TOKEN = 0  # which no prompt holds
MAX_QUEUED = 1024
_RATE_MEMORY_STEPS = 20  # a node's measured rates have mostly forgotten what came before as many


class Listener(Protocol):
    def on_output(self, output: Output, at: float) -> None: ...

    def on_repeats(self, key: str, tokens: int) -> None:
        """That many more tokens have come, evenly spaced, the last one just now."""


@dataclass(eq=False)
class _Stretch:
    """A step, and the uneventful repeats of it that are not planned one by one."""

    step: Step
    members: list[Sequence]
    started_at: float
    step_s: float
    repeats: int

    @property
    def ends_at(self) -> float:
        return self.started_at + (self.repeats + 1) * self.step_s


class SimulatedNode:
    def __init__(
        self,
        name: str,
        role: Role,
        limits: SchedulerSettings,
        profile: Profile,
        clock: Clock,
        peers: Mapping[str, "SimulatedNode"],
        listener: Listener,
        *,
        skip_steps: bool = True,
    ) -> None:
        self.role, self.limits, self.profile, self.clock = role, limits, profile, clock
        # A pull is at most a second's worth, which keeps it well within the lease.
        pull_blocks = max(int(profile.fetch_tokens_per_s / limits.block_size), 1)
        rates = profile.prefill_tokens_per_s, profile.decode_step_s
        self.core = NodeCore(
            Address(name, 0, name),
            limits,
            FetchSettings(max_pull_blocks=pull_blocks),
            SimulatedWire(self, peers),
            profile.rates,
            vocab_size=2**32,
            max_queued=MAX_QUEUED,
            pacer=pacer_for(limits, rates, profile.stream_gap_s),
        )
        self.received = self.computed_tokens = self.generated_tokens = 0
        self.changed = False  # since the router last looked
        self.sending_until = self.receiving_until = 0.0
        self._listener, self._skip_steps = listener, skip_steps
        self._stretch: _Stretch | None = None

    def post(self, action: Callable[..., object], *arguments: Any) -> None:
        """Do it when a message sent now gets here."""
        self.clock.at(self.clock.now + self.profile.message_s, self._deliver, action, arguments)

    def handle(self, message: ToNode, *, submission: bool = False) -> None:
        self.received += submission
        self.core.handle(message, self.clock.now)

    def tick(self) -> None:
        fetching = bool(self.core.holder.pins or self.core.receiver.fetches)
        self.core.tick(self.clock.now)
        self.changed = True
        if fetching:
            self._wake()

    def _deliver(self, action: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        action(*arguments)
        self._wake()

    def _wake(self) -> None:
        self.changed, now = True, self.clock.now
        if (stretch := self._stretch) is None:
            if step := self.core.plan(now):
                self._launch(step)
        else:
            passed = int((now - stretch.started_at) / stretch.step_s)
            if passed < stretch.repeats and self._has_other_work(stretch):
                stretch.repeats = passed
                self.clock.at(stretch.ends_at, self._finish, stretch)
        self._report(now)

    def _has_other_work(self, stretch: _Stretch) -> bool:
        scheduler = self.core.scheduler
        running = [sequence for sequence in scheduler.admitted if sequence.state is State.RUNNING]
        return bool(scheduler.waiting) or running != stretch.members

    def _launch(self, step: Step) -> None:
        admitted = {sequence.id: sequence for sequence in self.core.scheduler.admitted}
        members = [admitted[chunk.sequence] for chunk in step.chunks]
        for chunk, sequence in zip(step.chunks, members, strict=True):
            self.computed_tokens += max(min(chunk.end, sequence.prompt_len) - chunk.start, 0)
        repeats = 0
        if self._skip_steps and step.num_tokens == len(members):
            repeats = min(map(self._uneventful_tokens, members))
        stretch = _Stretch(step, members, self.clock.now, self.profile.step_s(step), repeats)
        self._stretch = stretch
        self.clock.at(stretch.ends_at, self._finish, stretch)

    def _uneventful_tokens(self, sequence: Sequence) -> int:
        """How many may follow the planned one before the sequence needs a block, or ends."""
        if not sequence.pending or len(sequence.tokens) == sequence.prompt_len:
            return 0
        room = len(sequence.blocks) * self.limits.block_size - sequence.planned
        room -= bool(self.limits.state_slots)  # the step that ends a block may take a snapshot
        return max(min(room, sequence.max_len - len(sequence.tokens) - 2), 0)

    def _finish(self, stretch: _Stretch) -> None:
        if stretch is not self._stretch:
            return  # it was cut short
        self._stretch = None
        sampled = [Sampled(c.sequence, OUTPUT_TOKEN) for c in stretch.step.chunks if c.draw]
        self.generated_tokens += len(sampled) * (stretch.repeats + 1)
        self.core.complete(sampled, stretch.step_s, self.clock.now)
        keys = self._report(stretch.started_at + stretch.step_s)
        if stretch.repeats:
            self._repeat(stretch, keys)
        self._wake()

    def _repeat(self, stretch: _Stretch, keys: list[str]) -> None:
        tables, repeats = self.core.scheduler.cache, stretch.repeats
        for sequence in stretch.members:
            sequence.tokens += [OUTPUT_TOKEN] * repeats
            tables.fill(sequence, sequence.computed + repeats, "computed")
        for key in keys:
            self._listener.on_repeats(key, repeats)
        for _ in range(min(repeats, _RATE_MEMORY_STEPS)):
            self.core.meter.record_step(stretch.step, stretch.step_s)

    def _report(self, at: float) -> list[str]:
        outputs = self.core.take_outputs()
        for output in outputs:
            self._listener.on_output(output, at)
        return [output.key for output in outputs]
