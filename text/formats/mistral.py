"""Mistral: `name[ARGS]{...}` in newer models, and a JSON list in older ones. Each reads both."""

from ..chat import JsonObject
from ..reasoning import ReasoningFormat
from ..syntax.calls import CallFormat, NamedCall, Turns
from ..syntax.json_calls import JsonArguments, JsonCall
from ..tool_calls import short_id


def _with_short_ids(turns: Turns) -> Turns:
    """The templates accept only ids of nine letters and digits."""

    def short(given: str) -> str:
        fits = not given or (len(given) == 9 and given.isalnum())
        return given if fits else short_id(given.encode())

    turns = [dict(turn) for turn in turns]
    for turn in turns:
        if "tool_call_id" in turn:
            turn["tool_call_id"] = short(turn["tool_call_id"])
        if "tool_calls" in turn:
            turn["tool_calls"] = [call | {"id": short(call["id"])} for call in turn["tool_calls"]]
    return turns


def _with_thoughts(turns: Turns, template: str) -> Turns:
    """Older templates have no field for them."""

    def inlined(turn: JsonObject) -> JsonObject:
        if not (thoughts := turn.get("reasoning_content")):
            return turn
        return turn | {"content": f"[THINK]{thoughts}[/THINK]{turn['content']}"}

    return turns if "reasoning_content" in template else list(map(inlined, turns))


_NAMED = NamedCall("{name}[ARGS]", JsonArguments(), other_heads=("{name}[CALL_ID]{id}[ARGS]",))
_UNMARKED = NamedCall("{name}", JsonArguments())

MISTRAL_ARGS = CallFormat(
    names=("mistral",),
    signs=("[TOOL_CALLS]", "[ARGS]"),
    opener="[TOOL_CALLS]",
    call=_NAMED,
    other_calls=(JsonCall(), _UNMARKED),
    history=_with_short_ids,
)

MISTRAL_LIST = CallFormat(
    names=("mistral",),
    signs=("[TOOL_CALLS]",),
    opener="[TOOL_CALLS]",
    before="[",
    call=JsonCall(),
    between=", ",
    after="]",
    other_calls=(_NAMED, _UNMARKED),
    history=_with_short_ids,
)

MISTRAL_THINK = ReasoningFormat(
    names=("mistral",),
    signs=("[THINK]",),
    opener="[THINK]",
    closer="[/THINK]",
    history=_with_thoughts,
)
