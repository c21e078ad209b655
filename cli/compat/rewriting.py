"""Rewriting a command line into batonkv's own flags, or refusing it with every reason at once."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from typing import Any

from ...common.errors import StartupError
from .syntax import Shape, Shapes, Value, read_line
from .table import REPLICAS, TABLE, advice_for_unlisted
from .translations import TRANSLATIONS, Flags, Refusal

_SHAPES: dict[str, Shape] = {
    "help": "switch",
    "config": "value",
    "model": "value",
    "api-key": "row",
    "async-scheduling": "switch",
    "disable-prefix-caching": "switch",
    "disable-hybrid-kv-cache-manager": "switch",
}
# Such a vLLM server waits for another project's router to pair it, in a protocol that we lack.
_HALF_OF_A_SPLIT = "kv-transfer-config", "kv-transport"
_EXPERTS, _REPLICAS = "enable-expert-parallel", "data-parallel-size"
_DRAFTER, _NGRAMS = "speculative-config", "speculative-tokens"
_RUN_THE_ROLES = "run `batonkv prefill` and `batonkv decode` behind `batonkv router`"


@dataclass(frozen=True)
class _Commands:
    """Typer's options by their long names: of the command that was asked for, and of each."""

    own: Mapping[str, Any]
    every: Mapping[str, Mapping[str, Any]]

    @cached_property
    def shapes(self) -> Shapes:
        shapes: dict[str, Shape | None] = dict.fromkeys(TRANSLATIONS, "value")
        for name, row in TABLE.items():
            shapes[name] = "switch" if row.is_switch else "value" if row.accepted else None
        for options in *self.every.values(), self.own:
            for name, each in options.items():
                shapes[name] = "switch" if each.is_flag else "list" if each.multiple else "value"
        return shapes | _SHAPES


def rewritten(
    arguments: list[str], commands: Mapping[str, Any], defaults: Flags | None = None
) -> list[str]:
    """`arguments` start with the command's name. Only one that takes a model is touched."""
    every = {
        name: {option.opts[0][2:]: option for option in command.params if option.opts[0][0] == "-"}
        for name, command in commands.items()
        if any(each.name == "model" and each.opts == ["model"] for each in command.params)
    }
    if not arguments or (command := arguments[0]) not in every:
        return arguments
    shown = {name: options for name, options in every.items() if not commands[name].hidden}
    known = _Commands(every[command], shown)
    line = read_line(arguments[1:], known.shapes)
    if "help" in line.flags:
        return [command, "--help"]

    is_alone = command == "serve" and "prefill" not in line.flags
    # Replicas that share no experts are so many nodes.
    has_replicas = line.flags.get(_EXPERTS) is True or (
        _REPLICAS in known.own and _EXPERTS not in known.own
    )
    # `check` and `plan` have no other flag for n-grams, and one that is given must not be replaced.
    keeps_config = _DRAFTER in known.own and (_NGRAMS not in known.own or _NGRAMS in line.flags)
    is_own = {_REPLICAS: has_replicas, _DRAFTER: keeps_config}
    flags: Flags = dict(defaults or {})
    added_keys: Flags = {}
    refusals = []
    for name, value in line.flags.items():
        try:
            for target, meant in _meaning(known, name, value, is_own.get(name, False)).items():
                if target not in known.own:
                    raise Refusal(_elsewhere(known, name, target))
                if (name, target) == _HALF_OF_A_SPLIT and is_alone:
                    raise Refusal(_RUN_THE_ROLES)
                if isinstance(meant, dict):
                    added_keys[target] = _joined(added_keys.get(target), meant)
                else:
                    flags[target] = meant
        except Refusal as advice:
            refusals.append(f"{_as_written(name, value)}: {advice}.")
    if refusals:
        count = f"{len(refusals)} flags cannot be honoured. " * (len(refusals) > 1)
        raise StartupError(count + " ".join(refusals))
    flags |= {name: _joined(flags.get(name), keys) for name, keys in added_keys.items()}
    words = [word for name, value in flags.items() for word in _words(known.own[name], value)]
    return [command, *words, "--", *line.words]


def _meaning(known: _Commands, name: str, value: Value, is_own: bool) -> Flags:
    shape = known.shapes.get(name)
    if shape and isinstance(value, bool) != (shape == "switch"):
        raise Refusal(
            "it takes no value but true or false" if shape == "switch" else "it needs a value"
        )
    if name in TRANSLATIONS and not is_own:
        return TRANSLATIONS[name](value)
    if name in known.own or any(name in options for options in known.every.values()):
        return {name: value}
    if name in TABLE:
        if value not in TABLE[name].accepted:
            raise Refusal(TABLE[name].advice)
        return {}
    offered = [own for own, option in known.own.items() if not option.hidden]
    close = get_close_matches(name, [*offered, *TABLE, *TRANSLATIONS], n=1, cutoff=0.85)
    guess = f"did you mean --{close[0]}" if close else "leave it out"
    raise Refusal(advice_for_unlisted(name) or f"batonkv has no such flag; {guess}")


def _elsewhere(known: _Commands, name: str, target: str) -> str:
    if name == _REPLICAS:
        return f"{REPLICAS}; for replicas that share their experts, add --{_EXPERTS}"
    owners = [command for command, options in known.every.items() if target in options]
    return f"give it to {' or '.join(f'`batonkv {command}`' for command in owners)}"


def _as_written(name: str, value: Value) -> str:
    """With its value only where that is what is refused: another may be a secret."""
    listed = name in TRANSLATIONS or (name in TABLE and TABLE[name].accepted)
    if listed and isinstance(value, str) and len(value) <= 40:
        return f"--{name} {value}"
    return name if name.startswith("-") else f"--{'no-' * (value is False)}{name}"


def _joined(before: object, keys: Any) -> Any:
    try:
        return (json.loads(before) if isinstance(before, str) else before or {}) | keys
    except (ValueError, TypeError, RecursionError):
        return before  # its own parser will say what is wrong with it


def _words(option: Any, value: Value | dict[str, Any] | None) -> list[str]:
    if isinstance(value, bool):
        names: list[str] = option.opts if value else option.secondary_opts
        return names[:1]
    values = [json.dumps(value)] if isinstance(value, dict) else value
    return [
        f"{option.opts[0]}={v}" for v in ([values] if isinstance(values, str) else values or [])
    ]
