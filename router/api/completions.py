"""OpenAI's /v1/completions."""

from collections.abc import Iterable
from typing import Any, ClassVar, cast

from msgspec import Struct

from ...protocol.generation import Logprobs
from ...text.checked import bad_field
from ...text.detokenizer import Detokenizer
from ...text.options import Count, TopLogprobs
from ...text.reader import Delta
from ...text.request_builder import Extras, Job
from .dialect import Context, Endpoint
from .openai import Completion, OpenAIBody, OpenAIReply

MAX_SEQUENCES = 2048  # prompts times n


class CompletionRequest(OpenAIBody, kw_only=True):
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = OpenAIBody.neutral | {"suffix": ("",)}

    prompt: str | list[str | int | list[int]]
    max_tokens: Count = 16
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
        self._started: set[int] = set()
        self._prompt_scores: dict[int, list[Logprobs]] = {}  # by job
        self._offsets: dict[int, _Offsets] = {}  # by choice

    def events(self, delta: Delta) -> bytes:
        if self._echoes and delta.choice not in self._started:
            return self._chunk([self._choice(delta)])
        return super().events(delta)

    def _choice(self, delta: Delta) -> CompletionChoice:
        job = delta.choice // self._n
        prompt = self.jobs[job].request.prompt
        first = delta.choice not in self._started
        if first:
            self._started.add(delta.choice)
            if (scores := delta.tokens[0].prompt_logprobs) is not None:
                self._prompt_scores[job] = scores
        if self._prompt_only:  # the engine sampled one token regardless
            self.usage.output_tokens -= 1
            delta = Delta(delta.choice, (), finish="length")

        echoing = first and bool(self._echoes)
        logprobs = None
        if self._logprobs:
            logprobs = CompletionLogprobs()
            if first:
                self._offsets[delta.choice] = _Offsets(
                    self.jobs[job], self._echoes[job] if echoing else None
                )
            if echoing:
                scored = zip(prompt, [None, *self._prompt_scores[job]], strict=True)
                self._add_scores(logprobs, delta.choice, scored)
            self._add_scores(logprobs, delta.choice, ((t.id, t.logprobs) for t in delta.tokens))
        return CompletionChoice(
            delta.choice,
            self._echoes[job] + delta.text if echoing else delta.text,
            logprobs,
            delta.finish,
            delta.stop,
            self._token_ids(delta),
            prompt if first and self._return_ids else None,
        )

    def _add_scores(
        self, into: CompletionLogprobs, choice: int, scored: Iterable[tuple[int, Logprobs | None]]
    ) -> None:
        name = self._vocabulary.name
        for token, scores in scored:
            top: dict[str, float] | None = None
            if scores:
                top = {}
                for other, score in [*scores.top, (token, scores.chosen)]:
                    top.setdefault(name(other), score)  # of two that read alike, keep the likelier
            into.tokens.append(name(token))
            into.token_logprobs.append(scores.chosen if scores else None)
            into.top_logprobs.append(top)
            into.text_offset.append(self._offsets[choice].of(token))


class _Offsets:
    """Where each token begins in its choice's text."""

    def __init__(self, job: Job, echo: str | None) -> None:
        reading = job.reading
        starts_text = echo is not None or reading.starts_text
        self._text = Detokenizer(reading.vocabulary, reading.hidden, starts_text)
        self._reading, self._echo = reading, echo or ""
        self._length = 0

    def of(self, token: int) -> int:
        offset = self._length
        self._length += len(self._text.feed(token))
        if token in self._reading.hidden:  # an echo keeps the special tokens that were written out
            name = self._reading.vocabulary.name(token)
            self._length += len(name) * self._echo.startswith(name, offset)
        return offset


def _prepare(body: CompletionRequest, context: Context) -> CompletionReply:
    extras = Extras(
        logprobs=body.logprobs,
        prompt_logprobs=body.logprobs if body.echo else None,
        add_special_tokens=body.add_special_tokens,
        format_param=body.adopt_response_format(),
    )
    jobs = context.builder.completions(body.prompts(), body, extras)
    return CompletionReply(jobs, body, context)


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
