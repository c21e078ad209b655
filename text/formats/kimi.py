"""Kimi K2: JSON arguments, after an id that holds the tool's name."""

from itertools import count

from ..syntax.calls import CallFormat, NamedCall, Turns
from ..syntax.json_calls import JsonArguments


def _with_own_ids(turns: Turns) -> Turns:
    """The model learns a call's name only from its id, which numbers a conversation's calls."""
    turns, numbers = [dict(turn) for turn in turns], count()
    own: dict[str, str] = {}
    for turn in turns:
        if turn.get("tool_call_id") in own:
            turn["tool_call_id"] = own[turn["tool_call_id"]]
        if "tool_calls" in turn:
            turn["tool_calls"] = [dict(call) for call in turn["tool_calls"]]
        for call in turn.get("tool_calls", ()):
            own[call["id"]] = f"functions.{call['function']['name']}:{next(numbers)}"
            call["id"] = own[call["id"]]
    return turns


KIMI_K2 = CallFormat(
    names=("kimi_k2",),
    signs=("<|tool_calls_section_begin|>",),
    opener="<|tool_calls_section_begin|>",
    call=NamedCall(
        "<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>",
        JsonArguments(),
        "<|tool_call_end|>",
        other_heads=("<|tool_call_begin|>{name}:{index}<|tool_call_argument_begin|>",),
    ),
    between="",
    closer="<|tool_calls_section_end|>",
    interruption="<|tool_calls_section_begin|>",
    history=_with_own_ids,
)
