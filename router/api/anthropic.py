"""Anthropic's /v1/messages."""

import re
from typing import Any, ClassVar, Literal

import msgspec
from msgspec import Struct, field

from ...common.errors import RequestError
from ...text.chat import (
    Chat,
    Content,
    Function,
    FunctionCall,
    JsonObject,
    Message,
    ToolCall,
    ToolName,
    text_of,
)
from ...text.checked import bad_field
from ...text.options import Count, PositiveCount, StopStringList
from ...text.request_builder import Extras, Job
from .blocks import Block, BlockBody, BlockReply
from .chat import effort_arguments
from .dialect import Context, Endpoint, named_event, printable
from .openai import ResponseFormat

# Claude Code starts its system prompt with this line. It differs each time, which defeats a cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class TextBlock(Struct, tag_field="type", tag="text"):
    text: str


class ThinkingBlock(Struct, tag_field="type", tag="thinking"):
    thinking: str
    signature: str | None = ""


class RedactedThinkingBlock(Struct, tag_field="type", tag="redacted_thinking"):
    pass


class ToolUseBlock(Struct, tag_field="type", tag="tool_use"):
    id: str
    name: str
    input: JsonObject


class ToolResultBlock(Struct, tag_field="type", tag="tool_result"):
    tool_use_id: str
    content: Content = None
    is_error: bool | None = None


OutputBlock = TextBlock | ThinkingBlock | ToolUseBlock


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[OutputBlock | RedactedThinkingBlock | ToolResultBlock]


class AnthropicTool(Struct):
    name: ToolName
    input_schema: JsonObject
    type: Literal["custom"] | None = None
    description: str | None = None
    strict: bool | None = None


class AnthropicToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None


class OutputConfig(Struct):
    effort: str | None = None
    format: ResponseFormat | None = None


class CountTokensRequest(BlockBody, kw_only=True):
    harmless: ClassVar[frozenset[str]] = frozenset(
        {
            "metadata",
            "service_tier",
            "speed",
            "inference_geo",
            "cache_control",
            "context_management",
            "diagnostics",
        }
    )
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {"mcp_servers": ([],)}

    messages: list[Turn]
    system: Content = None
    tools: list[AnthropicTool] = field(default_factory=list)
    tool_choice: AnthropicToolChoice = field(default_factory=AnthropicToolChoice)
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = field(default_factory=OutputConfig)

    def chat(self) -> Chat:
        if not self.messages:
            raise bad_field("messages", "must not be empty")
        system = _BILLING_LINE.sub("", text_of(self.system, "system"))
        messages = [Message("system", system)] if system else []
        for index, turn in enumerate(self.messages):
            messages += _messages_of(turn, f"messages[{index}].content")
        choice = self.tool_choice
        if choice.type == "tool" and not choice.name:
            raise bad_field("tool_choice.name", "required")
        arguments = effort_arguments(self.output_config.effort)
        if self.thinking:
            arguments["enable_thinking"] = self.thinking.type != "disabled"
        return Chat(
            messages=messages,
            tools=[Function(t.name, t.description, t.input_schema, t.strict) for t in self.tools],
            tool_choice=choice.type if choice.type in ("auto", "none") else "required",
            only_tool=choice.name if choice.type == "tool" else None,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            continue_final_message=self.messages[-1].role == "assistant",
            template_arguments=arguments | self.chat_template_kwargs,
        )


class MessagesRequest(CountTokensRequest, kw_only=True):
    max_tokens: PositiveCount
    stop_sequences: StopStringList = field(default_factory=list)


def _messages_of(turn: Turn, param: str) -> list[Message]:
    """Tool results, which share a turn here, are messages of their own in a chat."""
    if isinstance(turn.content, str):
        return [Message(turn.role, turn.content)]
    texts, thoughts, calls, results = [], [], [], []
    for index, block in enumerate(turn.content):
        if isinstance(block, TextBlock):
            texts.append(block.text)
        elif isinstance(block, ThinkingBlock):
            thoughts.append(block.thinking)
        elif isinstance(block, ToolUseBlock):
            calls.append(ToolCall(FunctionCall(block.name, block.input), block.id))
        elif isinstance(block, ToolResultBlock):
            result = text_of(block.content, f"{param}[{index}].content")
            result = f"Error: {result}" if block.is_error else result
            results.append(Message("tool", result, tool_call_id=block.tool_use_id))
    if results and not (texts or calls):
        return results
    reasoning = "\n".join(thoughts) or None
    own = Message(turn.role, "\n".join(texts), reasoning_content=reasoning, tool_calls=calls)
    return [*results, own]


class TokenCount(Struct):
    input_tokens: int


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
        change = {"type": kind, key: text}
        return named_event({"type": "content_block_delta", "index": block.index, "delta": change})

    def _block_ended(self, block: Block) -> bytes:
        return named_event({"type": "content_block_stop", "index": block.index})

    def _body(self) -> AnthropicMessage:
        usage, last = self.usage, self.last
        at_stop_string = last.finish == "stop" and last.stop is not None
        return AnthropicMessage(
            f"msg_{self._context.request_id}",
            self._context.model,
            [_content(block, block.text) for block in self.blocks],
            "stop_sequence" if at_stop_string else _STOP_REASONS[last.finish],
            last.stop if at_stop_string else None,
            MessageUsage(
                usage.prompt_tokens - usage.cached_tokens, usage.cached_tokens, usage.output_tokens
            ),
        )


def _content(block: Block, text: str) -> OutputBlock:
    if block.kind != "call":
        return TextBlock(text) if block.kind == "text" else ThinkingBlock(text)
    try:
        arguments = msgspec.json.decode(text, type=JsonObject)
    except (msgspec.MsgspecError, RecursionError):  # not begun, cut off or malformed
        arguments = {}
    return ToolUseBlock(block.call_id, block.name, arguments)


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


def _prepare(body: MessagesRequest, context: Context) -> MessagesReply:
    param, wanted = "output_config.format", body.output_config.format
    options = body.options(
        max_tokens=body.max_tokens,
        stop=body.stop_sequences,
        structured_outputs=wanted.structured_outputs(param) if wanted else None,
    )
    if body.thinking and body.thinking.budget_tokens is not None:
        options.thinking_token_budget = body.thinking.budget_tokens
    job = context.builder.chat(body.chat(), options, Extras(format_param=param))
    return MessagesReply(job, body.stream, context)


def _count(body: CountTokensRequest, context: Context) -> TokenCount:
    text = context.builder.tokenizer.template.render(body.chat())
    return TokenCount(len(context.builder.encode(text, False, "messages")))


ENDPOINTS = [
    Endpoint(
        "/v1/messages",
        "Answer a conversation (Anthropic)",
        MessagesRequest,
        AnthropicMessage,
        _prepare,
        event=JsonObject,
    ),
    Endpoint(
        "/v1/messages/count_tokens",
        "Count a conversation's tokens (Anthropic)",
        CountTokensRequest,
        TokenCount,
        _count,
    ),
]
