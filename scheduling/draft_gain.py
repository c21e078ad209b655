"""How many drafts pay, by what recent steps have cost and how often drafts have been right.

While nothing is drafted, nothing is learned. So every estimate then drifts towards a hopeful one,
until drafts are tried again.
"""

from .sequence import Sequence

# Before any measurement, as shares of a step.
_ROW_SHARE, _PASS_SHARE = 0.02, 0.05
_HOPE = 0.8  # that a draft is right
_DRIFT = 0.002  # for each step without drafts
_OVERLAP_SHARE = 0.05  # a step with drafts cannot be planned while the one before it runs
_COST_RATE, _OWN_RATE, _SHARED_RATE = 0.2, 0.07, 0.02  # how much one measurement counts
_LEAST_HORIZON = 256  # tokens that a stream is taken to have left, if it may


class DraftGain:
    def __init__(self, cheap_step_tokens: int) -> None:
        # A step takes `_base_s`, and `_row_s` for each token. The drafter takes `_pass_s` a depth.
        self._base_s, self._row_s, self._pass_s = 1 - _ROW_SHARE, _ROW_SHARE, _PASS_SHARE
        self._cheap_step_tokens, self._is_measured = cheap_step_tokens, False
        self._last: tuple[int, int, float] | None = None  # chunks, tokens and seconds
        self._chances: dict[Sequence, float] = {}
        self._usual_chance = _HOPE

    def lengths(self, most: dict[Sequence, int], tokens: int, room: int) -> dict[Sequence, int]:
        """For a step of so many `tokens`: draft after draft, while its tokens a second rise."""
        lengths: dict[Sequence, int] = {}
        made, seconds = float(len(most)), self._base_s + self._row_s * tokens
        toll, hopefuls = _OVERLAP_SHARE * seconds, sorted(most, key=self._chance, reverse=True)
        for depth in range(1, max(most.values(), default=0) + 1):
            rate = made / seconds
            worth = {s: self._chance(s) ** depth for s in hopefuls if most[s] >= depth}
            hopefuls = [s for s in worth if worth[s] > rate * self._row_s][:room]
            gain = sum(worth[sequence] for sequence in hopefuls)
            cost = toll + self._pass_s + self._row_s * len(hopefuls)
            if gain <= rate * cost:
                break
            lengths |= dict.fromkeys(hopefuls, depth)
            made, seconds, room, toll = made + gain, seconds + cost, room - len(hopefuls), 0
        return lengths

    def repays(self, sequence: Sequence, lacking: int, streams: int) -> bool:
        """Whether it will run long enough for the drafter to read the tokens that it lacks."""
        so_far = len(sequence.tokens) - sequence.prompt_len
        left = min(sequence.max_len - len(sequence.tokens), max(so_far, _LEAST_HORIZON))
        saved = left * self._chance(sequence) / 2 * self._base_s / streams
        return saved > 2 * self._pass_s * lacking / self._cheap_step_tokens

    def judge(self, sequence: Sequence, right: bool) -> None:
        chance = self._chance(sequence)
        self._chances[sequence] = chance + _OWN_RATE * (right - chance)
        self._usual_chance += _SHARED_RATE * (right - self._usual_chance)

    def forget(self, sequence: Sequence) -> None:
        self._chances.pop(sequence, None)

    def record_step(self, chunks: int, tokens: int, seconds: float) -> None:
        """Of a step of streams and their drafts, without the drafter's time."""
        if not self._is_measured:
            self._base_s, self._row_s = self._base_s * seconds, self._row_s * seconds
            self._pass_s, self._is_measured = self._pass_s * seconds, True
        # Only two steps in a row, of the same streams, differ in nothing but their drafts.
        if self._last and self._last[0] == chunks and (more := tokens - self._last[1]):
            (fewest, its_seconds), _ = sorted([self._last[1:], (tokens, seconds)])
            dearest = min(its_seconds / fewest, self._base_s + self._row_s)
            # Bounded alike on both sides, or noise would make dear rows seem cheap.
            error = min(max((seconds - self._last[2]) / more - self._row_s, -dearest), dearest)
            self._row_s += min(abs(more) / 4, 1.5) * _COST_RATE * error
            self._row_s = max(self._row_s, dearest / 1000)
        if self._row_s * tokens > seconds:  # rows have become cheaper, with or without drafts
            self._row_s = _towards(self._row_s, seconds / tokens)
        self._last = chunks, tokens, seconds
        self._base_s = _towards(self._base_s, max(seconds - self._row_s * tokens, seconds / 20))
        if tokens == chunks:
            self._drift()

    def record_pass(self, seconds: float) -> None:
        self._pass_s = _towards(self._pass_s, seconds)

    def _chance(self, sequence: Sequence) -> float:
        return self._chances.get(sequence, self._usual_chance)

    def _drift(self) -> None:
        self._row_s -= _DRIFT * (self._row_s - _ROW_SHARE * self._base_s)
        self._pass_s -= _DRIFT * (self._pass_s - _PASS_SHARE * self._base_s)
        self._usual_chance += _DRIFT / 2 * (_HOPE - self._usual_chance)
        for sequence, chance in self._chances.items():
            self._chances[sequence] += _DRIFT / 2 * (_HOPE - chance)


def _towards(estimate: float, measured: float) -> float:
    """One stall, or a kernel's compilation, must not end all drafting."""
    return estimate + _COST_RATE * (min(measured, 3 * estimate) - estimate)
