"""Keeping a sequence inside its grammar, by masking the tokens that would leave it."""

import functools
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

import numpy as np
import torch
from llguidance import LLMatcher
from torch import Tensor

from ...checkpoint.checkpoint import Checkpoint
from ...kernels.device import upload
from ...scheduling.step import SampleRequest
from ...text.loading import load_grammar_tokenizer
from ...text.trial import PARSER_LIMITS
from .recent import Recent

_COMPILED_KEPT = 256
# An ambiguous grammar gets slower with every token, and each step of the node waits for it.
_SECONDS_A_TOKEN, _SECONDS_SAVED_UP = 0.02, 0.5


@dataclass
class _Progress:
    matcher: LLMatcher
    consumed: int  # how many of the sequence's tokens, the prompt's included
    seconds_left: float = _SECONDS_SAVED_UP
    ahead: tuple[LLMatcher, list[int]] | None = None  # a copy, and what more it has consumed
    supposed_s: dict[int, float] = field(default_factory=dict)  # by how many tokens ahead

    def advance(self, new: list[int]) -> tuple[LLMatcher, bytes]:
        started, self.ahead = time.thread_time(), None
        self.matcher.consume_tokens(new)
        mask = self.matcher.compute_bitmask()
        drafted_s = sum(seconds for ahead, seconds in self.supposed_s.items() if ahead < len(new))
        earned = len(new) * _SECONDS_A_TOKEN - (time.thread_time() - started) - drafted_s
        self.consumed, self.supposed_s = self.consumed + len(new), {}
        self.seconds_left = min(self.seconds_left + earned, _SECONDS_SAVED_UP)
        if self.seconds_left < 0:
            raise ValueError(f"it takes over {_SECONDS_A_TOKEN * 1000:g} ms a token")
        return self.matcher, mask

    def suppose(self, new: list[int]) -> tuple[LLMatcher, bytes]:
        """Drafts may be wrong, so they spoil only a copy. Their time counts once they are right."""
        if not self.ahead or self.ahead[1] != new[: len(self.ahead[1])]:
            self.ahead = self.matcher.deep_copy(), []
        (matcher, consumed), started = self.ahead, time.thread_time()
        matcher.consume_tokens(new[len(consumed) :])
        self.ahead, mask = (matcher, new), matcher.compute_bitmask()
        if new:
            self.supposed_s[len(new)] = time.thread_time() - started
        return matcher, mask


class Grammars:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._threads = ThreadPoolExecutor(2, "grammar")
        # Now, beside the loading of the weights: reading a vocabulary holds the GIL.
        eos_token = min(checkpoint.eos_token_ids, default=None)
        folder, trusted = checkpoint.tokenizer_folder, checkpoint.options.trust_remote_code
        self._tokenizer = self._threads.submit(load_grammar_tokenizer, folder, eos_token, trusted)
        if not (folder / "tokenizer.json").exists():
            wait([self._tokenizer])  # it imports transformers, which two threads cannot do at once
        self._compiled = functools.lru_cache(_COMPILED_KEPT)(self._compile)
        self._progress = Recent[_Progress]()

    def prepare(self, grammar: str) -> Future[LLMatcher]:
        """Compile on another thread. A step compiles for itself any grammar that is not ready."""
        return self._threads.submit(self._compiled, grammar)

    def apply(self, logits: Tensor, draws: dict[int, SampleRequest]) -> dict[int, str]:
        """Returns the reason for each sequence whose grammar cannot go on."""
        self._progress.next_step()
        rows, masks, failures = [], [], {}
        for row, (sequence, draw) in enumerate(draws.items()):
            if draw.sampling.grammar:
                try:
                    masks.append(self._allowed(sequence, draw, logits.shape[-1]))
                    rows.append(row)
                except ValueError as error:
                    failures[sequence] = str(error)
        if rows:
            device = logits.device
            packed = upload(np.stack(masks), torch.uint8, device)
            bits = (packed[..., None] >> torch.arange(8, dtype=torch.uint8, device=device)) & 1
            forbidden = bits.flatten(1)[:, : logits.shape[-1]] == 0
            where = upload(rows, torch.int64, device)
            logits[where] = logits[where].masked_fill_(forbidden, -torch.inf)
        return failures

    def _allowed(self, sequence: int, draw: SampleRequest, vocab_size: int) -> np.ndarray:
        """One bit for each token."""
        assert draw.history is not None and draw.sampling.grammar
        sequence = sequence if draw.guessing_for is None else draw.guessing_for
        progress = self._progress.get(sequence)
        if progress is None:
            fresh = self._compiled(draw.sampling.grammar).deep_copy()
            progress = self._progress.put(sequence, _Progress(fresh, draw.prompt_len))
        follow = progress.advance if draw.guessing_for is None else progress.suppose
        matcher, mask = follow(draw.history[progress.consumed : draw.prompt_len + draw.position])
        packed = np.frombuffer(mask, np.uint8)
        if matcher.is_error():
            reason = matcher.get_error().partition("\n")[0]
            raise ValueError("it has too many rules" if "symbols.len()" in reason else reason)

        # Cut or padded to the model's vocabulary. The request says which tokens may end it.
        allowed = np.unpackbits(packed, count=vocab_size, bitorder="little")
        eos_token = self._tokenizer.result().eos_token
        allowed[eos_token : eos_token + 1] = 0
        if matcher.is_accepting():
            allowed[list(draw.sampling.stop_token_ids)] = 1
        if not allowed.any():
            raise ValueError("no token of this model can continue it")
        return np.packbits(allowed, bitorder="little")

    def _compile(self, grammar: str) -> LLMatcher:
        if error := self._tokenizer.exception():
            raise ValueError(f"the node cannot read the model's tokenizer: {error}")
        matcher = LLMatcher(self._tokenizer.result(), grammar, log_level=0, limits=PARSER_LIMITS)
        matcher.compute_bitmask()  # the first mask is the slow one, and copies inherit its work
        return matcher
