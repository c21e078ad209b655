"""OLMo 3: Python's calls, one on each line."""

from ..syntax.calls import CallFormat
from .pythonic import PYTHONIC

OLMO3 = CallFormat(
    names=("olmo3",),
    signs=("<function_calls>", "<functions>"),
    opener="<function_calls>",
    call=PYTHONIC.call,
    between="\n",
    closer="</function_calls>",
)
