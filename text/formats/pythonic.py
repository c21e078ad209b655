"""A Python list of calls: bare from Llama 3.2 and 4 and ToolACE, and between tokens from LFM2."""

from dataclasses import replace

from ..syntax.calls import CallFormat, NamedCall
from ..syntax.notation import LiteralArguments

PYTHONIC = CallFormat(
    names=("pythonic", "llama4_pythonic"),
    signs=("[func_name1(",),
    opener="<|python_start|>",
    bare=True,
    before="[",
    call=NamedCall(
        "{name}",
        LiteralArguments(
            brackets="()",
            assign="=",
            comma=", ",
            words={True: ["True", "true"], False: ["False", "false"], None: ["None", "null"]},
        ),
    ),
    between=", ",
    after="]",
    closer="<|python_end|>",
)

LFM2 = replace(
    PYTHONIC,
    names=("lfm2",),
    signs=("List of tools: ",),
    opener="<|tool_call_start|>",
    bare=False,
    closer="<|tool_call_end|>",
)
