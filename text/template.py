"""A conversation to the text of a prompt, by the model's chat template."""

import inspect
import json
import logging
from functools import cached_property
from itertools import groupby
from typing import Any

import msgspec

from ..common.errors import RequestError
from .chat import Chat, Function, FunctionCall, JsonObject, Message, ToolCall, text_of
from .checked import bad_field
from .reasoning import END_THINK
from .tool_calls import CallFormat, short_id

log = logging.getLogger(__name__)


class ChatTemplate:
    """Rendered by transformers, in Jinja's sandbox."""

    def __init__(self, tokenizer: Any, source: str, call_format: CallFormat) -> None:
        from transformers.utils.chat_template_utils import render_jinja_template

        self._tokenizer = tokenizer
        self.call_format = call_format
        self.thinks = END_THINK in source
        # A client's variable with one of these names would replace the template or its input.
        self._reserved = {"self", "messages"}.union(
            inspect.signature(tokenizer.apply_chat_template).parameters,
            inspect.signature(render_jinja_template).parameters,
        ) - {"documents"}

    def render(self, chat: Chat) -> str:
        if not chat.messages:
            raise bad_field(chat.param, "must not be empty")
        if taken := self._reserved & chat.template_arguments.keys():
            raise bad_field("chat_template_kwargs", f"may not set {min(taken)!r}")
        messages = [self._plain(message, index) for index, message in enumerate(chat.messages)]
        tools = [_described(tool) for tool in chat.tools]
        has_calls = any("tool_calls" in turn or turn["role"] == "tool" for turn in messages)
        if (tools or has_calls) and not self._knows_tools:
            offered = [] if chat.tool_choice == "none" else tools
            messages, tools = _spell_out_tools(messages, offered, self.call_format), []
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
                **chat.template_arguments,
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
            "tool_call_id": self._call_id(message.tool_call_id),
        }
        return {key: value for key, value in plain.items() if value is not None}

    def _plain_call(self, call: ToolCall) -> JsonObject:
        function = {"name": call.function.name, "arguments": _parsed(call.function)}
        return {"id": self._call_id(call.id) or "", "type": "function", "function": function}

    def _call_id(self, given: str | None) -> str | None:
        if given and self.call_format.short_ids and not (len(given) == 9 and given.isalnum()):
            return short_id(given.encode())
        return given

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
    messages: list[JsonObject], tools: list[JsonObject], form: CallFormat
) -> list[JsonObject]:
    """The same conversation in system, user and assistant text alone."""

    def written(name: str, arguments: object) -> str:
        call = json.dumps({"name": name, form.arguments_key: arguments}, ensure_ascii=False)
        return f"{form.opener}{form.before}{call}{form.after}{form.closer}"

    turns: list[JsonObject] = []
    for role, row in groupby(messages, key=lambda message: message["role"]):
        if role == "tool":
            results = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in row)
            turns.append({"role": "user", "content": "\n".join(results)})
            continue
        for message in row:
            calls = [written(**call["function"]) for call in message.pop("tool_calls", ())]
            text = "\n".join(filter(None, [message["content"], *calls]))
            turns.append(message | {"content": text})
    if tools:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = written("the tool's name", {"an argument": "its value"})
        offer = f"You can call these tools:\n{listed}\n\nTo call one, write:\n{example}"
        if turns[0]["role"] == "system":
            turns[0]["content"] += "\n\n" + offer
        else:
            turns.insert(0, {"role": "system", "content": offer})
    return turns
