"""Whether the format that was chosen reads the calls that a template writes."""

import logging
from dataclasses import replace
from functools import partial
from typing import Any

from ..syntax.calls import Turns
from ..tool_calls import CallParser
from . import Formats

log = logging.getLogger(__name__)

_QUESTION, _VALUE = "A question to probe with.", "73317"
_SCHEMA = {"type": "object", "properties": {"key": {"type": "integer", "description": "A key."}}}
_TOOL = {"name": "probe", "description": "A probe.", "parameters": _SCHEMA}


def checked(formats: Formats, loaded: Any) -> Formats:
    """A template may hold a format's signs and still write something else between them."""
    if not formats.is_guess and _reads(formats, _written_call(loaded, formats)):
        return formats
    log.warning(
        "the chat template writes tool calls in a format that is not known, so they are read "
        "as %s and may come back as text; --tool-call-parser chooses another",
        formats.tool_call_parser,
    )
    return replace(formats, is_guess=True)


def _written_call(loaded: Any, formats: Formats) -> str:
    """What the template adds to a prompt for a turn that calls a tool."""
    function = {"name": "probe", "arguments": {"key": int(_VALUE)}}
    call = {"id": "call00000", "type": "function", "function": function}
    turns: Turns = [
        {"role": "user", "content": _QUESTION},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]
    tools = [{"type": "function", "function": _TOOL}]
    render = partial(loaded.apply_chat_template, tools=tools, tokenize=False)
    try:
        texts = [render(turns[:1], add_generation_prompt=True), render(formats.history(turns))]
    except Exception:  # a template is a program, and may fail in any way
        return ""
    if "A probe." not in texts[0]:  # it ignores tools, so the model learns the format from us
        return ""
    prompt, whole = (str(text).rpartition(_QUESTION)[2] for text in texts)
    while not whole.startswith(prompt):  # a prompt may open thoughts that an earlier turn lacks
        prompt = prompt[: max(prompt.rfind("<"), 0)]
    return whole.removeprefix(prompt)


def _reads(formats: Formats, text: str) -> bool:
    _, answer = formats.reasoning.splitter("possible").feed(text)
    _, calls = CallParser(formats.calls, {"probe": _SCHEMA}, True).feed(answer, "stop")
    return _VALUE not in text or any(_VALUE in call.arguments for call in calls)
