"""The Responses API's output items and events."""

import itertools
from typing import Any, Literal

import msgspec
from msgspec import Struct

from ....common.errors import RequestError
from ....text.chat import JsonObject
from ....text.request_builder import Job
from ....text.tool_calls import short_id
from ..blocks import Block, BlockReply, parsed_arguments
from ..custom_tools import CustomInput
from ..dialect import encode, named_event
from ..openai import openai_error
from .tools import Origin, ResponsesTool, ToolChoice

Status = Literal["in_progress", "completed", "incomplete", "failed", "cancelled"]


class OutputText(Struct, tag_field="type", tag="output_text"):
    text: str
    annotations: list[JsonObject] = []
    logprobs: list[JsonObject] = []


class ReasoningText(Struct, tag_field="type", tag="reasoning_text"):
    text: str


class MessageItem(Struct, tag_field="type", tag="message"):
    id: str
    status: Status
    content: list[OutputText]
    role: Literal["assistant"] = "assistant"


class ReasoningItem(Struct, tag_field="type", tag="reasoning"):
    id: str
    status: Status
    content: list[ReasoningText]
    summary: list[JsonObject] = []


class FunctionCallItem(Struct, tag_field="type", tag="function_call", omit_defaults=True):
    id: str
    status: Status
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class CustomCallItem(Struct, tag_field="type", tag="custom_tool_call", omit_defaults=True):
    id: str
    status: Status
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class ToolSearchItem(Struct, tag_field="type", tag="tool_search_call"):
    id: str
    status: Status
    call_id: str
    arguments: JsonObject
    execution: Literal["client"] = "client"


OutputItem = MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | ToolSearchItem


class ResponseUsage(Struct):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class ModelResponse(Struct, kw_only=True):
    id: str
    object: Literal["response"] = "response"
    created_at: int
    model: str
    status: Status = "in_progress"
    output: list[OutputItem] = []
    usage: ResponseUsage | None = None
    error: dict[str, str] | None = None
    incomplete_details: dict[str, str] | None = None
    instructions: str | None
    max_output_tokens: int | None
    temperature: float
    top_p: float
    tools: list[ResponsesTool]
    tool_choice: str | ToolChoice
    parallel_tool_calls: bool
    store: bool = False
    background: bool = False
    previous_response_id: str | None = None
    metadata: Any = None


_TEXT_STEMS = {"reasoning": "reasoning_text", "text": "output_text"}


class ResponsesReply(BlockReply):
    earlier = input = b"[]"  # if it is to be stored: its history and its own items, as JSON

    def __init__(
        self, job: Job, stream: bool, begun: ModelResponse, tools: dict[str, Origin]
    ) -> None:
        super().__init__(job, stream)
        self.begun, self._tools = begun, tools
        self._numbers = itertools.count()
        self._custom_input = CustomInput()  # of the block that is growing
        stages = ("created", "in_progress") if stream or begun.background else ()
        self._opening = b"".join(self._event(stage, response=self.begun) for stage in stages)

    def opening(self) -> bytes:
        return self._opening

    def closing(self) -> bytes:
        response = self._body()
        return self._event(response.status, response=response)

    def failure(self, error: RequestError) -> bytes:
        return failure_event(next(self._numbers), with_error(self._body(), error), error)

    def result(self) -> ModelResponse:
        return self._body()

    def history_with(self, response: ModelResponse) -> bytes:
        """What a response that follows this one begins with."""
        lists = self.earlier, self.input, encode(response.output)
        return b"[%b]" % b",".join(filter(None, (items[1:-1] for items in lists)))

    def number_from(self, number: int) -> None:
        self._numbers = itertools.count(number)

    def _block_started(self, block: Block) -> bytes:
        item = self._item(block, begun=True)
        events = self._event("output_item.added", output_index=block.index, item=item)
        if block.kind == "call":
            self._custom_input = CustomInput()
            return events
        return events + self._block_event("content_part.added", block, part=_part(block, ""))

    def _block_grew(self, block: Block, text: str) -> bytes:
        if block.kind != "call":
            return self._block_event(f"{_TEXT_STEMS[block.kind]}.delta", block, delta=text)
        match self._tools[block.name].kind:
            case "function":
                return self._block_event("function_call_arguments.delta", block, delta=text)
            case "custom":
                return self._custom_delta(block, self._custom_input.feed(text))
        return b""

    def _custom_delta(self, block: Block, text: str) -> bytes:
        return self._block_event("custom_tool_call_input.delta", block, delta=text) if text else b""

    def _block_ended(self, block: Block) -> bytes:
        item, text, events = self._item(block), block.text, b""
        if isinstance(item, FunctionCallItem):
            done = "function_call_arguments.done"
            events = self._block_event(done, block, name=item.name, arguments=text)
        elif isinstance(item, CustomCallItem):
            events = self._custom_delta(block, self._custom_input.flush())
            events += self._block_event("custom_tool_call_input.done", block, input=item.input)
        elif block.kind != "call":
            events = self._block_event(f"{_TEXT_STEMS[block.kind]}.done", block, text=text)
            events += self._block_event("content_part.done", block, part=_part(block, text))
        return events + self._event("output_item.done", output_index=block.index, item=item)

    def _block_event(self, name: str, block: Block, /, **fields: object) -> bytes:
        if block.kind != "call":
            fields["content_index"] = 0
        if name.startswith("output_text"):
            fields["logprobs"] = ()
        return self._event(name, item_id=self._item_id(block), output_index=block.index, **fields)

    def _event(self, name: str, /, **fields: object) -> bytes:
        return named_event(
            {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}
        )

    def _item_id(self, block: Block) -> str:
        return f"item_{self.begun.id.removeprefix('resp_')}_{block.index}"

    def _item(self, block: Block, begun: bool = False) -> OutputItem:
        cut = block is self.blocks[-1] and self.last.finish in ("length", None)
        status: Status = "in_progress" if begun else "incomplete" if cut else "completed"
        item_id, text = self._item_id(block), "" if begun else block.text
        if block.kind == "call":
            call_id = short_id(item_id.encode())  # the same on a router that takes it over
            return _call_item(item_id, status, call_id, self._tools[block.name], text)
        if block.kind == "text":
            return MessageItem(item_id, status, [] if begun else [OutputText(text)])
        return ReasoningItem(item_id, status, [] if begun else [ReasoningText(text)])

    def _body(self) -> ModelResponse:
        usage, cut = self.usage, self.last.finish == "length"
        return msgspec.structs.replace(
            self.begun,
            status="incomplete" if cut else "completed",
            incomplete_details={"reason": "max_output_tokens"} if cut else None,
            output=[self._item(block) for block in self.blocks],
            usage=ResponseUsage(
                usage.prompt_tokens,
                {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                usage.output_tokens,
                {"reasoning_tokens": self.reasoning_tokens},
                usage.prompt_tokens + usage.output_tokens,
            ),
        )


def with_error(response: ModelResponse, error: RequestError) -> ModelResponse:
    described = {"code": "server_error", "message": openai_error(error)["error"]["message"]}
    return msgspec.structs.replace(response, status="failed", error=described)


def failure_event(number: int, response: ModelResponse, error: RequestError) -> bytes:
    event = {"type": "response.failed", "sequence_number": number, "response": response}
    # The official client raises on an event with an "error" field, and on no other.
    return named_event(event | openai_error(error))


def _call_item(item_id: str, status: Status, call_id: str, tool: Origin, text: str) -> OutputItem:
    if tool.kind == "function":
        return FunctionCallItem(item_id, status, call_id, tool.name, text, tool.namespace)
    if tool.kind == "tool_search":
        return ToolSearchItem(item_id, status, call_id, parsed_arguments(text))
    reader = CustomInput()
    free_text = reader.feed(text) + reader.flush()
    return CustomCallItem(item_id, status, call_id, tool.name, free_text, tool.namespace)


def _part(block: Block, text: str) -> OutputText | ReasoningText:
    return OutputText(text) if block.kind == "text" else ReasoningText(text)
