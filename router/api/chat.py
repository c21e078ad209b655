"""OpenAI's /v1/chat/completions."""

from typing import Any, ClassVar, Literal

from msgspec import Struct, field

from ...text.chat import Chat, JsonObject, Message, Tool
from ...text.checked import bad_field
from ...text.options import PositiveCount, TopLogprobs
from ...text.reader import Delta, join_calls
from ...text.request_builder import Extras
from ...text.tool_calls import Call
from .dialect import Context, Endpoint
from .openai import Completion, OpenAIBody, OpenAIReply


class FunctionName(Struct):
    name: str


class NamedToolChoice(Struct):
    function: FunctionName
    type: Literal["function"] = "function"


class ChatRequest(OpenAIBody, kw_only=True):
    harmless: ClassVar[frozenset[str]] = OpenAIBody.harmless | {"prediction"}
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = OpenAIBody.neutral | {
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "echo": (False,),
    }

    messages: list[Message]
    max_tokens: PositiveCount | None = None
    max_completion_tokens: PositiveCount | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: list[Tool] = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | NamedToolChoice = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: JsonObject = field(default_factory=dict)
    reasoning_effort: str | None = None


class TopLogprob(Struct):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(Struct):
    content: list[TokenLogprob]


class CalledFunction(Struct, omit_defaults=True):
    arguments: str
    name: str | None = None


class ReplyToolCall(Struct, omit_defaults=True):
    function: CalledFunction
    index: int | None = None
    id: str | None = None
    type: Literal["function"] | None = None


class ReplyMessage(Struct, omit_defaults=True):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str | None = None
    tool_calls: list[ReplyToolCall] | None = None


class MessageDelta(Struct, omit_defaults=True):
    role: Literal["assistant"] | None = None
    content: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ReplyToolCall] | None = None


class ChatChoice(Struct, omit_defaults=True):
    index: int
    message: ReplyMessage
    logprobs: ChatLogprobs | None
    finish_reason: str | None
    stop_reason: str | None = None
    token_ids: list[int] | None = None


class ChatChunkChoice(Struct, omit_defaults=True):
    index: int
    delta: MessageDelta
    logprobs: ChatLogprobs | None
    finish_reason: str | None
    stop_reason: str | None = None
    token_ids: list[int] | None = None


class ChatReply(OpenAIReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def opening(self) -> bytes:
        return b"".join(
            self._chunk(
                [ChatChunkChoice(choice, MessageDelta("assistant", ""), None, None)],
                self._prompt_ids() if choice == 0 else None,
            )
            for choice in range(self.jobs[0].request.sampling.n)
        )

    def whole(self, deltas: list[Delta]) -> Completion[ChatChoice]:
        completion = super().whole(deltas)
        completion.prompt_token_ids = self._prompt_ids()
        return completion

    def _prompt_ids(self) -> list[int] | None:
        return self.jobs[0].request.prompt if self._return_ids else None

    def _choice(self, delta: Delta) -> ChatChoice | ChatChunkChoice:
        calls = [self._call(call) for call in join_calls(delta.calls)] if delta.calls else None
        logprobs = self._scores(delta) if self._logprobs else None
        rest = logprobs, delta.finish, delta.stop, self._token_ids(delta)
        reasoning = delta.reasoning or None
        if self.stream:
            change = MessageDelta(None, delta.text or None, reasoning, calls)
            return ChatChunkChoice(delta.choice, change, *rest)
        content = None if calls and not delta.text else delta.text
        return ChatChoice(delta.choice, ReplyMessage("assistant", content, reasoning, calls), *rest)

    def _call(self, call: Call) -> ReplyToolCall:
        return ReplyToolCall(
            CalledFunction(call.arguments, call.name),
            call.index if self.stream else None,
            call.id,
            "function" if call.id else None,
        )

    def _scores(self, delta: Delta) -> ChatLogprobs:
        name, piece = self._vocabulary.name, self._vocabulary.piece
        content = []
        for token in delta.tokens:
            assert token.logprobs
            top = [TopLogprob(name(i), score, list(piece(i))) for i, score in token.logprobs.top]
            raw = list(piece(token.id))
            content.append(TokenLogprob(name(token.id), token.logprobs.chosen, raw, top))
        return ChatLogprobs(content)


def effort_arguments(effort: str | None) -> JsonObject:
    """A reasoning effort, in the variables that chat templates read."""
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}


def _prepare(body: ChatRequest, context: Context) -> ChatReply:
    if body.top_logprobs and not body.logprobs:
        raise bad_field("top_logprobs", "needs logprobs to be true")
    body.max_tokens = body.max_completion_tokens or body.max_tokens
    choice = body.tool_choice
    chat = Chat(
        messages=body.messages,
        tools=[tool.function for tool in body.tools],
        tool_choice=choice if isinstance(choice, str) else "required",
        only_tool=None if isinstance(choice, str) else choice.function.name,
        parallel_tool_calls=body.parallel_tool_calls,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        template_arguments=effort_arguments(body.reasoning_effort) | body.chat_template_kwargs,
    )
    extras = Extras(
        logprobs=body.top_logprobs if body.logprobs else None,
        add_special_tokens=body.add_special_tokens,
        format_param=body.adopt_response_format(),
    )
    return ChatReply([context.builder.chat(chat, body, extras)], body, context)


ENDPOINTS = [
    Endpoint(
        "/v1/chat/completions",
        "Answer a conversation (OpenAI)",
        ChatRequest,
        Completion[ChatChoice],
        _prepare,
        event=Completion[ChatChunkChoice],
    )
]
