"""A generation's life: admitted, getting its blocks, running, ended. No clock or I/O."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ..common.errors import RequestError
from ..kvtransfer.receiver import Receiver
from ..protocol.messages import Failure, Generate, Output, Source, Timings
from ..scheduling.generation import Generation, Generations
from ..scheduling.scheduler import Scheduler
from ..scheduling.sequence import Sequence, State
from ..scheduling.step import Result, Step


@dataclass
class Totals:
    """Each request counts once in the whole fleet: where its first token is made."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0


class DecodeRole:
    def __init__(self, scheduler: Scheduler, receiver: Receiver) -> None:
        self.generations = Generations(scheduler)
        self.totals = Totals()
        self.on_queue_time: Callable[[float], None] = lambda seconds: None
        self.outbox: list[Output] = []
        self.compiling: dict[str, tuple[Sequence, Source | None]] = {}  # wait for their grammar
        self._receiver = receiver
        # For generations without a first token: when they came, and their wait in the router.
        self._silent_since: dict[str, tuple[float, float]] = {}
        self._unstarted: set[str] = set()  # generations that have been in no step

    def submit(self, order: Generate, source: Source | None, now: float) -> None:
        try:
            generation = self.generations.start(order.key, order.request, order.outputs)
        except RequestError as error:
            self.fail(order.key, Failure("invalid", error.message, error.param, error.code))
            return
        generation.leader.shared_tokens = order.shared_tokens
        self._silent_since[order.key] = now, order.waited_s
        if order.request.sampling.grammar:
            self.outbox.append(Output(order.key))  # compiling, too, could kill the node
            self.compiling[order.key] = generation.leader, source
        else:
            self._enqueue(order.key, generation.leader, source, now)

    def grammar_is_ready(self, key: str, now: float) -> None:
        """Until now the generation has held nothing, so a slow compilation delays no other."""
        if waiting := self.compiling.pop(key, None):
            self._enqueue(key, *waiting, now)

    def cancel(self, key: str, choice: int | None = None) -> None:
        self.generations.cancel(key, choice)
        if key in self.compiling and self.compiling[key][0].state is State.DONE:
            del self.compiling[key]  # its other choices are with the scheduler now
        if key not in self.generations.active:
            self._silent_since.pop(key, None)
            self._unstarted.discard(key)

    def fail(self, key: str, failure: Failure) -> None:
        self.cancel(key)
        self.outbox.append(Output(key, failure=failure))

    def announce(self, step: Step) -> None:
        """Say whose first step this is: only from then on can a request be what kills the node."""
        for chunk in step.chunks if self._unstarted else ():
            generation = self.generations.owner(chunk.sequence)
            if generation and generation.key in self._unstarted:
                self._unstarted.remove(generation.key)
                self.outbox.append(Output(generation.key))

    def accept(self, results: Iterable[Result]) -> None:
        for generation, tokens in self.generations.accept(results).items():
            key, timings = generation.key, None
            if generation.failure:
                self.fail(key, Failure("invalid", generation.failure.message))
                continue
            if key in self._silent_since:
                timings = self._first_token(generation, *self._silent_since.pop(key))
            self.totals.generated_tokens += len(tokens)
            self.outbox.append(Output(key, tokens, timings, None, generation.leader.preemptions))

    def give_up_past(self, tokens: int) -> None:
        """Hand back the waiting generations that need room for more than `tokens`."""
        for key, generation in list(self.generations.active.items()):
            sequences = generation.sequences.values()
            if any(s.state is State.WAITING and len(s.tokens) > tokens for s in sequences):
                self.fail(key, Failure("unable", "too many KV blocks are in quarantine"))

    def _enqueue(self, key: str, leader: Sequence, source: Source | None, now: float) -> None:
        self._unstarted.add(key)
        self.outbox.append(Output(key, queued=True))
        self._receiver.schedule(leader, source, now)

    def _first_token(self, generation: Generation, submitted_at: float, waited_s: float) -> Timings:
        leader = generation.leader
        queue_s = (leader.admitted_at or submitted_at) - submitted_at
        if not generation.resumed:
            self.totals.prompt_tokens += leader.prompt_len
            self.totals.cached_tokens += leader.cached_tokens
            self.on_queue_time(waited_s + queue_s)
        return Timings(leader.cached_tokens, queue_s, leader.transfer_s)
