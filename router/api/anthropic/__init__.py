"""Anthropic's /v1/messages."""

import re
from typing import Any, ClassVar, Literal

from msgspec import Struct, field

from ....text.chat import Chat, Content, JsonObject, Message, text_of
from ....text.checked import bad_field
from ....text.options import Count, StopStringList
from ....text.request_builder import Extras
from ..blocks import BlockBody
from ..dialect import Context, Endpoint
from ..openai import ResponseFormat
from ..thinking import ThinkingConfig
from .history import AnthropicTool, Conversation, Turn
from .reply import AnthropicMessage, MessagesReply, PrewarmReply, anthropic_error

__all__ = ["ENDPOINTS", "anthropic_error"]

# Claude Code starts its system prompt with this line. It differs each time, which defeats a cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class AnthropicToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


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
            "billing_policy",
            "fallbacks",
        }
    )
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {"mcp_servers": ([],)}

    messages: list[Turn]
    system: Content = None
    tools: list[AnthropicTool] = field(default_factory=list)
    tool_choice: AnthropicToolChoice = field(default_factory=AnthropicToolChoice)
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = field(default_factory=OutputConfig)

    def chat(self, context: Context) -> Chat:
        if not self.messages:
            raise bad_field("messages", "must not be empty")
        system = _BILLING_LINE.sub("", text_of(self.system, "system"))
        conversation = Conversation(self.tools, self.messages)
        context.hosted_tools.leave_out(conversation.hosted)
        choice = self.tool_choice
        if choice.type == "tool" and not choice.name:
            raise bad_field("tool_choice.name", "required")
        chosen = choice.name if choice.type == "tool" else None
        return Chat(
            messages=[Message("system", system)] * bool(system) + conversation.messages,
            tools=conversation.tools(chosen),
            tool_choice=choice.type if choice.type in ("auto", "none") else "required",
            only_tool=chosen,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            continue_final_message=self.messages[-1].role == "assistant",
            thinking=self.thinking.is_on if self.thinking else self.enable_thinking,
            reasoning_effort=self.output_config.effort,
            template_arguments=self.chat_template_kwargs,
        )


class MessagesRequest(CountTokensRequest, kw_only=True):
    max_tokens: Count
    stop_sequences: StopStringList = field(default_factory=list)


class TokenCount(Struct):
    input_tokens: int


def _prepare(body: MessagesRequest, context: Context) -> MessagesReply:
    param, wanted = "output_config.format", body.output_config.format
    options = body.options(
        max_tokens=body.max_tokens,
        stop=body.stop_sequences,
        structured_outputs=wanted.structured_outputs(param) if wanted else None,
    )
    if body.thinking and body.thinking.budget_tokens is not None:
        options.thinking_token_budget = body.thinking.budget_tokens
    job = context.builder.chat(body.chat(context), options, Extras(format_param=param))
    return (MessagesReply if body.max_tokens else PrewarmReply)(job, body.stream, context)


def _count(body: CountTokensRequest, context: Context) -> TokenCount:
    return TokenCount(len(context.builder.prompt_of(body.chat(context)).tokens))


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
