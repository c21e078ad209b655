"""OpenAI's /v1/completions."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Annotated, cast

from msgspec import Meta, Struct

from ...protocol.generation import Logprobs
from ...text.checked import bad_field
from ...text.detokenizer import Detokenizer
from ...text.infill import Infill
from ...text.logprobs import PromptLogprobs
from ...text.options import TopLogprobs
from ...text.reader import Delta, Reading
from ...text.request_builder import Extras, Job
from .dialect import Context, Endpoint, encoded_in_parts
from .openai import Completion, OpenAIBody, OpenAIReply, likeliest
from .upload import MAX_BODY_BYTES

MAX_SEQUENCES = 2048  # prompts times n


class CompletionRequest(OpenAIBody, kw_only=True):
    prompt: str | list[str | int | list[int]]
    suffix: str = ""
    max_tokens: Annotated[int, Meta(ge=-1)] | None = 16
    echo: bool = False
    logprobs: TopLogprobs | None = None

    def prompts(self) -> list[str | list[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        kinds = set(map(type, self.prompt))
        if kinds <= {int}:
            return [cast(list[int], self.prompt)]
        if int in kinds:
            raise bad_field("prompt", "a list must hold token ids, or prompts, but not both")
        if len(self.prompt) * self.n > MAX_SEQUENCES:
            raise bad_field("prompt", f"prompts times n must be at most {MAX_SEQUENCES}")
        return cast(list[str | list[int]], self.prompt)


class CompletionLogprobs(Struct):
    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float] | None] = []
    text_offset: list[int] = []


class CompletionChoice(Struct, omit_defaults=True):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: str | None
    stop_reason: str | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: PromptLogprobs | None = None


class CompletionReply(OpenAIReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, jobs: list[Job], body: CompletionRequest, context: Context) -> None:
        super().__init__(jobs, body, context)
        self._n = body.n
        self._prompt_only = body.max_tokens == 0
        self._echoes: list[str] = []
        if body.echo:
            decode = context.builder.tokenizer.decode
            self._echoes = [
                prompt if isinstance(prompt, str) else decode(prompt, body.skip_special_tokens)
                for prompt in body.prompts()
            ]
        self._top = body.logprobs
        self._started: set[int] = set()
        self._echo_scores: dict[
            int, CompletionLogprobs
        ] = {}  # by job, until its last choice starts
        self._unstarted = [body.n] * len(jobs)
        self._offsets: dict[int, _Offsets] = {}  # by choice

    def take_prompt_scores(self, job: int, scores: list[Logprobs]) -> None:
        super().take_prompt_scores(job, scores)
        if self._echoes and self._top is not None:
            offsets = _Offsets(self.jobs[job].reading, 0, self._echoes[job])
            scored = chain([None], likeliest(scores, self._top))
            self._echo_scores[job] = self._table(self.jobs[job].request.prompt, scored, offsets)

    def events(self, delta: Delta) -> bytes:
        if self._echoes and delta.choice not in self._started:
            return self._chunk([self._choice(delta)])
        return super().events(delta)

    def _choice(self, delta: Delta) -> CompletionChoice:
        job = delta.choice // self._n
        first = delta.choice not in self._started
        self._started.add(delta.choice)
        if self._prompt_only:  # the engine sampled one token regardless
            self.usage.output_tokens -= 1
            delta = Delta(delta.choice, (), finish="length")
        echo = self._echoes[job] if first and self._echoes else ""
        if first and self._logprobs:
            self._offsets[delta.choice] = _Offsets(self.jobs[job].reading, len(echo))
        return CompletionChoice(
            delta.choice,
            echo + delta.text,
            self._scores(delta, job, first) if self._logprobs else None,
            delta.finish,
            delta.stop,
            self._token_ids(delta),
            self.jobs[job].request.prompt if first and self._return_ids else None,
            self._prompt_logprobs.get(job),
        )

    def _scores(self, delta: Delta, job: int, first: bool) -> CompletionLogprobs:
        ids, scores = [t.id for t in delta.tokens], (t.logprobs for t in delta.tokens)
        table = self._table(ids, scores, self._offsets[delta.choice])
        if first and self._echoes:
            self._unstarted[job] -= 1
            echo = self._echo_scores[job] if self._unstarted[job] else self._echo_scores.pop(job)
            for column in table.__struct_fields__:
                getattr(table, column)[:0] = getattr(echo, column)
        return table

    def _table(
        self, tokens: Sequence[int], scores: Iterable[Logprobs | None], offsets: "_Offsets"
    ) -> CompletionLogprobs:
        scored = list(zip(tokens, scores, strict=True))
        return CompletionLogprobs(
            encoded_in_parts(map(self._vocabulary.name, tokens)),
            encoded_in_parts(score.chosen if score else None for _, score in scored),
            encoded_in_parts(self._by_name(*pair) for pair in scored),
            encoded_in_parts(offsets.of(tokens)),
        )

    def _by_name(self, token: int, scores: Logprobs | None) -> dict[str, float] | None:
        if scores is None:
            return None
        top: dict[str, float] = {}
        for other, score in [*scores.top, (token, scores.chosen)]:
            top.setdefault(self._vocabulary.name(other), score)  # of two alike, keep the likelier
        return top


class _Offsets:
    """Where each token begins in its choice's text: in the `echo`, or from `start` on."""

    def __init__(self, reading: Reading, start: int, echo: str | None = None) -> None:
        starts_text = echo is not None or reading.starts_text
        self._text = Detokenizer(reading.vocabulary, reading.hidden, starts_text)
        self._reading, self._echo = reading, echo or ""
        self._length = start

    def of(self, tokens: Iterable[int]) -> Iterator[int]:
        for token in tokens:
            offset = self._length
            self._length += len(self._text.feed(token))
            if token in self._reading.hidden:  # an echo keeps special tokens that were written out
                name = self._reading.vocabulary.name(token)
                self._length += len(name) * self._echo.startswith(name, offset)
            yield offset


def _prepare(body: CompletionRequest, context: Context) -> CompletionReply:
    counts = body.logprobs if body.echo else None, body.prompt_logprobs
    extras = Extras(
        logprobs=body.logprobs,
        prompt_logprobs=max((count for count in counts if count is not None), default=None),
        add_special_tokens=body.add_special_tokens,
        format_param=body.settle(),
    )
    prompts = _around_suffix(body, context) if body.suffix else body.prompts()
    return CompletionReply(context.builder.completions(prompts, body, extras), body, context)


def _around_suffix(body: CompletionRequest, context: Context) -> list[str | list[int]]:
    """Also makes the reply stop where the model says that the middle ends."""
    tokenizer = context.builder.tokenizer
    infill = Infill.of(tokenizer.vocabulary)
    if body.echo:
        raise bad_field("suffix", "cannot be used with echo")
    prompts = body.prompts()
    if not all(isinstance(prompt, str) for prompt in prompts):
        raise bad_field("suffix", "needs a prompt of text, not of token ids")
    if len(prompts) * len(body.suffix) > MAX_BODY_BYTES:
        raise bad_field("suffix", f"times the prompts, must be at most {MAX_BODY_BYTES} characters")
    if not body.ignore_eos:
        body.stop_token_ids = body.stop_token_ids + infill.ends
    return [infill.prompt(str(prompt), body.suffix) for prompt in prompts]


ENDPOINTS = [
    Endpoint(
        "/v1/completions",
        "Continue a text (OpenAI)",
        CompletionRequest,
        Completion[CompletionChoice],
        _prepare,
        event=Completion[CompletionChoice],
    )
]
