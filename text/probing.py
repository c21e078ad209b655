"""Which repairs a template needs, found by giving it small conversations of every shape."""

import re
from collections.abc import Callable
from itertools import count, dropwhile

from . import history
from .chat import JsonObject
from .formats import Formats
from .history import REPAIRS, History, Repair, Turns

# A letter for each turn: system, user, assistant, an empty reply, and a tool's result; then
# replies with one call, with two, with text beside the call, and with its arguments broken off.
_PLAIN_SHAPES = ("su", "suau", "ssu", "suausau", "sus", "uu", "uaau", "ueu", "sau", "s")
_TOOL_SHAPES = (
    *("sucr", "sucrcrau", "sudrr", "sutr", "sutrau", "subr"),
    *("sucru", "sucrs", "sucu", "sudr", "suar", "sur", "scr", "scrau", "cr"),
)
_ENDING_IN_A_REPLY = ("sua", "sue", "suaua"), ("suc", "sut")  # without calls, and with
_ROLES = {"s": "system", "u": "user", "r": "tool"}
_MARK = re.compile(r"mark\d\d")
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = {"name": "probe", "description": "mark99", "parameters": _SCHEMA}

# A repair is kept only if the rest cannot do without it, so the most drastic are tried first.
_DRASTIC_FIRST = (
    history.describe_tools,
    history.calls_as_text,
    history.system_into_user,
    history.join_assistants,
    history.calls_beside_text_as_text,
    history.user_first,
)


def needed_repairs(
    render: Callable[[History], str], formats: Formats, with_tools: bool, ends_in_reply: bool
) -> frozenset[Repair]:
    """`render` gives no text for a conversation that the template refuses."""
    tools = [{"type": "function", "function": _TOOL}] if with_tools else []
    shapes = _PLAIN_SHAPES + _TOOL_SHAPES * with_tools
    if ends_in_reply:
        shapes += _ENDING_IN_A_REPLY[0] + _ENDING_IN_A_REPLY[1] * with_tools
    samples = [History(_turns(shape), tools, formats) for shape in shapes]

    def kept_whole(sample: History, repairs: frozenset[Repair]) -> bool:
        repaired = sample.repaired(repairs)
        text = render(repaired)
        sent = _MARK.findall(str([repaired.turns, repaired.tools]))
        return all(mark in text for mark in sent) and not _lifts_a_system(text, repaired.turns)

    needed = frozenset(REPAIRS)
    samples = [sample for sample in samples if kept_whole(sample, needed)]
    for repair in dict.fromkeys(_DRASTIC_FIRST + REPAIRS):
        fewer = needed - {repair}
        changed = (each for each in samples if each.repaired(fewer) != each.repaired(needed))
        if all(kept_whole(sample, fewer) for sample in changed):
            needed = fewer
    return needed


def _lifts_a_system(text: str, turns: Turns) -> bool:
    """Whether a later system turn was moved to the top, which would undo the cached prefix."""
    opening = next((turn["content"] for turn in turns if turn["role"] == "user"), "")
    later = dropwhile(lambda turn: turn["role"] == "system", turns)
    systems = [turn["content"] for turn in later if turn["role"] == "system"]
    return any(text.find(system) < text.find(opening) for system in systems)


def _turns(shape: str) -> Turns:
    """Every text is a mark of its own, to look for in the prompt."""
    marks = (f"mark{number:02}" for number in count())
    turns: Turns = []
    unanswered: list[str] = []
    for letter in shape:
        turn: JsonObject = {"role": _ROLES.get(letter, "assistant")}
        turn["content"] = next(marks) if letter in "suart" else ""
        if letter in "cdtb":
            unanswered = [f"call{len(turns):03}{n:02}" for n in range(1 + (letter == "d"))]
            turn["reasoning_content"] = "A thought."  # a template may drop these, as it was trained
            turn["tool_calls"] = [_call(each, next(marks), letter == "b") for each in unanswered]
        if letter == "r":
            turn["tool_call_id"] = unanswered.pop(0) if unanswered else "call99999"
        turns.append(turn)
    return turns


def _call(call_id: str, mark: str, broken: bool) -> JsonObject:
    arguments = f'{{"key": "{mark}' if broken else {"key": mark}
    return {
        "id": call_id,
        "type": "function",
        "function": {"name": "probe", "arguments": arguments},
    }
