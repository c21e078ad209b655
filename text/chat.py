"""A conversation, in OpenAI's shape. The other dialects translate into it."""

import json
import secrets
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from ..common.errors import RequestError
from .checked import bad_field

MAX_TOOLS = 1024
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
_THOUGHT_PARTS = ("thinking", "redacted_thinking")
_IMAGE_PARTS = ("image_url", "input_image")
IMAGE_MARK = secrets.token_hex(12)

ToolName = Annotated[str, Meta(pattern=r"\A[\w.:/ -]{1,256}\Z")]
JsonObject = dict[str, Any]


class Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    thinking: Any = None
    image_url: Any = None  # the URL, or an object with it


Content = str | list[Part | str] | None


class FunctionCall(Struct):
    name: str
    arguments: str | JsonObject | None = None


class CustomCall(Struct):
    name: str
    input: str = ""


class ToolCall(Struct):
    function: FunctionCall | None = None
    id: str | None = None
    custom: CustomCall | None = None

    def called(self, param: str) -> FunctionCall:
        if self.custom:
            return FunctionCall(self.custom.name, {"input": self.custom.input})
        if not self.function:
            raise bad_field(f"{param}.function", "required")
        return self.function


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content | JsonObject = None  # an object only as a tool's result
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: FunctionCall | None = None  # with the role `function`, what came before tools

    @property
    def thoughts(self) -> str | None:
        parts = self.content if isinstance(self.content, list) else []
        said = (part.thinking for part in parts if isinstance(part, Part))
        within = "\n".join(thought for thought in said if isinstance(thought, str))
        return self.reasoning_content or self.reasoning or within or None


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
    allowed_tools: frozenset[str] | None = None  # the rest are shown too, which keeps the prefix
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    thinking: bool | None = None
    reasoning_effort: str | None = None
    template_arguments: JsonObject = {}
    param: str = "messages"  # the field to blame for the conversation as a whole

    @property
    def allows_several_calls(self) -> bool:
        return self.parallel_tool_calls and self.only_tool is None

    def is_new_question(self, index: int) -> bool:
        """Clients also pass a tool's images on in a user turn, just after its result."""
        if index != len(self.messages) - 1 or self.messages[index].role != "user":
            return False
        return index == 0 or self.messages[index - 1].role not in ("tool", "function")

    def callable_tools(self) -> list[Function]:
        if len(self.tools) > MAX_TOOLS:
            raise RequestError(f"tools: at most {MAX_TOOLS} are allowed", param="tools")
        tools = [tool for tool in self.tools if self.only_tool in (None, tool.name)]
        if self.allowed_tools is not None:
            tools = [tool for tool in tools if tool.name in self.allowed_tools]
        if self.tool_choice == "required" and not tools:
            wanted = "a tool" if self.only_tool is None else f"the tool {self.only_tool!r}"
            raise RequestError(f"tool_choice needs {wanted} in tools", param="tool_choice")
        return [] if self.tool_choice == "none" else tools


def text_of(content: Content | JsonObject, param: str | None = None) -> str:
    """A part that is not text becomes a note that says so. With a `param`, it is refused instead.

    Only a new question is refused: a client can take that back, but not its history.
    An image is only marked, since the model may take it.
    """
    if isinstance(content, dict):
        return json.dumps(content, ensure_ascii=False)
    if not isinstance(content, list):
        return content or ""
    texts = []
    for index, part in enumerate(content):
        if isinstance(part, str):
            part = Part("text", part)
        if part.type in _THOUGHT_PARTS:
            continue
        text = part.refusal if part.type == "refusal" else part.text
        if part.type in _IMAGE_PARTS:
            url = part.image_url.get("url") if isinstance(part.image_url, dict) else part.image_url
            text = marked_image(part.type, url, param and f"{param}[{index}]")
        elif text is None or part.type not in _TEXT_PARTS:
            text = left_out(part.type, param and f"{param}[{index}]")
        texts.append(text)
    return "\n".join(texts)


def marked_image(kind: str, url: object, param: str | None = None) -> str:
    """For `text.images` to find."""
    return f"{IMAGE_MARK}{kind} {param or ''} {url if isinstance(url, str) else ''}{IMAGE_MARK}"


def left_out(kind: str, param: str | None = None) -> str:
    if param:
        message = f"{param}: only text is supported, and this {kind!r} part is not text"
        raise RequestError(message, param=param)
    kind = kind.removeprefix("input_").removesuffix("_url")
    return f"[{kind} left out: this model reads only text]"
