"""Llama 3: a reply that is a JSON object."""

from ..syntax.calls import CallFormat
from ..syntax.json_calls import JsonCall

LLAMA3_JSON = CallFormat(
    names=("llama3_json", "llama4_json"),
    signs=("ipython",),
    opener="<|python_tag|>",
    bare=True,
    call=JsonCall("parameters"),
    between="; ",
)
