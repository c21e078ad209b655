"""Gemma 4: bare keys in sorted order, and strings without escapes between two tokens."""

from ..reasoning import ReasoningFormat
from ..syntax.calls import CallFormat, NamedCall
from ..syntax.notation import LiteralArguments

GEMMA4 = CallFormat(
    names=("gemma4",),
    signs=("<|tool_call>",),
    opener="<|tool_call>",
    call=NamedCall(
        "call:{name}",
        LiteralArguments(
            brackets="{}",
            assign=":",
            comma=",",
            words={True: ["true"], False: ["false"], None: ["null", "None"]},
            raw_quote='<|"|>',
            sorts_keys=True,
        ),
    ),
    closer="<tool_call|>",
    interruption="<|tool_call>call:",
)

GEMMA4_THOUGHT = ReasoningFormat(
    names=("gemma4",), signs=("<channel|>",), opener="<|channel>thought", closer="<channel|>"
)
