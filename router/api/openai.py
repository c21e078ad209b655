"""What OpenAI's two completion endpoints share."""

import time
from abc import abstractmethod
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Generic, Literal, TypeVar

from msgspec import Meta, Struct

from ...common.errors import RequestError
from ...protocol.generation import Logprobs
from ...text.chat import JsonObject
from ...text.checked import bad_field
from ...text.logprobs import PromptLogprobs, of_prompt
from ...text.options import Options, PositiveCount, StructuredOutputs, TopLogprobs
from ...text.reader import Delta, join_choices
from ...text.request_builder import Job
from .dialect import Context, Reply, encode, encoded_in_parts, printable

C = TypeVar("C")

# Fields about accounts, storage and billing, which change no token of a reply.
BOOKKEEPING = frozenset(
    {
        "user",
        "metadata",
        "store",
        "service_tier",
        "safety_identifier",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
    }
)


class JsonSchema(Struct):
    schema: JsonObject | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema: JsonObject | None = None  # where the Responses and Anthropic dialects put it

    def structured_outputs(self, param: str) -> StructuredOutputs | None:
        schema = self.json_schema.schema if self.json_schema else self.schema
        if self.type == "text":
            return None
        if schema is not None:
            return StructuredOutputs(json=schema)
        if self.type == "json_schema":
            raise bad_field(param, "json_schema needs a schema")
        return StructuredOutputs(json_object=True)


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class OpenAIBody(Options, kw_only=True):
    harmless: ClassVar[frozenset[str]] = BOOKKEEPING | {"request_id", "guided_decoding_backend"}
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {
        "spaces_between_special_tokens": (True, False),
    }

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    add_special_tokens: bool | None = None
    return_token_ids: bool = False
    prompt_logprobs: TopLogprobs | None = None
    best_of: PositiveCount | None = None
    guided_json: JsonObject | str | None = None  # vLLM's older names for `structured_outputs`
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], Meta(min_length=1)] | None = None
    guided_grammar: str | None = None

    def settle(self) -> str:
        """Turn other spellings into `Options`. Returns the field that gave the reply's format."""
        if self.best_of not in (None, 1, self.n):
            raise bad_field("best_of", "must equal n; use_beam_search finds the likeliest replies")
        if self.prompt_logprobs is not None and self.stream:
            raise bad_field("prompt_logprobs", "cannot be streamed")
        if self.max_tokens == -1:
            self.max_tokens = None

        formats = {"structured_outputs": self.structured_outputs}
        if self.response_format:
            formats["response_format"] = self.response_format.structured_outputs("response_format")
        for kind in ("json", "regex", "choice", "grammar"):
            if (value := getattr(self, f"guided_{kind}")) is not None:
                formats[f"guided_{kind}"] = StructuredOutputs(**{kind: value})
        param, *others = [name for name in formats if formats[name]] or ["structured_outputs"]
        if others:
            raise bad_field(others[0], f"cannot be used with {param}")
        self.structured_outputs = formats[param]
        return param


class PromptTokensDetails(Struct):
    cached_tokens: int


class CompletionUsage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class Completion(Struct, Generic[C], omit_defaults=True):
    id: str
    object: str
    created: int
    model: str
    choices: list[C]
    usage: CompletionUsage | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: PromptLogprobs | None = None


class OpenAIReply(Reply):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, jobs: list[Job], body: OpenAIBody, context: Context) -> None:
        super().__init__(jobs, body.stream)
        self._id = f"{self.id_prefix}-{context.request_id}"
        self._created = int(time.time())
        self._model = context.model
        self._stream_options = body.stream_options or StreamOptions()
        self._return_ids = body.return_token_ids
        self._logprobs = jobs[0].request.sampling.logprobs is not None
        self._vocabulary = context.builder.tokenizer.vocabulary
        self._prompt_top = body.prompt_logprobs
        self._prompt_logprobs: dict[int, PromptLogprobs] = {}  # by job

    @abstractmethod
    def _choice(self, delta: Delta) -> object: ...

    def take_prompt_scores(self, job: int, scores: list[Logprobs]) -> None:
        if self._prompt_top is not None:
            prompt = self.jobs[job].request.prompt
            entries = of_prompt(prompt, likeliest(scores, self._prompt_top), self._vocabulary)
            self._prompt_logprobs[job] = encoded_in_parts(entries)

    def events(self, delta: Delta) -> bytes:
        says_something = delta.text or delta.finish or delta.reasoning or delta.calls
        if says_something or self._logprobs or self._return_ids:
            return self._chunk([self._choice(delta)])
        return b""

    def closing(self) -> bytes:
        return (
            self._chunk([]) if self._stream_options.include_usage else b""
        ) + b"data: [DONE]\n\n"

    def failure(self, error: RequestError) -> bytes:
        return b"data: %b\n\ndata: [DONE]\n\n" % encode(openai_error(error))

    def whole(self, deltas: list[Delta]) -> Iterator[bytes]:
        for index, delta in enumerate(join_choices(deltas)):
            yield (b"," if index else b'{"choices":[') + encode(self._choice(delta))
        yield b"]," + encode(self._summary()).replace(b',"choices":[]', b"", 1).removeprefix(b"{")

    def _summary(self) -> Completion[Any]:
        """The whole reply but for its choices."""
        usage = self._usage()
        return Completion(self._id, self.whole_object, self._created, self._model, [], usage)

    def _chunk(self, choices: list[Any], prompt_ids: list[int] | None = None) -> bytes:
        usage = (
            self._usage() if not choices or self._stream_options.continuous_usage_stats else None
        )
        chunk = Completion(
            self._id, self.chunk_object, self._created, self._model, choices, usage, prompt_ids
        )
        return b"data: %b\n\n" % encode(chunk)

    def _usage(self) -> CompletionUsage:
        prompt, output = self.usage.prompt_tokens, self.usage.output_tokens
        details = PromptTokensDetails(self.usage.cached_tokens)
        return CompletionUsage(prompt, output, prompt + output, details)

    def _token_ids(self, delta: Delta) -> list[int] | None:
        return [token.id for token in delta.tokens] if self._return_ids else None


def likeliest(scores: list[Logprobs], count: int) -> Iterator[Logprobs]:
    """One request may ask for its prompt's scores twice, with two counts."""
    return (Logprobs(each.chosen, each.top[:count]) for each in scores)


def openai_error(error: RequestError) -> JsonObject:
    kinds = {401: "authentication_error", 429: "rate_limit_error"}
    kind = kinds.get(
        error.status, "invalid_request_error" if error.status < 500 else "server_error"
    )
    param = error.param and printable(error.param)
    message = printable(error.message)
    return {"error": {"message": message, "type": kind, "param": param, "code": error.code}}
