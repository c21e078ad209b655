"""The scheduler's unit: tokens that are known, and how many of them have KV."""

from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count

from ..protocol.generation import Sampling
from ..protocol.hashing import BlockHash, chain_hashes

_ids = count()


class State(Enum):
    NEW = auto()  # not given to the scheduler yet
    WAITING = auto()  # for blocks
    LOADING = auto()  # has its blocks; something other than a step is filling them
    RUNNING = auto()
    DONE = auto()


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]
    prompt_len: int
    root: BlockHash
    priority: int = 0
    adapter: str = ""
    sampling: Sampling | None = None  # without it, only the KV of `tokens` is wanted
    choice: int = 0
    max_len: int = 0  # sampling ends at this many tokens
    needs_history: bool = False  # each draw waits until all earlier tokens are known on the host
    scores_prompt: int | None = None  # `Sampling.prompt_logprobs`, until the prompt is scored
    loads: bool = False  # on admission it is LOADING, until `Scheduler.loaded`
    expected_reuse: int = 0  # tokens that it will probably not have to compute
    cached_elsewhere: bool = False  # so its blocks go first in the eviction order when it is done
    id: int = field(default_factory=_ids.__next__)
    arrival: int = -1  # the id of the first sequence of its request

    state: State = State.NEW
    blocks: list[int] = field(default_factory=list)  # replaced, never changed: steps share it
    planned: int = 0  # tokens with KV once the steps in flight are done
    computed: int = 0  # tokens with KV now
    named_blocks: int = 0
    forked: bool = False  # as parent or child: nothing else shares a block that is still written
    pending: int = 0  # tokens that steps in flight are sampling
    steps_in_flight: int = 0

    reached: int = 0  # the most that `computed` has ever been
    cached_tokens: int = 0  # prompt tokens that no node computed for this sequence
    preemptions: int = 0
    admitted_at: float | None = None
    transfer_s: float = 0.0  # its last pull: the part of a fetch that nothing hides
    _hashes: list[BlockHash] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.arrival < 0:
            self.arrival = self.id

    @property
    def rank(self) -> tuple[int, int, int]:
        """Lower is more important."""
        return self.priority, self.arrival, self.id

    @property
    def reusable(self) -> int:
        """How many tokens may get their KV from a cache. A draw needs its last token computed."""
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

    def hashes(self, block_size: int) -> list[BlockHash]:
        """The names of its full blocks."""
        hashed = len(self._hashes) * block_size
        if hashed + block_size <= len(self.tokens):
            parent = self._hashes[-1] if self._hashes else self.root
            self._hashes += chain_hashes(parent, self.tokens[hashed:], block_size)
        return self._hashes

    def inherit_hashes(self, hashes: list[BlockHash]) -> None:
        """Take the names of leading blocks from someone who has already worked them out."""
        self._hashes = hashes
