"""Qwen3-Coder, Qwen3.5 and later, Nemotron 3: XML, with each value on lines of its own."""

from ..syntax.calls import CallFormat, NamedCall
from ..syntax.tagged import TaggedArguments

QWEN3_CODER = CallFormat(
    names=("qwen3_coder", "qwen3_xml"),
    signs=("<tool_call>", "<function=", "<parameter="),
    opener="<tool_call>",
    other_openers=("<function=",),
    before="\n",
    call=NamedCall(
        "<function={name}>\n",
        TaggedArguments(
            "<parameter={key}>",
            "</parameter>",
            ends=("</function>", "</tool_call>"),
            padding="\n",
            after="\n",
        ),
        "</function>",
    ),
    after="\n",
    closer="</tool_call>",
    interruption="<tool_call>\n<function=",
)
