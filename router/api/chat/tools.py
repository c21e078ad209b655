"""The tools of a chat completion, and the choice among them."""

from typing import Literal

from msgspec import Struct

from ....text.chat import Function, ToolName
from ....text.checked import bad_field
from ..custom_tools import InputFormat, as_function


class CustomFormat(Struct):
    grammar: InputFormat | None = None


class CustomTool(Struct):
    name: ToolName
    description: str | None = None
    format: CustomFormat | None = None


class ChatTool(Struct):
    type: Literal["function", "custom"] = "function"
    function: Function | None = None
    custom: CustomTool | None = None

    def offered(self, param: str) -> Function:
        match self:
            case ChatTool("function", function=Function() as function):
                return function
            case ChatTool("custom", custom=CustomTool(name, description, wanted)):
                return as_function(name, description, wanted.grammar if wanted else None)
        raise bad_field(f"{param}.{self.type}", "required")


class FunctionName(Struct):
    name: str


class NamedTool(Struct):
    function: FunctionName | None = None
    custom: FunctionName | None = None

    def name(self, param: str) -> str:
        if not (named := self.function or self.custom):
            raise bad_field(f"{param}.function", "required")
        return named.name


class AllowedTools(Struct):
    tools: list[NamedTool]
    mode: Literal["auto", "required"] = "auto"

    def names(self, param: str) -> frozenset[str]:
        return frozenset(tool.name(f"{param}.tools[{i}]") for i, tool in enumerate(self.tools))


class ToolChoice(Struct):
    type: Literal["function", "custom", "allowed_tools"] = "function"
    function: FunctionName | None = None
    custom: FunctionName | None = None
    allowed_tools: AllowedTools | None = None
