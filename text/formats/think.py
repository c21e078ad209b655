"""Thoughts between `<think>` tags, as most reasoning models write them."""

from dataclasses import replace

from ..reasoning import ReasoningFormat

THINK = ReasoningFormat(
    names=(
        "deepseek_r1",
        "deepseek_v3",
        "deepseek_v4",
        "deepseek_v41",
        "qwen3",
        "nemotron_v3",
        "glm45",
        "glm47",
        "kimi_k2",
        "minimax_m2",
        "minimax_m2_append_think",
        "olmo3",
    ),
    signs=("</think>",),
    opener="<think>",
    closer="</think>",
)

# Some templates only open them.
THINK_OPENED = replace(THINK, signs=("<think>",))
