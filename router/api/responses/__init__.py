"""OpenAI's /v1/responses. Storing them is for `router/stored/`."""

import time
from typing import Any, ClassVar, Literal

import msgspec
from msgspec import Struct, field

from ....text.chat import Chat, JsonObject, Message
from ....text.checked import bad_field
from ....text.options import PositiveCount
from ....text.request_builder import Extras
from ..blocks import BlockBody
from ..dialect import Context, Endpoint, encode
from ..openai import BOOKKEEPING, ResponseFormat
from ..thinking import ReasoningConfig, first_given
from .history import InputItem, messages_of
from .reply import ModelResponse, ResponsesReply
from .tools import ResponsesTool, Toolbox, ToolChoice

NO_HISTORY = b"[]"


class TextConfig(Struct):
    format: ResponseFormat | None = None
    verbosity: str | None = None  # a hint, ignored


class ResponsesRequest(BlockBody, kw_only=True):
    harmless: ClassVar[frozenset[str]] = (BOOKKEEPING - {"store", "metadata"}) | {
        "stream_options",
        "max_tool_calls",
        "client_metadata",
        "context_management",
    }
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {"top_logprobs": (0,)}

    input: str | list[InputItem] = field(default_factory=list)  # a stored history may be all
    instructions: str | None = None
    max_output_tokens: PositiveCount | None = None
    tools: list[ResponsesTool] = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = field(default_factory=TextConfig)
    reasoning: ReasoningConfig = field(default_factory=ReasoningConfig)
    include: list[str] = field(default_factory=list)  # but for logprobs, parts that we never make
    truncation: Literal["disabled", "auto"] = "disabled"  # too long an input is refused either way
    previous_response_id: str | None = None
    store: bool = True
    background: bool = False
    metadata: Any = None

    @property
    def items(self) -> list[InputItem]:
        if isinstance(self.input, str):
            return [InputItem(role="user", content=self.input)]
        return self.input

    def check_storage(self, has_store: bool) -> None:
        if self.previous_response_id is not None and not has_store:
            problem = "this server has no --response-store; send the history as input"
            raise bad_field("previous_response_id", problem)
        if self.background and not has_store:
            raise bad_field("background", "this server has no --response-store")
        if self.background and not self.store:
            raise bad_field("background", "needs store to be true")

    def chat(self, toolbox: Toolbox, earlier: list[InputItem]) -> Chat:
        if "message.output_text.logprobs" in self.include:
            raise bad_field("include", "logprobs are given only by the two completion routes")
        if not (items := earlier + self.items):
            raise bad_field("input", "must not be empty")
        instructions = [Message("system", self.instructions)] if self.instructions else []
        chat = Chat(
            messages=instructions + messages_of(items, toolbox, len(earlier)),
            parallel_tool_calls=self.parallel_tool_calls,
            thinking=first_given(self.enable_thinking, self.reasoning.enabled),
            reasoning_effort=self.reasoning.effort,
            template_arguments=self.chat_template_kwargs,
            param="input",
        )
        choice = self.tool_choice
        if isinstance(choice, str):
            chat.tool_choice = choice
        elif choice.type == "allowed_tools":
            allowed = (name for tool in choice.tools or () for name in toolbox.names_of(tool))
            chat.tool_choice, chat.allowed_tools = choice.mode or "auto", frozenset(allowed)
        else:
            chat.tool_choice = "required"
            chat.only_tool = toolbox.name_of(choice.name or choice.type, choice.namespace)
        chat.tools = toolbox.functions(chat.only_tool)
        return chat


def prepare(body: ResponsesRequest, context: Context) -> ResponsesReply:
    body.check_storage(has_store := context.history is not None)
    earlier = msgspec.json.decode(context.history or NO_HISTORY, type=list[InputItem])
    param, wanted = "text.format", body.text.format
    options = body.options(
        max_tokens=body.max_output_tokens,
        thinking_token_budget=first_given(body.thinking_token_budget, body.reasoning.max_tokens),
        structured_outputs=wanted.structured_outputs(param) if wanted else None,
    )
    toolbox = Toolbox(body.tools)
    job = context.builder.chat(body.chat(toolbox, earlier), options, Extras(format_param=param))
    context.hosted_tools.leave_out(toolbox.hosted)
    begun = ModelResponse(
        id=f"resp_{context.request_id}",
        created_at=int(time.time()),
        model=context.model,
        instructions=body.instructions,
        max_output_tokens=body.max_output_tokens,
        temperature=job.request.sampling.temperature,
        top_p=job.request.sampling.top_p,
        tools=[tool for tool in body.tools if tool.type not in toolbox.hosted],
        tool_choice=body.tool_choice,
        parallel_tool_calls=body.parallel_tool_calls,
        store=has_store and body.store,
        background=body.background,
        previous_response_id=body.previous_response_id,
        metadata=msgspec.Raw(encode(body.metadata)),  # as objects, it could take 20 times as much
    )
    reply = ResponsesReply(job, body.stream, begun, toolbox.origins)
    if begun.store:
        reply.earlier, reply.input = context.history or NO_HISTORY, encode(body.items)
    return reply


ENDPOINTS = [
    Endpoint(
        "/v1/responses",
        "Answer a conversation (OpenAI Responses)",
        ResponsesRequest,
        ModelResponse,
        prepare,
        event=JsonObject,
    )
]
