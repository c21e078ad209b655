"""Speculation: guessing a stream's next tokens from where its last few occurred before.

Drafts ride at the end of a planned chunk, on whatever budget and blocks are left over. They are no
part of their sequence until a draw agrees with them, so a wrong one needs no undoing.
"""

import sys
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


class Drafter:
    def __init__(self, settings: SchedulerSettings, cache: CacheManager) -> None:
        self.drafted = self.accepted = 0
        self._settings, self._cache = settings, cache
        self._guessers: dict[Sequence, NgramGuesser] = {}

    def awaits(self, step: Step, members: list[Sequence]) -> bool:
        """Whether planning should wait for this step's tokens, which drafts start from."""
        return bool(step.num_drafts) or any(self._guesses(step, members))

    def extend(self, step: Step, members: list[Sequence]) -> None:
        """Add drafts to a step that is fully planned, and is the only one in flight."""
        for chunk, sequence, guess in self._guesses(step, members):
            most = min(len(guess), self._room(step), sequence.max_len - chunk.end - 1)
            if drafts := guess[: self._cache.add_drafts(sequence, most, chunk.places)]:
                chunk.tokens, chunk.drafts = chunk.tokens + drafts, len(drafts)
                chunk.blocks = sequence.blocks
                step.num_tokens += len(drafts)
                step.num_drafts += len(drafts)
                self.drafted += len(drafts)

    def judge(self, sequence: Sequence, right: bool) -> None:
        """The token just appended was drawn in a draft's place."""
        self.accepted += right
        self._guessers[sequence].learn(right)
        if sequence.state is not State.RUNNING:  # preempted, so its KV is gone
            return
        if right:
            self._cache.fill(sequence, len(sequence.tokens), "computed")
        else:
            self._cache.drop_drafts(sequence)

    def forget(self, sequence: Sequence) -> None:
        self._guessers.pop(sequence, None)

    def _guesses(
        self, step: Step, members: list[Sequence]
    ) -> Iterator[tuple[Chunk, Sequence, list[int]]]:
        for chunk, sequence in zip(step.chunks, members, strict=True):
            if not self._settings.speculative_tokens or self._room(step) <= 0:
                return
            streams = chunk.draw and len(chunk.tokens) == 1 and sequence.state is State.RUNNING
            if streams and not sequence.needs_history:
                if sequence not in self._guessers:
                    self._guessers[sequence] = NgramGuesser(self._settings.speculative_tokens)
                if guess := self._guessers[sequence].guess(sequence.tokens):
                    yield chunk, sequence, guess

    def _room(self, step: Step) -> int:
        settings = self._settings
        return min(settings.cheap_step_tokens, settings.max_num_batched_tokens) - step.num_tokens
