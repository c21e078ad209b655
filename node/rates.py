"""How fast this node has recently computed and fetched."""

from ..protocol.cluster import Rates
from ..scheduling.step import Step

_FORGETTING_PER_STEP = 0.9
_FETCH_HALF_LIFE_S = 60.0
_PRIOR_S = 0.01  # how much the assumed fetch rate weighs against measured seconds


class RateMeter:
    def __init__(self, assumed: Rates, stages: int = 1) -> None:
        """Seconds are one stage's. Prompts fill all of them at once, but a token passes each."""
        self._assumed, self._stages = assumed, stages
        self._step_s = assumed.decode_step_s
        self._computed_tokens = self._compute_s = self._tower_token_s = 0.0
        self._fetched_tokens = self._fetch_s = self._aged_at = 0.0

    def record_step(self, step: Step, seconds: float) -> None:
        keep = _FORGETTING_PER_STEP
        if step.num_tokens == len(step.chunks):
            self._step_s = keep * self._step_s + (1 - keep) * seconds
        elif step.num_tokens >= 32 + len(step.chunks) and self._shows_the_rate(step, seconds):
            self._computed_tokens = keep * self._computed_tokens + step.num_tokens
            self._compute_s = keep * self._compute_s + seconds

    def _shows_the_rate(self, step: Step, seconds: float) -> bool:
        """A short step mostly reads weights, so it can only show that the rate is higher."""
        is_faster = step.num_tokens > seconds * self.rates().compute_tokens_per_s
        return is_faster or seconds > 1.5 * self._step_s

    def record_tower(self, tokens: int, seconds: float) -> None:
        """Of all its images so far."""
        self._tower_token_s = seconds / tokens

    def record_fetch(self, tokens: float, seconds: float) -> None:
        self._fetched_tokens += tokens
        self._fetch_s += seconds

    def age(self, now: float) -> None:
        """Drift back to the assumed fetch rate, or one slow spell would end all fetching."""
        keep = 0.5 ** ((now - self._aged_at) / _FETCH_HALF_LIFE_S)
        self._fetched_tokens, self._fetch_s = keep * self._fetched_tokens, keep * self._fetch_s
        self._aged_at = now

    def rates(self) -> Rates:
        compute, fetch = self._assumed.compute_tokens_per_s, self._assumed.fetch_tokens_per_s
        return Rates(
            self._computed_tokens / self._compute_s if self._compute_s else compute,
            (self._fetched_tokens + fetch * _PRIOR_S) / (self._fetch_s + _PRIOR_S),
            self._step_s * self._stages,
            self._tower_token_s,
        )
