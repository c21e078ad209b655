"""DeepSeek: JSON arguments in V3, R1 and V3.1, and XML ("DSML") from V3.2 on."""

from dataclasses import replace

from ..syntax.calls import CallFormat, NamedCall
from ..syntax.json_calls import JsonArguments
from ..syntax.tagged import TaggedArguments

DEEPSEEK_V3 = CallFormat(
    names=("deepseek_v3",),
    signs=("<｜tool▁calls▁begin｜>", "```json"),
    opener="<｜tool▁calls▁begin｜>",
    call=NamedCall(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n",
        JsonArguments(),
        "\n```<｜tool▁call▁end｜>",
    ),
    between="\n",
    closer="<｜tool▁calls▁end｜>",
    interruption="<｜tool▁calls▁begin｜>",
)

DEEPSEEK_V31 = replace(
    DEEPSEEK_V3,
    names=("deepseek_v31",),
    signs=("<｜tool▁calls▁begin｜>",),
    call=NamedCall(
        "<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>", JsonArguments(), "<｜tool▁call▁end｜>"
    ),
    between="",
)


def _dsml(name: str, sign: str, section: str, prefix: str = "｜DSML｜") -> CallFormat:
    parameter = f'<{prefix}parameter name="{{key}}" string='
    arguments = TaggedArguments(
        f'{parameter}"true">',
        f"</{prefix}parameter>",
        ends=(f"</{prefix}invoke>", f"</{prefix}{section}>"),
        after="\n",
        json_opener=f'{parameter}"false">',
    )
    return CallFormat(
        names=(name,),
        signs=("｜DSML｜", sign),
        opener=f"<{prefix}{section}>",
        before="\n",
        call=NamedCall(f'<{prefix}invoke name="{{name}}">\n', arguments, f"</{prefix}invoke>"),
        between="\n",
        after="\n",
        closer=f"</{prefix}{section}>",
    )


DEEPSEEK_V32 = _dsml("deepseek_v32", "function_calls>", "function_calls")
DEEPSEEK_V4 = _dsml("deepseek_v4", "tool_calls>", "tool_calls")
DEEPSEEK_V41 = _dsml("deepseek_v41", " calls>", "calls", prefix="｜DSML｜ ")
