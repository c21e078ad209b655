"""The Responses API's input items, as a chat's messages."""

from typing import Any, Literal

from msgspec import Struct

from ....text.chat import Content, FunctionCall, JsonObject, Message, Part, ToolCall, text_of
from ....text.checked import bad_field, convert
from ..hosted import record_of
from .tools import ResponsesTool, Toolbox

_CALLS = ("function_call", "custom_tool_call", "tool_search_call")


class OutputPart(Part, omit_defaults=True):
    type: str = ""  # a hosted shell's have none, but the two fields below
    stdout: str | None = None
    stderr: str | None = None


class InputItem(Struct, omit_defaults=True):
    """The fields of every type of item, since new types keep coming."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = None
    summary: Content = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | JsonObject | None = None
    input: Any = None
    output: str | list[OutputPart] | JsonObject | None = None
    tools: list[ResponsesTool] | None = None
    action: Any = None
    operation: Any = None


def messages_of(items: list[InputItem], toolbox: Toolbox, stored: int = 0) -> list[Message]:
    """Tools that the items load are added to the `toolbox`. The first `stored` were not sent."""
    messages: list[Message] = []
    for index, item in enumerate(items):
        param = f"input[{index - stored}]" if index >= stored else "previous_response_id"
        if item.type == "message" and item.role != "assistant":
            if item.role is None or item.content is None:
                raise bad_field(f"{param}.{'content' if item.role else 'role'}", "required")
            is_question = index == len(items) - 1 and not (messages and messages[-1].role == "tool")
            text = text_of(item.content, f"{param}.content" if is_question else None)
            messages.append(Message(item.role, text))
        elif item.type in ("message", "reasoning", *_CALLS):
            _add_to_reply(messages, item, toolbox, param)
        elif item.type in ("function_call_output", "custom_tool_call_output"):
            messages.append(Message("tool", _output_text(item), tool_call_id=item.call_id))
        elif item.type == "tool_search_output":
            found = ", ".join(toolbox.add(item.tools or [], f"{param}.tools"))
            result = f"These tools can now be called: {found}" if found else "No tool was found."
            messages.append(Message("tool", result, tool_call_id=item.call_id))
        elif item.type == "additional_tools":
            toolbox.add(item.tools or [], f"{param}.tools")
        elif item.type == "item_reference":
            raise bad_field(f"{param}.type", "not supported; send the item itself")
        else:
            details = [item.name, item.action, item.operation, item.arguments, item.output]
            record = record_of(item.type, list(filter(None, details)))
            is_reply = item.type.endswith("_call") and index < len(items) - 1
            messages.append(Message("assistant" if is_reply else "user", record))
    return messages


def _add_to_reply(messages: list[Message], item: InputItem, toolbox: Toolbox, param: str) -> None:
    """Reasoning, text and calls are items of their own here, and one assistant turn in a chat."""
    turn = messages[-1] if messages else None
    # What follows a call still belongs to its turn: the call's result must come next.
    said_before = turn and turn.content and not turn.tool_calls and item.type not in _CALLS
    if not turn or turn.role != "assistant" or said_before:
        messages.append(turn := Message("assistant"))
    if item.type == "message":
        turn.content = _lines(text_of(turn.content), text_of(item.content))
    elif item.type == "reasoning":
        turn.reasoning_content = _lines(
            turn.reasoning_content, text_of(item.content or item.summary)
        )
    else:
        turn.tool_calls = turn.tool_calls or []
        turn.tool_calls.append(ToolCall(_call(item, toolbox, param), item.call_id))


def _call(item: InputItem, toolbox: Toolbox, param: str) -> FunctionCall:
    name = "tool_search" if item.type == "tool_search_call" else item.name
    if name is None:
        raise bad_field(f"{param}.name", "required")
    arguments = {"input": item.input} if item.type == "custom_tool_call" else item.arguments
    call = {"name": toolbox.name_of(name, item.namespace), "arguments": arguments}
    return convert(call, FunctionCall, param)


def _output_text(item: InputItem) -> str:
    return text_of(list(item.output) if isinstance(item.output, list) else item.output)


def _lines(*texts: str | None) -> str:
    return "\n".join(filter(None, texts))
