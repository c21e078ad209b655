"""The scheduler's unit: tokens that are known, and how many of them have KV."""

from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count

from ..cache.holding import Holding
from ..protocol.generation import Sampling

_ids = count()


class State(Enum):
    NEW = auto()  # not given to the scheduler yet
    WAITING = auto()  # for blocks
    LOADING = auto()  # has its blocks; something other than a step is filling them
    RUNNING = auto()
    DONE = auto()


@dataclass(eq=False, slots=True)
class Sequence(Holding):
    priority: int = 0
    adapter: str = ""
    adapter_name: str = ""  # only if it comes on demand
    sampling: Sampling | None = None  # without it, only the KV of `tokens` is wanted
    choice: int = 0
    max_len: int = 0  # sampling ends at this many tokens
    needs_history: bool = False  # each draw waits until all earlier tokens are known on the host
    scores_prompt: int | None = None  # `Sampling.prompt_logprobs`, until the prompt is scored
    loads: bool = False  # on admission it is LOADING, until `Scheduler.loaded`
    expected_reuse: int = 0  # tokens that it will probably not have to compute
    id: int = field(default_factory=_ids.__next__)
    arrival: int = -1  # the id of the first sequence of its request

    state: State = State.NEW
    pending: int = 0  # tokens that steps in flight are sampling

    admitted_at: float | None = None
    transfer_s: float = 0.0  # its last pull: the part of a fetch that nothing hides

    def __post_init__(self) -> None:
        if self.arrival < 0:
            self.arrival = self.id

    @property
    def rank(self) -> tuple[int, int, int]:
        """Lower is more important."""
        return self.priority, self.arrival, self.id

    @property
    def reusable(self) -> int:
        """A draw needs its last token computed."""
        if self.scores_prompt is not None:
            return 0
        return len(self.tokens) - (self.sampling is not None)

    @property
    def backlog(self) -> int:
        """How many tokens the next step could compute."""
        known = len(self.tokens) + self.pending
        if self.pending and (self.needs_history or known >= self.max_len):
            return 0
        return known - self.planned
