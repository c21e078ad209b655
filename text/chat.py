"""A conversation, in OpenAI's shape. The other dialects translate into it."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from ..common.errors import RequestError

MAX_TOOLS = 1024
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "refusal")

ToolName = Annotated[str, Meta(pattern=r"\A[\w.:/ -]{1,256}\Z")]
JsonObject = dict[str, Any]


class Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


Content = str | list[Part] | None


class FunctionCall(Struct):
    name: str
    arguments: str | JsonObject | None = None


class ToolCall(Struct):
    function: FunctionCall
    id: str | None = None


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None


class Function(Struct, omit_defaults=True):
    name: ToolName
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class Tool(Struct):
    function: Function
    type: Literal["function"] = "function"


class Chat(Struct, kw_only=True):
    messages: list[Message]
    tools: list[Function] = []
    tool_choice: Literal["auto", "none", "required"] = "auto"
    only_tool: str | None = None  # the one tool that the reply must call
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_arguments: JsonObject = {}
    param: str = "messages"  # the field to blame for the conversation as a whole

    @property
    def allows_several_calls(self) -> bool:
        return self.parallel_tool_calls and self.only_tool is None

    def callable_tools(self) -> list[Function]:
        if len(self.tools) > MAX_TOOLS:
            raise RequestError(f"tools: at most {MAX_TOOLS} are allowed", param="tools")
        tools = [tool for tool in self.tools if self.only_tool in (None, tool.name)]
        if self.tool_choice == "required" and not tools:
            wanted = "a tool" if self.only_tool is None else f"the tool {self.only_tool!r}"
            raise RequestError(f"tool_choice needs {wanted} in tools", param="tool_choice")
        return [] if self.tool_choice == "none" else tools


def text_of(content: Content, param: str) -> str:
    if not isinstance(content, list):
        return content or ""
    texts = []
    for index, part in enumerate(content):
        text = part.refusal if part.type == "refusal" else part.text
        if text is None or part.type not in _TEXT_PARTS:
            where = f"{param}[{index}]"
            raise RequestError(
                f"{where}: only text is supported, and this {part.type!r} part is not text",
                param=where,
            )
        texts.append(text)
    return "\n".join(texts)
