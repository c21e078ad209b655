"""A chat completion's choices and chunks."""

from typing import Literal

from msgspec import Struct

from ....protocol.generation import Token
from ....text.reader import Delta, join_calls
from ....text.request_builder import Job
from ....text.tool_calls import Call
from ..dialect import Context, encoded_in_parts
from ..openai import Completion, OpenAIBody, OpenAIReply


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
    function_call: CalledFunction | None = None


class MessageDelta(Struct, omit_defaults=True):
    role: Literal["assistant"] | None = None
    content: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ReplyToolCall] | None = None
    function_call: CalledFunction | None = None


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

    def __init__(
        self,
        job: Job,
        body: OpenAIBody,
        context: Context,
        *,
        shows_reasoning: bool,
        as_function_call: bool,
    ) -> None:
        super().__init__([job], body, context)
        self._shows_reasoning, self._as_function_call = shows_reasoning, as_function_call

    def opening(self) -> bytes:
        return b"".join(
            self._chunk(
                [ChatChunkChoice(choice, MessageDelta("assistant", ""), None, None)],
                self._prompt_ids() if choice == 0 else None,
            )
            for choice in range(self.jobs[0].request.sampling.n)
        )

    def _summary(self) -> Completion[ChatChoice]:
        completion = super()._summary()
        completion.prompt_token_ids = self._prompt_ids()
        completion.prompt_logprobs = self._prompt_logprobs.get(0)
        return completion

    def _prompt_ids(self) -> list[int] | None:
        return self.jobs[0].request.prompt if self._return_ids else None

    def _choice(self, delta: Delta) -> ChatChoice | ChatChunkChoice:
        calls = [self._call(call) for call in join_calls(delta.calls)] if delta.calls else None
        content = None if (calls or self.stream) and not delta.text else delta.text
        reasoning = delta.reasoning if delta.reasoning and self._shows_reasoning else None
        finish: str | None = delta.finish
        function_call = None
        if self._as_function_call:
            function_call, calls = calls[0].function if calls else None, None
            finish = "function_call" if finish == "tool_calls" else finish
        logprobs = None
        if self._logprobs:
            logprobs = ChatLogprobs(encoded_in_parts(map(self._scored, delta.tokens)))
        said = content, reasoning, calls, function_call
        rest = logprobs, finish, delta.stop, self._token_ids(delta)
        if self.stream:
            return ChatChunkChoice(delta.choice, MessageDelta(None, *said), *rest)
        return ChatChoice(delta.choice, ReplyMessage("assistant", *said), *rest)

    def _call(self, call: Call) -> ReplyToolCall:
        return ReplyToolCall(
            CalledFunction(call.arguments, call.name),
            call.index if self.stream else None,
            call.id,
            "function" if call.id else None,
        )

    def _scored(self, token: Token) -> TokenLogprob:
        assert token.logprobs
        name, piece = self._vocabulary.name, self._vocabulary.piece
        top = [TopLogprob(name(i), score, list(piece(i))) for i, score in token.logprobs.top]
        return TokenLogprob(name(token.id), token.logprobs.chosen, list(piece(token.id)), top)
