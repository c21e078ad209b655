"""GLM: a name, then keys and values in tags. From version 4.7 on, without line breaks."""

from dataclasses import replace

from ..syntax.calls import CallFormat, NamedCall
from ..syntax.tagged import TaggedArguments

GLM45 = CallFormat(
    names=("glm45",),
    signs=("<arg_key>", "</arg_key>\n<arg_value>"),
    opener="<tool_call>",
    call=NamedCall(
        "{name}\n",
        TaggedArguments(
            "<arg_key>{key}</arg_key>\n<arg_value>",
            "</arg_value>",
            ends=("</tool_call>",),
            after="\n",
        ),
    ),
    closer="</tool_call>",
)

# Its reader and grammar take both layouts, as vLLM's two names do.
GLM47 = replace(GLM45, names=("glm47",), signs=("<arg_key>",))
