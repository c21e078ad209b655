"""MiniMax-M2: XML, with all calls in one element."""

from ..syntax.calls import CallFormat, NamedCall
from ..syntax.tagged import TaggedArguments

MINIMAX_M2 = CallFormat(
    names=("minimax_m2",),
    signs=("<minimax:tool_call>",),
    opener="<minimax:tool_call>",
    before="\n",
    call=NamedCall(
        '<invoke name="{name}">\n',
        TaggedArguments(
            '<parameter name="{key}">',
            "</parameter>",
            ends=("</invoke>", "</minimax:tool_call>"),
            after="\n",
        ),
        "</invoke>",
    ),
    between="\n",
    after="\n",
    closer="</minimax:tool_call>",
    interruption="<minimax:tool_call>\n<invoke",
)
