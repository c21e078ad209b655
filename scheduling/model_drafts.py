"""Planning for a drafter that has weights. It makes its drafts within the step that checks them.

So a chunk only keeps places for them, and the step gets chunks for the drafter's own KV.
"""

from abc import abstractmethod
from collections.abc import Callable

from ..cache.drafted import DraftCache
from ..cache.manager import CacheManager
from .draft_gain import DraftGain
from .drafts import Drafter, NgramDrafter, can_check_drafts
from .sequence import Sequence
from .settings import SchedulerSettings
from .step import Chunk, Step


class ModelDrafter(Drafter):
    def __init__(self, settings: SchedulerSettings, cache: CacheManager) -> None:
        super().__init__(settings, cache)
        self.own = DraftCache(
            settings.num_blocks, settings.block_size, settings.enable_prefix_caching
        )
        self._gain = DraftGain(settings.cheap_step_tokens)

    def awaits(self, step: Step, members: list[Sequence]) -> bool:
        return bool(step.num_drafts or self._lengths(step, members))

    def record(self, step: Step, seconds: float, draft_seconds: float) -> None:
        super().record(step, seconds, draft_seconds)
        streams = len(step.chunks)
        if not seconds or self._is_full(step) or step.num_tokens > streams + step.num_drafts:
            return
        self._gain.record_step(streams, step.num_tokens, seconds)
        read = sum(len(chunk.tokens) for chunk in step.drafter)
        if step.num_drafts and read <= self._settings.cheap_step_tokens:
            self._gain.record_pass(draft_seconds / max(chunk.drafts for chunk in step.chunks))

    def forget(self, sequence: Sequence) -> None:
        self.own.release(sequence)
        self._gain.forget(sequence)

    def _learn(self, sequence: Sequence, right: bool) -> None:
        self._gain.judge(sequence, right)
        if right:
            self.own.accept(sequence)

    def _is_full(self, step: Step) -> bool:
        """It has no room for a draft for each chunk."""
        return 2 * len(step.chunks) > self._settings.cheap_step_tokens

    @abstractmethod
    def _is_ready(self, sequence: Sequence, streams: int) -> bool:
        """Whether the drafter has, or should get, what it needs to draft for it."""

    def _lengths(self, step: Step, members: list[Sequence]) -> dict[Sequence, int]:
        settings, room = self._settings, self._room(step)
        if room <= 0 or self._is_full(step):
            return {}
        most = {}
        for chunk, sequence in zip(step.chunks, members, strict=True):
            left = min(sequence.max_len - 1, settings.drafter_context) - chunk.end
            can = can_check_drafts(chunk, sequence) and self._is_ready(sequence, len(members))
            most[sequence] = min(settings.speculative_tokens, left) if can else 0
        return self._gain.lengths(most, step.num_tokens, room)


class SmallModelDrafter(ModelDrafter):
    """It needs only tokens, so it reads none until its drafts are wanted."""

    def extend(self, step: Step, members: list[Sequence], may_draft: bool) -> None:
        if not may_draft or not (lengths := self._lengths(step, members)):
            return
        budget = self._settings.max_num_batched_tokens
        for chunk, sequence in zip(step.chunks, members, strict=True):
            if sequence not in lengths or not budget:
                continue
            rows, known = self.own.open(sequence, chunk.start), chunk.end
            start, end = rows.filled, min(known, rows.filled + budget)
            if not self.own.reserve(rows, known + lengths[sequence] - 1):
                self.own.release(sequence)  # so that others can draft
                continue
            drafts = self._add(step, chunk, sequence, [0] * lengths[sequence] * (end == known))
            step.drafter.append(Chunk(sequence.id, start, sequence.tokens[start:end], rows.blocks))
            self.own.fill(sequence, end, guessed=max(drafts - 1, 0))  # it never reads its last
            budget -= end - start

    def _is_ready(self, sequence: Sequence, streams: int) -> bool:
        # After a hand-off, its first token is one short step away. Reading would hold that up.
        if (known := len(sequence.tokens)) == sequence.prompt_len:
            return False
        return self._gain.repays(sequence, known - self.own.filled(sequence, known - 1), streams)


class HeadDrafter(ModelDrafter):
    """A row pairs a token's hidden state with the next token. So it is made in the token's step.

    Where this node has not computed a token, and has no row cached, the head does without.
    """

    def __init__(self, settings: SchedulerSettings, cache: CacheManager) -> None:
        super().__init__(settings, cache)
        self._fed: set[Sequence] = set()  # in the last step, whose rows the next drafts start from

    def extend(self, step: Step, members: list[Sequence], may_draft: bool) -> None:
        lengths, self._fed = self._lengths(step, members) if may_draft else {}, set()
        if self._is_full(step):
            return
        for chunk, sequence in zip(step.chunks, members, strict=True):
            sampling, end, length = sequence.sampling, chunk.end, lengths.get(sequence, 0)
            if not sampling or sampling.beam_search or end > self._settings.drafter_context:
                continue
            rows = self.own.open(sequence, chunk.start)
            rows.skipped, rows.filled = rows.skipped + chunk.start - rows.filled, chunk.start
            if not self.own.reserve(rows, end + length):
                continue
            drafts = self._add(step, chunk, sequence, [0] * length)
            following = sequence.tokens[chunk.start + 1 : end + 1]
            following += [0] * (len(chunk.tokens) - len(following))  # the step draws these
            step.drafter.append(
                Chunk(sequence.id, chunk.start - rows.skipped, following, rows.blocks)
            )
            self.own.fill(sequence, end, guessed=drafts)
            self._fed.add(sequence)

    def forget(self, sequence: Sequence) -> None:
        super().forget(sequence)
        self._fed.discard(sequence)

    def _is_ready(self, sequence: Sequence, streams: int) -> bool:
        return sequence in self._fed


def drafter_for(settings: SchedulerSettings, cache: CacheManager) -> Drafter:
    kinds: dict[str, Callable[[SchedulerSettings, CacheManager], Drafter]]
    kinds = {"ngram": NgramDrafter, "small model": SmallModelDrafter, "head": HeadDrafter}
    return kinds[settings.drafter](settings, cache)
