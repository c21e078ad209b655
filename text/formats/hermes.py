"""Hermes, Qwen 2.5 and 3, Granite 4: a JSON object between tags."""

from ..syntax.calls import CallFormat
from ..syntax.json_calls import JsonCall

HERMES = CallFormat(
    names=("hermes", "qwen3_json", "granite4"),
    signs=("<tool_call>",),
    opener="<tool_call>",
    before="\n",
    call=JsonCall(),
    after="\n",
    closer="</tool_call>",
)
