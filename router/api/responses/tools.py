"""The Responses API's kinds of tool, each shown to the model as a plain function."""

from dataclasses import dataclass
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from ....text.chat import Function, JsonObject, ToolName
from ....text.checked import bad_field
from ..custom_tools import InputFormat, as_function

ToolKind = Literal["function", "custom", "tool_search"]


class ResponsesTool(Struct):
    type: str = "function"
    name: ToolName | None = None
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    format: InputFormat | None = None  # of a custom tool
    execution: str | None = None  # of a tool search
    tools: "list[ResponsesTool] | None" = None  # of a namespace


class NamedTool(Struct, omit_defaults=True):
    type: str
    name: str | None = None
    namespace: str | None = None


class ToolChoice(NamedTool):
    """One tool, or with the type `allowed_tools` several."""

    mode: Literal["auto", "required"] | None = None
    tools: list[NamedTool] | None = None


@dataclass(frozen=True)
class Origin:
    """A tool as the client knows it."""

    kind: ToolKind
    name: str
    namespace: str | None = None


class Toolbox:
    def __init__(self, tools: list[ResponsesTool]) -> None:
        self.hosted: set[str] = set()
        self.origins: dict[str, Origin] = {}  # by the name that the model knows
        self._names: dict[tuple[str | None, str], str] = {}
        self._functions: dict[str, Function] = {}
        self._deferred: set[str] = set()
        self.add(tools, "tools", found=False)
        if not any(origin.kind == "tool_search" for origin in self.origins.values()):
            self._deferred.clear()  # nothing could find them

    def add(self, tools: list[ResponsesTool], param: str, found: bool = True) -> list[str]:
        """Returns their names. Those that a search has `found` are no longer deferred."""
        names = []
        for index, tool in enumerate(tools):
            where = f"{param}[{index}]"
            if tool.type != "namespace":
                names.append(self._add(tool, None, where))
                continue
            for place, member in enumerate(tool.tools or ()):
                if place == 0:  # what describes them all is said once
                    described = "\n\n".join(filter(None, [tool.description, member.description]))
                    member = replace(member, description=described)
                names.append(self._add(member, tool.name, f"{where}.tools[{place}]"))
        if found:
            self._deferred.difference_update(names)
        return list(filter(None, names))

    def name_of(self, name: str, namespace: str | None) -> str:
        return self._names.get((namespace, name), name)

    def names_of(self, tool: NamedTool) -> list[str]:
        if tool.type == "namespace":
            return [name for name, origin in self.origins.items() if origin.namespace == tool.name]
        return [self.name_of(tool.name or tool.type, tool.namespace)]

    def functions(self, chosen: str | None) -> list[Function]:
        hidden = self._deferred - {chosen}
        return [function for name, function in self._functions.items() if name not in hidden]

    def _add(self, tool: ResponsesTool, namespace: str | None, param: str) -> str:
        if tool.type == "tool_search" and tool.execution == "client":
            origin = Origin("tool_search", tool.type)
        elif tool.type not in ("function", "custom"):
            self.hosted.add(tool.type)
            return ""
        elif tool.name is None:
            raise bad_field(f"{param}.name", "required")
        else:
            origin = Origin("custom" if tool.type == "custom" else "function", tool.name, namespace)

        name = self._names.get((namespace, origin.name))
        if name is None:
            # The first to have a name keeps it, so that a tool found later renames no other.
            name = origin.name
            while name in self.origins:
                name = f"{namespace or 'functions'}__{name}"
            self._names[namespace, origin.name] = name
        self.origins[name] = origin
        self._functions[name] = _function(name, tool)
        self._deferred |= {name} if tool.defer_loading else set()
        return name


def _function(name: str, tool: ResponsesTool) -> Function:
    if tool.type != "custom":
        return Function(name, tool.description, tool.parameters, tool.strict)
    return as_function(name, tool.description, tool.format)
