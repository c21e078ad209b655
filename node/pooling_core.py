"""Which jobs share a pooling node's next step. No clock, threads or I/O."""

import numpy as np
from numpy.typing import NDArray

from ..protocol.cluster import Load, NodeInfo, Rates
from ..protocol.messages import Cancel, Failure, Output, Pool, ToNode
from ..protocol.pooling import Text, count_tokens
from .duty import Duty

_FORGETTING_PER_STEP = 0.9


class PoolingCore:
    store = None  # it holds no blocks

    def __init__(self, info: NodeInfo, vocab_size: int, warm_tokens_per_s: float) -> None:
        self._info, self._vocab_size = info, vocab_size
        self.waiting: dict[str, Pool] = {}  # the oldest first
        self.running: list[Pool] = []
        self.tokens = 0  # of both
        self.leaving, self.duty = False, Duty()
        self._outbox: list[Output] = []
        self._computed_tokens, self._compute_s = warm_tokens_per_s / 100, 1 / 100

    @property
    def idle(self) -> bool:
        return not (self.waiting or self.running)

    def handle(self, message: ToNode) -> None:
        if isinstance(message, Cancel):
            if job := self.waiting.pop(message.key, None):
                self.tokens -= count_tokens(job.texts)
        elif not isinstance(message, Pool):
            self._refuse(message.key, Failure("unable", "the node's model does not generate"))
        elif self.leaving:
            self._refuse(message.key, Failure("unable", "the node is shutting down"))
        elif not (message.texts and all(map(self._fits, message.texts))):
            # A router may have a larger vocabulary or context than this node, during a rollout.
            self._refuse(message.key, Failure("invalid", "a text does not fit the node's model"))
        else:
            self.waiting[message.key] = message
            self.tokens += count_tokens(message.texts)

    def plan(self) -> list[Text]:
        """By priority and then arrival, for as long as whole jobs fit."""
        texts: list[Text] = []
        tokens = 0
        for job in sorted(self.waiting.values(), key=lambda job: job.priority):
            tokens += count_tokens(job.texts)
            seats = len(texts) + len(job.texts)
            if texts and (tokens > self._info.num_blocks or seats > self._info.max_num_seqs):
                break
            texts += job.texts
            self.running.append(self.waiting.pop(job.key))
            self._outbox.append(Output(job.key))  # should the node die now, it may be to blame
        return texts

    def complete(self, vectors: NDArray[np.float32], seconds: float) -> None:
        tokens = 0
        for job in self.running:
            own, vectors = vectors[: len(job.texts)], vectors[len(job.texts) :]
            self._outbox.append(Output(job.key, vectors=own.tobytes()))
            tokens += count_tokens(job.texts)
        self.running, self.tokens = [], self.tokens - tokens
        self._computed_tokens = _FORGETTING_PER_STEP * self._computed_tokens + tokens
        self._compute_s = _FORGETTING_PER_STEP * self._compute_s + seconds

    def take_outputs(self) -> list[Output]:
        outputs, self._outbox = self._outbox, []
        return outputs

    def load(self) -> Load:
        rate = self._computed_tokens / self._compute_s
        return Load(
            rates=Rates(rate, fetch_tokens_per_s=rate, decode_step_s=1 / rate),
            queued=len(self.waiting),
            queued_tokens=self.tokens,
            leaving=self.leaving,
        )

    def _refuse(self, key: str, failure: Failure) -> None:
        self._outbox.append(Output(key, failure=failure))

    def _fits(self, text: Text) -> bool:
        length = len(text.tokens)
        return (
            0 <= text.unpooled < length <= self._info.context_tokens
            and 0 <= text.second <= length
            and 0 <= min(text.tokens) <= max(text.tokens) < self._vocab_size
        )
