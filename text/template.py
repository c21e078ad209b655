"""A conversation to the text of a prompt, by the model's chat template."""

import inspect
import logging
from functools import cached_property
from itertools import groupby
from typing import Any

import msgspec

from ..common.errors import RequestError, StartupError
from .chat import Chat, Function, FunctionCall, JsonObject, Message, ToolCall, text_of
from .checked import bad_field
from .formats import Formats

log = logging.getLogger(__name__)


class ChatTemplate:
    """Rendered by transformers, in Jinja's sandbox."""

    def __init__(self, tokenizer: Any, formats: Formats, defaults: JsonObject) -> None:
        from transformers.utils.chat_template_utils import render_jinja_template

        self._tokenizer = tokenizer
        self._formats = formats
        self._defaults = defaults
        # A client's variable with one of these names would replace the template or its input.
        self._reserved = {"self", "messages"}.union(
            inspect.signature(tokenizer.apply_chat_template).parameters,
            inspect.signature(render_jinja_template).parameters,
        ) - {"documents"}
        if taken := self._reserved & defaults.keys():
            raise StartupError(f"--default-chat-template-kwargs may not set {min(taken)!r}")

    def render(self, chat: Chat) -> str:
        if not chat.messages:
            raise bad_field(chat.param, "must not be empty")
        if taken := self._reserved & chat.template_arguments.keys():
            raise bad_field("chat_template_kwargs", f"may not set {min(taken)!r}")
        messages = [self._plain(message, index) for index, message in enumerate(chat.messages)]
        messages = self._formats.history(messages)
        tools = [_described(tool) for tool in chat.tools]
        has_calls = any("tool_calls" in turn or turn["role"] == "tool" for turn in messages)
        if (tools or has_calls) and not self._knows_tools:
            offered = [] if chat.tool_choice == "none" else tools
            messages, tools = _spell_out_tools(messages, offered, self._formats), []
        text = self._apply(messages, tools, chat)
        if any(tool["function"]["name"] not in text for tool in tools):
            raise bad_field("tools", "the chat template leaves them out of this conversation")
        return text

    def _apply(self, messages: list[JsonObject], tools: list[JsonObject], chat: Chat) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                tokenize=False,
                add_generation_prompt=chat.add_generation_prompt
                and not chat.continue_final_message,
                continue_final_message=chat.continue_final_message,
                **self._defaults | chat.template_arguments,
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise bad_field(chat.param, f"refused by the chat template: {error}") from None
        return text

    def _plain(self, message: Message, index: int) -> JsonObject:
        if message.content is None and message.role not in ("assistant", "tool"):
            raise bad_field(f"messages[{index}].content", "required")
        plain = {
            "role": "system" if message.role == "developer" else message.role,
            "content": text_of(message.content, f"messages[{index}].content"),
            "name": message.name,
            "reasoning_content": message.reasoning_content or message.reasoning,
            "tool_calls": [self._plain_call(call) for call in message.tool_calls or ()] or None,
            "tool_call_id": message.tool_call_id,
        }
        return {key: value for key, value in plain.items() if value is not None}

    def _plain_call(self, call: ToolCall) -> JsonObject:
        function = {"name": call.function.name, "arguments": _parsed(call.function)}
        return {"id": call.id or "", "type": "function", "function": function}

    @cached_property
    def _knows_tools(self) -> bool:
        tool = Function("probe_tool", "A probe.", {"type": "object", "properties": {}})
        question = [{"role": "user", "content": "Hello"}]
        try:
            if tool.name in self._apply(question, [_described(tool)], Chat(messages=[])):
                return True
        except RequestError:
            pass
        log.warning("the chat template ignores tools, so they are described in the system message")
        return False


def _described(tool: Function) -> JsonObject:
    function = {
        "name": tool.name,
        "description": tool.description or "",
        "parameters": tool.parameters or {"type": "object", "properties": {}},
    }
    return {"type": "function", "function": function}


def _parsed(call: FunctionCall) -> object:
    """Templates expect an object. Arguments that were cut off stay the text that they are."""
    if not isinstance(call.arguments, str) or not call.arguments:
        return call.arguments or {}
    try:
        return msgspec.json.decode(call.arguments)
    except (msgspec.MsgspecError, RecursionError):
        return call.arguments


def _spell_out_tools(
    messages: list[JsonObject], tools: list[JsonObject], formats: Formats
) -> list[JsonObject]:
    """The same conversation in system, user and assistant text alone."""
    turns: list[JsonObject] = []
    for role, row in groupby(messages, key=lambda message: message["role"]):
        if role == "tool":
            results = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in row)
            turns.append({"role": "user", "content": "\n".join(results)})
            continue
        for message in row:
            calls = formats.write_calls(message.pop("tool_calls", ()))
            text = "\n".join(filter(None, [message["content"], calls]))
            turns.append(message | {"content": text})
    if tools:
        offer = formats.offer(tools)
        if turns[0]["role"] == "system":
            turns[0]["content"] += "\n\n" + offer
        else:
            turns.insert(0, {"role": "system", "content": offer})
    return turns
