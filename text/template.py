"""A conversation to the text of a prompt, by the model's chat template."""

import inspect
import json
import logging
from functools import cache, partial
from typing import Any

from ..common.errors import RequestError, StartupError
from .chat import Chat, Function, FunctionCall, JsonObject, ToolCall, text_of
from .checked import bad_field, check_values
from .formats import Formats
from .history import REPAIRS, History, Repair, calls_as_text, describe_tools, stray_results_as_user
from .images import Album, Turns
from .probing import needed_repairs

log = logging.getLogger(__name__)

_SWITCHES = ("enable_thinking", "thinking")
_HELLO = {"role": "user", "content": "Hello, probe"}
_SAME_ROLES = {"developer": "system", "function": "tool"}


class ChatTemplate:
    """Rendered by transformers, in Jinja's sandbox."""

    def __init__(self, tokenizer: Any, formats: Formats, defaults: JsonObject) -> None:
        from transformers.utils.chat_template_utils import render_jinja_template

        self._tokenizer = tokenizer
        self._formats = formats
        self._defaults = defaults
        self._no_tools: list[JsonObject] | None = None
        self._needs_parts = False
        self._repairs = cache(self._find_repairs)
        # A client's variable with one of these names would replace the template or its input.
        self._reserved = {"self", "messages"}.union(
            inspect.signature(tokenizer.apply_chat_template).parameters,
            inspect.signature(render_jinja_template).parameters,
        ) - {"documents"}
        if taken := self._reserved & defaults.keys():
            raise StartupError(f"--default-chat-template-kwargs may not set {min(taken)!r}")
        if not self._probe(History([_HELLO], [], formats)):
            self._no_tools = []  # a template that was written only for tools may loop over them
        if not self._shows_a_question():  # one for images may read only lists of parts
            self._needs_parts = True
            self._needs_parts = self._shows_a_question()

    def render(self, chat: Chat, album: Album | None = None) -> str:
        """Its images go to the `album`, and the text has their numbers."""
        album = album or Album()
        if not chat.messages:
            raise bad_field(chat.param, "must not be empty")
        if taken := self._reserved & chat.template_arguments.keys():
            raise bad_field("chat_template_kwargs", f"may not set {min(taken)!r}")
        turns = album.take([_plain(chat, index) for index in range(len(chat.messages))], chat.param)
        tools = [_described(tool) for tool in chat.tools]
        may_call, continues = chat.tool_choice != "none", chat.continue_final_message
        history = History(turns, tools, self._formats, may_call, continues)
        variables = self._variables(chat)
        with_tools = bool(tools) or any(map(_concerns_a_tool, turns))
        usual = self._repairs(with_tools, turns[-1]["role"] == "assistant")

        # Probes cannot foresee everything, such as a schema that the template fails on.
        refusals = []
        for repairs in dict.fromkeys([usual, usual | {describe_tools}, frozenset(REPAIRS)]):
            repaired = history.repaired(repairs)
            try:
                text = self._apply(repaired, variables, chat, album)
            except RequestError as refusal:
                refusals.append(refusal)
                continue
            if all(tool["function"]["name"] in text for tool in repaired.tools):
                return text
        raise refusals[0]

    def _apply(self, history: History, variables: JsonObject, chat: Chat, album: Album) -> str:
        try:
            turns = self._formats.history(history.turns)
            return album.render(partial(self._text, variables, chat), turns, history.tools)
        except Exception as error:  # a template is a program, and may fail in any way
            raise bad_field(chat.param, f"refused by the chat template: {error}") from None

    def _text(self, variables: JsonObject, chat: Chat, turns: Turns, tools: Turns) -> str:
        text: str = self._tokenizer.apply_chat_template(
            list(map(_with_parts, turns)) if self._needs_parts else turns,
            tools=tools or self._no_tools,
            tokenize=False,
            add_generation_prompt=chat.add_generation_prompt and not chat.continue_final_message,
            continue_final_message=chat.continue_final_message,
            **variables,
        )
        return text

    def _probe(self, history: History, **variables: object) -> str:
        try:
            return self._apply(history, self._defaults | variables, Chat(messages=[]), Album())
        except RequestError:
            return ""

    def _shows_a_question(self) -> bool:
        return _HELLO["content"] in self._probe(History([_HELLO], [], self._formats))

    def _variables(self, chat: Chat) -> JsonObject:
        asked: JsonObject = {}
        if effort := chat.reasoning_effort:
            asked["thinking"] = effort != "none"
            # Each template has a scale of its own, and may raise on the words of another's.
            if self._probe(History([_HELLO], [], self._formats), reasoning_effort=effort):
                asked["reasoning_effort"] = effort
        if chat.thinking is not None:
            asked["thinking"] = chat.thinking
        return _switched(self._defaults) | _switched(asked) | _switched(chat.template_arguments)

    def _find_repairs(self, with_tools: bool, ends_in_reply: bool) -> frozenset[Repair]:
        """For each kind of conversation apart, so that none is changed for another's sake."""
        repairs = needed_repairs(self._probe, self._formats, with_tools, ends_in_reply)
        if describe_tools not in repairs:
            return repairs
        log.warning("the chat template ignores tools, so they are described in the system message")
        return repairs | {calls_as_text, stray_results_as_user}


def _switched(variables: JsonObject) -> JsonObject:
    """Templates know the thinking switch by one of two names."""
    given = [variables[name] for name in _SWITCHES if isinstance(variables.get(name), bool)]
    return dict.fromkeys(_SWITCHES, given[0]) | variables if given else variables


def _with_parts(turn: JsonObject) -> JsonObject:
    if isinstance(content := turn["content"], list):
        return turn
    return turn | {"content": [{"type": "text", "text": content}]}


def _concerns_a_tool(turn: JsonObject) -> bool:
    return "tool_calls" in turn or turn["role"] == "tool"


def _plain(chat: Chat, index: int) -> JsonObject:
    message, param = chat.messages[index], f"messages[{index}].content"
    role = _SAME_ROLES.get(message.role, message.role)
    if message.content is None and role not in ("assistant", "tool"):
        raise bad_field(param, "required")
    if isinstance(message.content, dict) and role != "tool":
        raise bad_field(param, "must be a string or a list of parts")
    calls, answered = message.tool_calls or [], message.tool_call_id
    if message.function_call and not calls:  # these had no ids, which some templates need
        calls = [ToolCall(message.function_call, f"call_{index}")]
    if message.role == "function":
        answered = f"call_{index - 1}"
    plain = {
        "role": role,
        "content": text_of(message.content, param if chat.is_new_question(index) else None),
        "name": message.name,
        "reasoning_content": message.thoughts,
        "tool_calls": _plain_calls(calls, f"messages[{index}].tool_calls") or None,
        "tool_call_id": answered,
    }
    return {key: value for key, value in plain.items() if value is not None}


def _plain_calls(calls: list[ToolCall], param: str) -> list[JsonObject]:
    plain = []
    for index, call in enumerate(calls):
        called = call.called(f"{param}[{index}]")
        function = {"name": called.name, "arguments": _parsed(called)}
        plain.append({"id": call.id or "", "type": "function", "function": function})
    return plain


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
        return check_values(json.loads(call.arguments, strict=False), mend=True)
    except (ValueError, RecursionError, RequestError):
        return call.arguments
