"""What the scheduler asks of the model, and what it gets back. Plain data."""

from msgspec import Struct

from ..cache.group import Places
from ..protocol.generation import Logprobs, Sampling
from ..protocol.images import Image

# In place of a token that the step before is still sampling.
PENDING = -1


class SampleRequest(Struct):
    """Sample one token after a chunk's last."""

    sampling: Sampling
    choice: int
    position: int  # among the generated tokens
    history: list[int] | None = None  # prompt and output so far, if the sampling depends on them
    prompt_len: int = 0
    guessing_for: int | None = None  # that sequence, if `history` may end in drafts


class Scoring(Struct):
    """Give the logprobs of the prompt tokens that follow a chunk's."""

    followers: list[int]
    top: int


class Chunk(Struct, array_like=True, omit_defaults=True):
    """Consecutive tokens of one sequence."""

    sequence: int
    start: int
    tokens: list[int]
    blocks: list[int]  # the sequence's, from its first
    draw: SampleRequest | None = None
    scoring: Scoring | None = None
    drafts: int = 0  # this many of the last tokens are guesses, and `draw` comes before them
    adapter: str = ""
    images: tuple[Image, ...] = ()  # those of its sequence that bear on these tokens
    places: Places | None = None  # in the cache groups beyond the first

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Step(Struct):
    chunks: list[Chunk] = []
    copies: list[tuple[int, int]] = []  # (from, to), made before the chunks are computed
    rows: tuple[int, ...] = ()  # that each replica computes meanwhile, if they share experts
    num_tokens: int = 0
    num_drafts: int = 0  # among those
    drafter: list[Chunk] = []  # for a drafter with weights, in its own pool. It fills in the drafts


class Sampled(Struct, array_like=True, tag=0):
    sequence: int
    token: int
    logprobs: Logprobs | None = None
    failure: str | None = None  # why its grammar cannot go on; `token` then means nothing
    as_drafted: bool | None = None  # None where there was no draft


class Scored(Struct, array_like=True, tag=1):
    sequence: int
    start: int  # the position that the first of `logprobs` follows
    logprobs: list[Logprobs]


Result = Sampled | Scored


class StepResult(Struct, frozen=True):
    sampled: list[Result]
    seconds: float  # in the last stage
    draft_seconds: float = 0.0  # before those
