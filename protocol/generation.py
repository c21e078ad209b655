"""One generation as an engine sees it: tokens in, tokens out."""

from typing import Literal

from msgspec import Struct

from .images import IMAGES, Image

FinishReason = Literal["stop", "length"]


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How to choose tokens. The sender has validated every field and applied its defaults."""

    max_tokens: int
    seed: int  # in [0, 2**64)
    n: int = 1
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # on tokens of the prompt and of the output
    presence_penalty: float = 0.0  # these two on tokens of the output
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    bad_words: list[list[int]] = []  # runs of tokens that the output never completes
    min_tokens: int = 0  # no stop token is drawn before the output is this long
    stop_token_ids: frozenset[int] = frozenset()  # with the end-of-sequence ids, unless ignored
    logprobs: int | None = None  # score the chosen token and this many of the likeliest
    prompt_logprobs: int | None = None  # the same for each token of the prompt but the first
    grammar: str | None = None  # for llguidance; a stop token may follow where it is complete
    beam_search: bool = False  # with `n` beams
    length_penalty: float = 1.0

    @property
    def penalizes(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    @property
    def follows_output(self) -> bool:
        """Whether what may be drawn depends on the very last token."""
        return bool(self.grammar or self.bad_words)


class Request(Struct, frozen=True, kw_only=True, omit_defaults=True):
    prompt: list[int]
    sampling: Sampling
    priority: int = 0  # lower goes first
    cache_salt: str = ""
    adapter: str = ""  # a LoRA adapter's digest
    adapter_name: str = ""  # in --lora-dir, if it is to be loaded from there
    images: tuple[Image, ...] = ()

    @property
    def features(self) -> frozenset[str]:
        """What a node must list in order to generate this rightly."""
        used = {"bad_words": self.sampling.bad_words, IMAGES: self.images}
        return frozenset(feature for feature, value in used.items() if value)


class Logprobs(Struct, frozen=True, array_like=True):
    """Scores under the model's own distribution, before temperature or any filter."""

    chosen: float
    top: list[tuple[int, float]]


class Token(Struct, frozen=True, array_like=True):
    choice: int
    position: int  # among this choice's generated tokens, from 0
    id: int
    finish_reason: FinishReason | None = None  # "stop" when `id` is a stop token
    logprobs: Logprobs | None = None
    prompt_logprobs: list[Logprobs] | None = None  # on the first token that a request produces
