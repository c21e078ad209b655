"""Anthropic's messages, events and errors."""

from typing import Literal

import msgspec
from msgspec import Struct

from ....common.errors import RequestError
from ....text.chat import JsonObject
from ....text.reader import Delta
from ....text.request_builder import Job
from ..blocks import Block, BlockReply, parsed_arguments
from ..dialect import Context, named_event, printable


class TextBlock(Struct, tag_field="type", tag="text"):
    text: str


class ThinkingBlock(Struct, tag_field="type", tag="thinking"):
    thinking: str
    signature: str | None = ""


class ToolUseBlock(Struct, tag_field="type", tag="tool_use"):
    id: str
    name: str
    input: JsonObject


OutputBlock = TextBlock | ThinkingBlock | ToolUseBlock


class MessageUsage(Struct):
    input_tokens: int  # those that did not come from the cache
    cache_read_input_tokens: int
    output_tokens: int
    cache_creation_input_tokens: int = 0


class AnthropicMessage(Struct):
    id: str
    model: str
    content: list[OutputBlock]
    stop_reason: str | None
    stop_sequence: str | None
    usage: MessageUsage
    type: Literal["message"] = "message"
    role: Literal["assistant"] = "assistant"


# Nothing checks it, but without one, clients drop a thought or send it back as someone's text.
_SIGNATURE = "unsigned"
_STOP_REASONS = {None: None, "stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTA_FIELDS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReply(BlockReply):
    def __init__(self, job: Job, stream: bool, context: Context) -> None:
        super().__init__(job, stream)
        self._context = context

    def opening(self) -> bytes:
        # The first token may have been read already; its events follow this one.
        empty = msgspec.structs.replace(
            self._body(), content=[], stop_reason=None, stop_sequence=None
        )
        return named_event({"type": "message_start", "message": empty})

    def closing(self) -> bytes:
        message = self._body()
        ending = {"stop_reason": message.stop_reason, "stop_sequence": message.stop_sequence}
        last = {"type": "message_delta", "delta": ending, "usage": message.usage}
        return named_event(last) + named_event({"type": "message_stop"})

    def failure(self, error: RequestError) -> bytes:
        return named_event(anthropic_error(error))

    def _block_started(self, block: Block) -> bytes:
        empty = _content(block, "")
        return named_event(
            {"type": "content_block_start", "index": block.index, "content_block": empty}
        )

    def _block_grew(self, block: Block, text: str) -> bytes:
        kind, key = _DELTA_FIELDS[block.kind]
        return _delta_event(block, {"type": kind, key: text})

    def _block_ended(self, block: Block) -> bytes:
        stop = named_event({"type": "content_block_stop", "index": block.index})
        if block.kind != "reasoning":
            return stop
        return _delta_event(block, {"type": "signature_delta", "signature": _SIGNATURE}) + stop

    def _body(self) -> AnthropicMessage:
        usage, last = self.usage, self.last
        at_stop_string = last.finish == "stop" and last.stop is not None
        return AnthropicMessage(
            f"msg_{self._context.request_id}",
            self._context.model,
            [_content(block, block.text, _SIGNATURE) for block in self.blocks],
            "stop_sequence" if at_stop_string else _STOP_REASONS[last.finish],
            last.stop if at_stop_string else None,
            MessageUsage(
                usage.prompt_tokens - usage.cached_tokens, usage.cached_tokens, usage.output_tokens
            ),
        )


def _delta_event(block: Block, change: JsonObject) -> bytes:
    return named_event({"type": "content_block_delta", "index": block.index, "delta": change})


def _content(block: Block, text: str, signature: str = "") -> OutputBlock:
    if block.kind != "call":
        return TextBlock(text) if block.kind == "text" else ThinkingBlock(text, signature)
    return ToolUseBlock(block.call_id, block.name, parsed_arguments(text))


def anthropic_error(error: RequestError) -> JsonObject:
    kinds = {
        401: "authentication_error",
        404: "not_found_error",
        413: "request_too_large",
        429: "rate_limit_error",
        503: "overloaded_error",
    }
    kind = kinds.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    described: JsonObject = {"type": kind, "message": printable(error.message)}
    if error.param == "thread":  # on this code, Anthropic's client sends the whole history instead
        described["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": described}


class PrewarmReply(MessagesReply):
    """To `max_tokens: 0`, which only fills the cache. An engine samples one token regardless."""

    def events(self, delta: Delta) -> bytes:
        return b""

    def _body(self) -> AnthropicMessage:
        self.blocks, self.last, self.usage.output_tokens = [], Delta(0, (), finish="length"), 0
        return super()._body()
