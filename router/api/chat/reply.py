"""A chat completion's choices and chunks."""

from collections.abc import Collection
from typing import Literal

from msgspec import Struct

from ....protocol.generation import Token
from ....text.reader import Delta, join_calls
from ....text.request_builder import Job
from ....text.tool_calls import Call
from ..custom_tools import CustomInput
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


class CalledCustomTool(Struct, omit_defaults=True):
    input: str
    name: str | None = None


class ReplyToolCall(Struct, omit_defaults=True):
    function: CalledFunction | None = None
    index: int | None = None
    id: str | None = None
    type: Literal["function", "custom"] | None = None
    custom: CalledCustomTool | None = None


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
        custom_tools: Collection[str],
    ) -> None:
        super().__init__([job], body, context)
        self._shows_reasoning, self._as_function_call = shows_reasoning, as_function_call
        self._custom_tools = custom_tools
        self._custom_inputs: dict[tuple[int, int], CustomInput] = {}  # by choice and call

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
        calls = self._calls(delta) if delta.calls or self._custom_inputs else None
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

    def _calls(self, delta: Delta) -> list[ReplyToolCall] | None:
        calls = {call.index: self._call(delta.choice, call) for call in join_calls(delta.calls)}
        for (choice, index), reader in self._custom_inputs.items() if delta.finish else ():
            if choice == delta.choice and (rest := reader.flush()):
                call = calls.setdefault(index, ReplyToolCall(index=index))
                call.custom = CalledCustomTool(rest, call.custom.name if call.custom else None)
        return list(calls.values()) or None

    def _call(self, choice: int, call: Call) -> ReplyToolCall:
        made = ReplyToolCall(index=call.index if self.stream else None, id=call.id)
        if call.name in self._custom_tools:
            self._custom_inputs[choice, call.index] = CustomInput()
        if reader := self._custom_inputs.get((choice, call.index)):
            made.custom = CalledCustomTool(reader.feed(call.arguments), call.name)
        else:
            made.function = CalledFunction(call.arguments, call.name)
        if call.id:
            made.type = "custom" if reader else "function"
        return made

    def _scored(self, token: Token) -> TokenLogprob:
        assert token.logprobs
        name, piece = self._vocabulary.name, self._vocabulary.piece
        top = [TopLogprob(name(i), score, list(piece(i))) for i, score in token.logprobs.top]
        return TokenLogprob(name(token.id), token.logprobs.chosen, list(piece(token.id)), top)
