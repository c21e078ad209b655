"""Speculation: guessing a stream's next tokens, here from where its last few occurred before.

Drafts ride at the end of a planned chunk, on whatever budget and blocks are left over. They are no
part of their sequence until a draw agrees with them, so a wrong one needs no undoing.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator

from ..cache.manager import CacheManager
from .sequence import Sequence, State
from .settings import SchedulerSettings
from .step import Chunk, Step

_SHORTEST_MATCH, _LONGEST_MATCH = 3, 12
_FIRST_LENGTH = 2


class NgramGuesser:
    """One sequence's guesses. Right ones make it bolder, and wrong ones more careful."""

    def __init__(self, most: int) -> None:
        self._most, self._length, self._match = most, min(_FIRST_LENGTH, most), _SHORTEST_MATCH
        self._text = ""  # a character for each token, so that searching runs at the speed of C

    def guess(self, tokens: list[int]) -> list[int]:
        self._text += "".join(chr(token % sys.maxunicode) for token in tokens[len(self._text) :])
        text, following = self._text, list[int]()
        for match in self._match, 2 * self._match, 4 * self._match:
            if (found := text.rfind(text[-match:], 0, -1)) < 0:
                break
            following = tokens[found + match : found + match + self._length]
        # A match close to the end is a loop, which goes round again.
        return (following * self._length)[: self._length]

    def learn(self, right: bool) -> None:
        if right:
            self._length = min(self._length + 1, self._most)
            self._match = max(self._match - 1, _SHORTEST_MATCH)
        else:
            self._length = max(self._length // 2, 1)
            self._match = min(self._match + 2, _LONGEST_MATCH)


def can_check_drafts(chunk: Chunk, sequence: Sequence) -> bool:
    """Whether it is a stream's next token. A beam lives for one draw."""
    streams = chunk.draw and not chunk.draw.sampling.beam_search and len(chunk.tokens) == 1
    return bool(streams) and sequence.state is State.RUNNING


class Drafter(ABC):
    def __init__(self, settings: SchedulerSettings, cache: CacheManager) -> None:
        self.rounds = self.drafted = self.accepted = 0  # a round is one chunk's drafts
        self.seconds = 0.0
        self._settings, self._cache = settings, cache

    @abstractmethod
    def awaits(self, step: Step, members: list[Sequence]) -> bool:
        """Whether planning should wait for this step's tokens, which drafts start from."""

    @abstractmethod
    def extend(self, step: Step, members: list[Sequence], may_draft: bool) -> None:
        """For each step, once it is fully planned. It may have drafts if no other is in flight."""

    @abstractmethod
    def forget(self, sequence: Sequence) -> None: ...

    @abstractmethod
    def _learn(self, sequence: Sequence, right: bool) -> None: ...

    def record(self, step: Step, seconds: float, draft_seconds: float) -> None:
        """What a step took, and what making its drafts took before that."""
        self.seconds += draft_seconds

    def judge(self, sequence: Sequence, right: bool) -> None:
        """The token just appended was drawn in a draft's place."""
        self.accepted += right
        if sequence.state is not State.RUNNING:  # preempted, so its KV is gone
            return
        self._learn(sequence, right)
        if right:
            self._cache.fill(sequence, len(sequence.tokens), "computed")
        else:
            self._cache.drop_drafts(sequence)

    def _add(self, step: Step, chunk: Chunk, sequence: Sequence, guess: list[int]) -> int:
        """As much of it as there is room for. How much."""
        most = min(len(guess), self._room(step), sequence.max_len - chunk.end - 1)
        if count := self._cache.add_drafts(sequence, most, chunk.places) if most > 0 else 0:
            chunk.tokens, chunk.drafts = chunk.tokens + guess[:count], count
            chunk.blocks = sequence.blocks
            step.num_tokens += count
            step.num_drafts += count
            self.rounds, self.drafted = self.rounds + 1, self.drafted + count
        return count

    def _room(self, step: Step) -> int:
        settings = self._settings
        return min(settings.cheap_step_tokens, settings.max_num_batched_tokens) - step.num_tokens


class NgramDrafter(Drafter):
    def __init__(self, settings: SchedulerSettings, cache: CacheManager) -> None:
        super().__init__(settings, cache)
        self._guessers: dict[Sequence, NgramGuesser] = {}

    def awaits(self, step: Step, members: list[Sequence]) -> bool:
        return bool(step.num_drafts) or any(self._guesses(step, members))

    def extend(self, step: Step, members: list[Sequence], may_draft: bool) -> None:
        for chunk, sequence, guess in self._guesses(step, members) if may_draft else ():
            self._add(step, chunk, sequence, guess)

    def forget(self, sequence: Sequence) -> None:
        self._guessers.pop(sequence, None)

    def _learn(self, sequence: Sequence, right: bool) -> None:
        if guesser := self._guessers.get(sequence):
            guesser.learn(right)

    def _guesses(
        self, step: Step, members: list[Sequence]
    ) -> Iterator[tuple[Chunk, Sequence, list[int]]]:
        for chunk, sequence in zip(step.chunks, members, strict=True):
            if not self._settings.speculative_tokens or self._room(step) <= 0:
                return
            if can_check_drafts(chunk, sequence):
                if sequence not in self._guessers:
                    self._guessers[sequence] = NgramGuesser(self._settings.speculative_tokens)
                if guess := self._guessers[sequence].guess(sequence.tokens):
                    yield chunk, sequence, guess
