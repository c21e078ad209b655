"""Granite 3: a JSON list of calls. Version 3.3 thinks in tags, and 3.2 after a phrase."""

from ..reasoning import ReasoningFormat
from ..syntax.calls import CallFormat
from ..syntax.json_calls import JsonCall

GRANITE = CallFormat(
    names=("granite",),
    signs=("<|start_of_role|>", "<|tool_call|>"),
    opener="<|tool_call|>",
    other_openers=("<tool_call>",),  # version 3.1
    before="[",
    call=JsonCall(),
    between=", ",
    after="]",
)

GRANITE_TAGS = ReasoningFormat(
    names=("granite",),
    signs=("<|start_of_role|>", "<response></response>"),
    opener="<think>",
    closer="</think>",
    answer_tags=("<response>", "</response>"),
)

GRANITE_PHRASES = ReasoningFormat(
    names=("granite",),
    signs=("Here is my thought process:",),
    opener="Here is my thought process:",
    closer="Here is my response:",
)
