"""Ways to reshape a conversation that a template would refuse, or would silently cut.

None of them loses text. Each changes a turn by looking only at the turns beside it, so a
conversation that grows keeps its prefix, and with it its cached KV.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from itertools import groupby, takewhile, zip_longest

from .chat import JsonObject
from .formats import Formats

Turns = list[JsonObject]


@dataclass
class History:
    """A conversation as a template takes it. Repairs replace its lists, and change no turn."""

    turns: Turns
    tools: list[JsonObject]
    formats: Formats
    may_call: bool = True
    continues: bool = False  # whether the reply goes on from the last turn

    def repaired(self, repairs: Collection["Repair"]) -> "History":
        copy = replace(self)
        for repair in REPAIRS:
            if repair in repairs:
                copy.turns = repair(copy)
        if describe_tools in repairs:
            copy.tools = []
        return copy


Repair = Callable[[History], Turns]


def describe_tools(history: History) -> Turns:
    if not (history.tools and history.may_call):
        return history.turns
    offer = {"role": "system", "content": history.formats.offer(history.tools)}
    first, *rest = history.turns
    return [_joined([first, offer]), *rest] if first["role"] == "system" else [offer, first, *rest]


def later_systems_as_user(history: History) -> Turns:
    """In place: at the top, a new one would change the whole prompt after it."""
    leading = len(_leading(history.turns, "system"))
    return [
        turn | {"role": "user"} if turn["role"] == "system" and index >= leading else turn
        for index, turn in enumerate(history.turns)
    ]


def join_leading_systems(history: History) -> Turns:
    leading = _leading(history.turns, "system")
    return [_joined(leading), *history.turns[len(leading) :]] if leading else history.turns


def system_into_user(history: History) -> Turns:
    leading = _leading(history.turns, "system")
    leading += _leading(history.turns[len(leading) :], "user")[:1]
    rest = history.turns[len(leading) :]
    return [_joined(leading) | {"role": "user"}, *rest] if leading else rest


def drop_empty_replies(history: History) -> Turns:
    end = len(history.turns) - history.continues
    earlier, continued = history.turns[:end], history.turns[end:]
    kept = [t for t in earlier if t["role"] != "assistant" or t["content"] or "tool_calls" in t]
    return kept + continued or history.turns


def arguments_as_objects(history: History) -> Turns:
    """Arguments that were cut off become the one value of an object."""

    def mended(call: JsonObject) -> JsonObject:
        function = call["function"]
        if isinstance(function["arguments"], dict):
            return call
        return call | {"function": function | {"arguments": {"unparsed": function["arguments"]}}}

    return [
        turn | {"tool_calls": list(map(mended, turn["tool_calls"]))}
        if "tool_calls" in turn
        else turn
        for turn in history.turns
    ]


def one_call_a_turn(history: History) -> Turns:
    """Each call is followed by its own result."""
    turns: Turns = []
    for turn, results in _with_results(history.turns):
        calls = turn.get("tool_calls", ())
        if len(calls) < 2:
            turns += [turn, *results]
            continue
        places = {call["id"]: place for place, call in enumerate(calls)}
        results.sort(key=lambda result: places.get(result.get("tool_call_id"), len(calls)))
        for call, result in zip_longest(calls, results):
            turns += [turn | {"tool_calls": [call]}] if call else []
            turns += [result] if result else []
            turn = {"role": "assistant", "content": ""}
    return turns


def text_before_calls(history: History) -> Turns:
    """What was said beside calls becomes a turn of its own."""
    turns = []
    for turn in history.turns:
        if turn["content"] and "tool_calls" in turn:
            turns.append({"role": "assistant", "content": turn["content"]})
            turn = turn | {"content": ""}
        turns.append(turn)
    return turns


def join_assistants(history: History) -> Turns:
    return _neighbours_joined(history.turns, "assistant")


def calls_beside_text_as_text(history: History) -> Turns:
    return [_written(turn, history.formats) if turn["content"] else turn for turn in history.turns]


def unanswered_calls_as_text(history: History) -> Turns:
    turns: Turns = []
    for turn, results in _with_results(history.turns):
        answered = len(results) == len(turn.get("tool_calls", ()))
        turns += [turn if answered else _written(turn, history.formats), *results]
    return turns


def calls_as_text(history: History) -> Turns:
    return [_written(turn, history.formats) for turn in history.turns]


def stray_results_as_user(history: History) -> Turns:
    """Those that follow no call, as after a client has cut its history, or after a repair."""
    turns: Turns = []
    for role, row in groupby(history.turns, key=_role):
        if role == "tool" and not (turns and "tool_calls" in turns[-1]):
            results = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in row)
            turns.append({"role": "user", "content": "\n".join(results)})
        else:
            turns += row
    return turns


def user_into_result(history: History) -> Turns:
    turns: Turns = []
    for turn in history.turns:
        if turn["role"] == "user" and turns and turns[-1]["role"] == "tool":
            turns[-1] = turns[-1] | {"content": _joined([turns[-1], turn])["content"]}
        else:
            turns.append(turn)
    return turns


def join_users(history: History) -> Turns:
    return _neighbours_joined(history.turns, "user")


def user_first(history: History) -> Turns:
    systems = _leading(history.turns, "system")
    rest = history.turns[len(systems) :]
    if _leading(rest, "user"):
        return history.turns
    return [*systems, {"role": "user", "content": ""}, *rest]


def user_if_none(history: History) -> Turns:
    return history.turns if "user" in map(_role, history.turns) else user_first(history)


def thoughts_in_every_reply(history: History) -> Turns:
    return [
        {"reasoning_content": ""} | turn if turn["role"] == "assistant" else turn
        for turn in history.turns
    ]


# In the order in which they apply: one may make a shape that a later one mends.
REPAIRS: tuple[Repair, ...] = (
    describe_tools,
    later_systems_as_user,
    join_leading_systems,
    system_into_user,
    drop_empty_replies,
    arguments_as_objects,
    text_before_calls,
    join_assistants,
    calls_as_text,
    one_call_a_turn,
    calls_beside_text_as_text,
    unanswered_calls_as_text,
    stray_results_as_user,
    user_into_result,
    join_users,
    user_first,
    user_if_none,
    thoughts_in_every_reply,
)


def _role(turn: JsonObject) -> str:
    return str(turn["role"])


def _leading(turns: Turns, role: str) -> Turns:
    return list(takewhile(lambda turn: turn["role"] == role, turns))


def _joined(turns: Turns) -> JsonObject:
    joined = {key: value for turn in turns for key, value in turn.items()}
    joined["content"] = "\n\n".join(filter(None, (turn["content"] for turn in turns)))
    if "tool_calls" in joined:
        joined["tool_calls"] = [call for turn in turns for call in turn.get("tool_calls", ())]
    return joined


def _neighbours_joined(turns: Turns, joined_role: str) -> Turns:
    result: Turns = []
    for role, row in groupby(turns, key=_role):
        alike = list(row)
        result += [_joined(alike)] if role == joined_role else alike
    return result


def _with_results(turns: Turns) -> list[tuple[JsonObject, Turns]]:
    """Each turn, with the results that follow it."""
    pairs: list[tuple[JsonObject, Turns]] = []
    for turn in turns:
        if turn["role"] == "tool" and pairs:
            pairs[-1][1].append(turn)
        else:
            pairs.append((turn, []))
    return pairs


def _written(turn: JsonObject, formats: Formats) -> JsonObject:
    if "tool_calls" not in turn:
        return turn
    turn = dict(turn)
    calls = formats.write_calls(turn.pop("tool_calls"))
    return turn | {"content": "\n".join(filter(None, [turn["content"], calls]))}
