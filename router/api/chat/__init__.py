"""OpenAI's /v1/chat/completions."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, field

from ....text.chat import Chat, Function, JsonObject, Message
from ....text.checked import bad_field
from ....text.options import TopLogprobs
from ....text.request_builder import Extras
from ..dialect import Context, Endpoint
from ..openai import Completion, OpenAIBody
from ..thinking import ReasoningConfig, ThinkingConfig, first_given
from .reply import ChatChoice, ChatChunkChoice, ChatReply
from .tools import AllowedTools, ChatTool, FunctionName, ToolChoice

TokenLimit = Annotated[int, Meta(ge=-1)]


class ChatRequest(OpenAIBody, kw_only=True):
    harmless: ClassVar[frozenset[str]] = OpenAIBody.harmless | {"prediction", "verbosity"}
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = OpenAIBody.neutral | {
        "modalities": (["text"],),
        "echo": (False,),
    }

    messages: list[Message]
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: list[ChatTool] = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    functions: list[Function] = field(default_factory=list)  # these two came before tools
    function_call: Literal["auto", "none"] | FunctionName | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: JsonObject = field(default_factory=dict)
    reasoning_effort: str | None = None
    reasoning: ReasoningConfig = field(default_factory=ReasoningConfig)
    thinking: bool | ThinkingConfig | None = None
    enable_thinking: bool | None = None
    include_reasoning: bool = True

    def chat(self) -> Chat:
        if self.functions and self.tools:
            raise bad_field("functions", "cannot be used with tools")
        switch = self.thinking.is_on if isinstance(self.thinking, ThinkingConfig) else self.thinking
        tools = [tool.offered(f"tools[{index}]") for index, tool in enumerate(self.tools)]
        chat = Chat(
            messages=self.messages,
            tools=self.functions or tools,
            parallel_tool_calls=self.parallel_tool_calls and not self.functions,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            thinking=first_given(switch, self.enable_thinking, self.reasoning.enabled),
            reasoning_effort=self.reasoning_effort or self.reasoning.effort,
            template_arguments=self.chat_template_kwargs,
        )
        match self.function_call or self.tool_choice:
            case "auto" | "none" | "required" as mode:
                chat.tool_choice = mode
            case (
                FunctionName(name)
                | ToolChoice("function", FunctionName(name))
                | ToolChoice("custom", custom=FunctionName(name))
            ):
                chat.tool_choice, chat.only_tool = "required", name
            case ToolChoice("allowed_tools", allowed_tools=AllowedTools() as allowed):
                chat.tool_choice = allowed.mode
                chat.allowed_tools = allowed.names("tool_choice.allowed_tools")
            case ToolChoice(kind):
                raise bad_field(f"tool_choice.{kind}", "required")
        return chat

    def settle(self) -> str:
        for name in ("max_tokens", "max_completion_tokens"):
            if getattr(self, name) == 0:
                raise bad_field(name, "must be at least 1, or -1 for no limit")
        if self.top_logprobs and not self.logprobs:
            raise bad_field("top_logprobs", "needs logprobs to be true")
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        budget = self.thinking.budget_tokens if isinstance(self.thinking, ThinkingConfig) else None
        self.thinking_token_budget = first_given(
            self.thinking_token_budget, budget, self.reasoning.max_tokens
        )
        return super().settle()


def _prepare(body: ChatRequest, context: Context) -> ChatReply:
    extras = Extras(
        logprobs=body.top_logprobs if body.logprobs else None,
        prompt_logprobs=body.prompt_logprobs,
        add_special_tokens=body.add_special_tokens,
        format_param=body.settle(),
    )
    return ChatReply(
        context.builder.chat(body.chat(), body, extras),
        body,
        context,
        shows_reasoning=body.include_reasoning and not body.reasoning.exclude,
        as_function_call=bool(body.functions),
        custom_tools={tool.custom.name for tool in body.tools if tool.custom},
    )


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
