"""OpenAI's /v1/responses, without its storage."""

import itertools
import time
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
    text_of,
)
from ...text.checked import bad_field
from ...text.options import PositiveCount
from ...text.request_builder import Extras, Job
from .blocks import Block, BlockBody, BlockReply
from .chat import effort_arguments
from .dialect import Context, Endpoint, named_event
from .openai import BOOKKEEPING, ResponseFormat, openai_error


class InputItem(Struct):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: Content = None


class FunctionTool(Function, tag_field="type", tag="function", omit_defaults=False):
    pass


class FunctionChoice(Struct, tag_field="type", tag="function"):
    name: str


class TextConfig(Struct):
    format: ResponseFormat | None = None
    verbosity: Literal["medium"] | None = None


class ReasoningConfig(Struct):
    effort: str | None = None


class ResponsesRequest(BlockBody, kw_only=True):
    harmless: ClassVar[frozenset[str]] = BOOKKEEPING | {
        "stream_options",
        "max_tool_calls",
        "client_metadata",
    }
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {
        "background": (False,),
        "truncation": ("disabled",),
        "top_logprobs": (0,),
        "include": ([], ["reasoning.encrypted_content"]),
    }

    input: str | list[InputItem]
    instructions: str | None = None
    max_output_tokens: PositiveCount | None = None
    tools: list[FunctionTool] = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | FunctionChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = field(default_factory=TextConfig)
    reasoning: ReasoningConfig = field(default_factory=ReasoningConfig)
    previous_response_id: str | None = None

    def chat(self) -> Chat:
        if self.previous_response_id is not None:
            raise bad_field("previous_response_id", "nothing is stored; send the history as input")
        if self.input == []:
            raise bad_field("input", "must not be empty")
        items = self.input
        if isinstance(items, str):
            items = [InputItem(role="user", content=items)]
        messages = [Message("system", self.instructions)] if self.instructions else []
        for index, item in enumerate(items):
            _add_item(messages, item, f"input[{index}]")
        choice = self.tool_choice
        return Chat(
            messages=messages,
            tools=list(self.tools),
            tool_choice=choice if isinstance(choice, str) else "required",
            only_tool=None if isinstance(choice, str) else choice.name,
            parallel_tool_calls=self.parallel_tool_calls,
            template_arguments=effort_arguments(self.reasoning.effort) | self.chat_template_kwargs,
            param="input",
        )


def _add_item(messages: list[Message], item: InputItem, param: str) -> None:
    """Reasoning, text and calls are items of their own here, and one assistant turn in a chat."""
    if item.type == "function_call_output":
        output = text_of(item.output, f"{param}.output")
        messages.append(Message("tool", output, tool_call_id=item.call_id))
        return
    text = text_of(item.content, f"{param}.content")
    if item.type == "message" and item.role != "assistant":
        if item.role is None or item.content is None:
            raise bad_field(f"{param}.{'content' if item.role else 'role'}", "required")
        messages.append(Message(item.role, text))
        return
    turn = messages[-1] if messages else None
    if not turn or turn.role != "assistant" or (turn.content and item.type != "function_call"):
        messages.append(turn := Message("assistant"))
    if item.type == "message":
        turn.content = text
    elif item.type == "reasoning":
        turn.reasoning_content = text
    elif item.name is None:
        raise bad_field(f"{param}.name", "required")
    else:
        turn.tool_calls = turn.tool_calls or []
        turn.tool_calls.append(ToolCall(FunctionCall(item.name, item.arguments), item.call_id))


Status = Literal["in_progress", "completed", "incomplete", "failed"]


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


class FunctionCallItem(Struct, tag_field="type", tag="function_call"):
    id: str
    status: Status
    call_id: str
    name: str
    arguments: str


OutputItem = MessageItem | ReasoningItem | FunctionCallItem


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
    tools: list[FunctionTool]
    tool_choice: str | FunctionChoice
    parallel_tool_calls: bool
    store: bool = False


_EVENT_STEMS = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
}


class ResponsesReply(BlockReply):
    def __init__(self, job: Job, body: ResponsesRequest, context: Context) -> None:
        super().__init__(job, body.stream)
        self._request_id = context.request_id
        self._numbers = itertools.count()
        self._begun = ModelResponse(
            id=f"resp_{context.request_id}",
            created_at=int(time.time()),
            model=context.model,
            instructions=body.instructions,
            max_output_tokens=body.max_output_tokens,
            temperature=job.request.sampling.temperature,
            top_p=job.request.sampling.top_p,
            tools=body.tools,
            tool_choice=body.tool_choice,
            parallel_tool_calls=body.parallel_tool_calls,
        )
        stages = ("created", "in_progress") if body.stream else ()
        self._opening = b"".join(self._event(stage, response=self._begun) for stage in stages)

    def opening(self) -> bytes:
        return self._opening

    def closing(self) -> bytes:
        response = self._body()
        return self._event(response.status, response=response)

    def failure(self, error: RequestError) -> bytes:
        described = openai_error(error)["error"]
        response = self._body()
        response.status = "failed"
        response.error = {"code": "server_error", "message": described["message"]}
        # The official client raises on an event with an "error" field, and on no other.
        return self._event("failed", response=response, error=described)

    def _block_started(self, block: Block) -> bytes:
        item = self._item(block, begun=True)
        events = self._event("output_item.added", output_index=block.index, item=item)
        if block.kind == "call":
            return events
        return events + self._block_event("content_part.added", block, part=_part(block, ""))

    def _block_grew(self, block: Block, text: str) -> bytes:
        return self._block_event(f"{_EVENT_STEMS[block.kind]}.delta", block, delta=text)

    def _block_ended(self, block: Block) -> bytes:
        done, text = f"{_EVENT_STEMS[block.kind]}.done", block.text
        if block.kind == "call":
            events = self._block_event(done, block, name=block.name, arguments=text)
        else:
            events = self._block_event(done, block, text=text)
            events += self._block_event("content_part.done", block, part=_part(block, text))
        item = self._item(block)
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
        return f"item_{self._request_id}_{block.index}"

    def _item(self, block: Block, begun: bool = False) -> OutputItem:
        cut = block is self.blocks[-1] and self.last.finish in ("length", None)
        status: Status = "in_progress" if begun else "incomplete" if cut else "completed"
        item_id, text = self._item_id(block), "" if begun else block.text
        if block.kind == "call":
            return FunctionCallItem(item_id, status, block.call_id, block.name, text)
        if block.kind == "text":
            return MessageItem(item_id, status, [] if begun else [OutputText(text)])
        return ReasoningItem(item_id, status, [] if begun else [ReasoningText(text)])

    def _body(self) -> ModelResponse:
        usage, cut = self.usage, self.last.finish == "length"
        return msgspec.structs.replace(
            self._begun,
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


def _part(block: Block, text: str) -> OutputText | ReasoningText:
    return OutputText(text) if block.kind == "text" else ReasoningText(text)


def _prepare(body: ResponsesRequest, context: Context) -> ResponsesReply:
    param, wanted = "text.format", body.text.format
    options = body.options(
        max_tokens=body.max_output_tokens,
        structured_outputs=wanted.structured_outputs(param) if wanted else None,
    )
    job = context.builder.chat(body.chat(), options, Extras(format_param=param))
    return ResponsesReply(job, body, context)


ENDPOINTS = [
    Endpoint(
        "/v1/responses",
        "Answer a conversation (OpenAI Responses)",
        ResponsesRequest,
        ModelResponse,
        _prepare,
        event=JsonObject,
    )
]
