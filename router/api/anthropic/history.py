"""Anthropic's turns and tools, as a chat's."""

from typing import Any, Literal

from msgspec import Struct

from ....text.chat import (
    Function,
    FunctionCall,
    JsonObject,
    Message,
    Part,
    ToolCall,
    ToolName,
    left_out,
    marked_image,
)
from ....text.checked import bad_field, convert
from ..hosted import record_of


class AnthropicTool(Struct):
    type: str | None = None
    name: ToolName | None = None
    input_schema: JsonObject | None = None
    description: str | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class ToolChange(Struct):
    name: str | None = None
    definition: AnthropicTool | None = None


class InnerBlock(Part, omit_defaults=True):
    """The fields of every type of block, since new types keep coming."""

    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: JsonObject | None = None
    tool_use_id: str | None = None
    content: Any = None
    is_error: bool | None = None
    title: str | None = None
    url: str | None = None
    context: str | None = None
    source: str | JsonObject | None = None
    tool_name: str | None = None
    tool: ToolChange | None = None


class InputBlock(InnerBlock):
    content: str | list[InnerBlock] | JsonObject | None = None


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[InputBlock]


class Conversation:
    """Reads turns into `messages`, and follows which tools they load and remove."""

    def __init__(self, tools: list[AnthropicTool], turns: list[Turn]) -> None:
        self.messages: list[Message] = []
        self.hosted: list[str] = []
        self._tools: list[Function] = []
        self._deferred: set[str] = set()
        self._removed: set[str] = set()
        for index, tool in enumerate(tools):
            self._define(tool, f"tools[{index}]")
        if any(kind.startswith("tool_search") for kind in self.hosted):
            self._deferred.clear()  # nothing could find them
        last = max((i for i, turn in enumerate(turns) if turn.role != "system"), default=0)
        for index, turn in enumerate(turns):
            self._add_turn(turn, f"messages[{index}].content", index == last)

    def tools(self, chosen: str | None) -> list[Function]:
        hidden = (self._deferred | self._removed) - {chosen}
        return [tool for tool in self._tools if tool.name not in hidden]

    def _define(self, tool: AnthropicTool, param: str) -> None:
        if tool.type not in (None, "custom"):
            self.hosted.append(str(tool.type))
        elif tool.name is None or tool.input_schema is None:
            raise bad_field(f"{param}.{'input_schema' if tool.name else 'name'}", "required")
        else:
            self._tools.append(
                Function(tool.name, tool.description, tool.input_schema, tool.strict)
            )
            self._deferred |= {tool.name} if tool.defer_loading else set()

    def _load(self, name: str | None) -> None:
        self._deferred -= {name}
        self._removed -= {name}

    def _add_turn(self, turn: Turn, param: str, is_last: bool) -> None:
        """Tool results, which share a turn here, are messages of their own in a chat."""
        if isinstance(turn.content, str):
            self.messages.append(Message(turn.role, turn.content))
            return
        has_results = any(block.type == "tool_result" for block in turn.content)
        is_question = is_last and turn.role == "user" and not has_results
        texts, thoughts, calls = [], [], []
        for index, block in enumerate(turn.content):
            where = f"{param}[{index}]"
            if block.type in ("thinking", "redacted_thinking"):
                thoughts.append(block.thinking or "")
            elif block.type == "tool_use":
                if block.name is None:
                    raise bad_field(f"{where}.name", "required")
                calls.append(ToolCall(FunctionCall(block.name, block.input), block.id))
            elif block.type == "tool_result":
                result = self._text_of(block.content, f"{where}.content", refuse=False)
                result = f"Error: {result}" if block.is_error else result
                self.messages.append(Message("tool", result, tool_call_id=block.tool_use_id))
            else:
                texts.append(self._block_text(block, where, refuse=is_question))
        if texts or calls or not has_results:
            reasoning = "\n".join(filter(None, thoughts)) or None
            own = Message(turn.role, "\n".join(texts), None, reasoning, tool_calls=calls)
            self.messages.append(own)

    def _text_of(self, content: object, param: str, refuse: bool) -> str:
        if content is None or isinstance(content, str):
            return content or ""
        blocks = enumerate(convert(content, list[InnerBlock], param))
        return "\n".join(self._block_text(block, f"{param}[{i}]", refuse) for i, block in blocks)

    def _block_text(self, block: InnerBlock, param: str, refuse: bool) -> str:
        source = block.source if isinstance(block.source, dict) else {}
        match block.type:
            case "text" if block.text is None:
                raise bad_field(f"{param}.text", "required")
            case "text":
                return str(block.text)
            case "document" if source.get("type") in ("text", "content"):
                body = source.get("data", source.get("content"))
                parts = [block.title, block.context, self._text_of(body, f"{param}.source", refuse)]
            case "search_result":
                body = self._text_of(block.content, f"{param}.content", refuse)
                parts = [block.title, str(block.source or ""), body]
            case "compaction":
                return self._text_of(block.content, f"{param}.content", refuse)
            case "tool_reference":
                self._load(block.tool_name)
                return f"The tool {block.tool_name} can now be called."
            case "tool_addition" | "tool_removal":
                return self._change_tool(block, param)
            case "image":
                url = f"data:;base64,{source['data']}" if "data" in source else source.get("url")
                return marked_image(block.type, url, param if refuse else None)
            case "document":
                return left_out(block.type, param if refuse else None)
            case _:
                return record_of(block.name or block.type, block.input or block.content)
        return "\n".join(filter(None, parts))

    def _change_tool(self, block: InnerBlock, param: str) -> str:
        change = block.tool or ToolChange()
        name = change.definition.name if change.definition else change.name
        if name is None:
            return record_of(block.type, None)
        if block.type == "tool_removal":
            self._removed.add(name)
            return f"The tool {name} can no longer be called."
        if change.definition:
            self._tools = [tool for tool in self._tools if tool.name != name]
            self._define(change.definition, f"{param}.tool.definition")
        self._load(name)
        return f"The tool {name} can now be called."
