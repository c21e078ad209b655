"""Commands, flags and their environment variables, by what a command line is taken to mean."""

import os
import runpy
import sys
import warnings
from collections import defaultdict
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import get_args
from unittest.mock import patch

from typer.core import TyperCommand
from typer.main import get_command

import batonkv
from batonkv.cli.main import app

_PRIVATE_COMMANDS = {"rank"}  # a node starts it, from its own release
_FROM_THE_MACHINE = {("batonkv.bench.cpu_kernels", "--threads")}


def run(command, *arguments):
    """A `batonkv` subcommand or a `python -m` module, in this process."""
    module, words = (command, []) if "." in command else ("batonkv.cli", [command])
    with (
        patch.object(sys, "argv", [module, *words, *map(str, arguments)]),
        warnings.catch_warnings(action="ignore", category=RuntimeWarning),  # imported already
    ):
        try:
            runpy.run_module(module, run_name="__main__")
        except SystemExit as end:
            assert not end.code, f"{command} {arguments} ended with {end.code}"


def meaning(command, arguments, variables=()):
    """By flag, the values that the command would run with."""
    ours = {name: "" for name in os.environ if name.startswith("BATONKV_")}
    with (
        patch.object(TyperCommand, "invoke", return_value=None) as invoke,
        patch.dict(os.environ, ours | dict(variables)),
    ):
        run(command, *arguments)
    [context] = invoke.call_args.args
    named = _by_flag(context.command.params)
    return {flag: _plain(context.params.get(option.name)) for flag, option in named.items()}


def command_lines(flags):
    """Lines that use each recorded spelling: arguments, variables, and what they meant."""
    required = {flag: facts["takes"][0] for flag, facts in flags.items() if facts.get("required")}
    first = [word for words, _ in required.values() for word in words]
    yield first, {}, {flag: facts["default"] for flag, facts in flags.items() if "default" in facts}
    if variables := {flag: f["variable"] for flag, f in flags.items() if "variable" in f}:
        yield (
            first,
            {v: v.lower() for v in variables.values()},
            {flag: variable.lower() for flag, variable in variables.items()},
        )
    for column in zip_longest(*(facts["takes"] for facts in flags.values())):
        given = required | {flag: take for flag, take in zip(flags, column, strict=True) if take}
        words = [word for flag in sorted(given, key=_is_option) for word in given[flag][0]]
        yield words, {}, {flag: meant for flag, (_, meant) in given.items()}


def by_command(record):
    commands = defaultdict(dict)
    for key, facts in record.items():
        flag, _, users = key.partition(" of ")
        for command in users.split():
            commands[command][flag] = facts
    return commands


def record():
    users = defaultdict(list)
    for command in [*get_command(app).commands, *_modules()]:
        if command not in _PRIVATE_COMMANDS:
            for flag, facts in _flags(command):
                users[flag, repr(facts)].append((command, facts))
    return {
        f"{flag} of {' '.join(command for command, _ in each)}": each[0][1]
        for (flag, _), each in users.items()
    }


def _modules():
    root = Path(batonkv.__file__).parent
    for path in sorted((root / "bench").rglob("*.py")):
        if '__name__ == "__main__"' in path.read_text():
            parts = path.relative_to(root).with_suffix("").parts
            yield ".".join(["batonkv", *parts]).removesuffix(".__main__")


def _flags(command):
    with patch.object(TyperCommand, "parse_args", side_effect=SystemExit) as parse:
        run(command)
    options = _by_flag(parse.call_args.args[0].command.params)
    for flag, option in options.items():
        if getattr(option, "hidden", False) or (_is_option(flag) and flag != option.opts[0]):
            continue
        facts = {"takes": list(_spellings(command, flag, option))}
        if option.required:
            facts["required"] = True
        elif (command, flag) not in _FROM_THE_MACHINE:
            facts["default"] = _plain(option.default)
        yield flag, facts | ({"variable": option.envvar} if option.envvar else {})


def _spellings(command, flag, option):
    """Words, and what they mean: every name, every choice, and both ends of a range."""
    values, subcommand = _values(option), "." not in command
    if not _is_option(flag):
        yield [values[0]], values[0]
    elif option.is_flag:
        yield from (([name], name in option.opts) for name in option.opts + option.secondary_opts)
    else:
        yield from (([f"{flag}={value}"], value) for value in values)
        names = option.opts[1:] + ["--" + flag[2:].replace("-", "_")] * subcommand
        yield from (([name, str(values[0])], values[0]) for name in names)
        if option.multiple:
            yield [flag, str(values[0])] * 2, [values[0]] * 2
        if option.multiple and subcommand:
            yield [flag, "a", "b"], ["a", "b"]


def _values(option):
    kind = option.type_descriptor
    if kind.is_choice:
        return list(kind.choices)
    if not {int, float} & {kind.annotation, *get_args(kind.annotation)}:
        return ["some/text"]
    low, high = getattr(option, "min", None), getattr(option, "max", None)
    return [3 if low is None else low, 10**6 if high is None else high]


def _by_flag(parameters):
    positional = [each for each in parameters if each.param_type_name == "argument"]
    named = {name: each for each in parameters for name in each.opts if _is_option(name)}
    return {f"argument {i}": each for i, each in enumerate(positional, 1)} | named


def _is_option(flag):
    return flag.startswith("-")


def _plain(value):
    """Blind to a flag that has become repeatable, or that now keeps its number as text."""
    if isinstance(value, list | tuple):
        return [*map(_plain, value)] if len(value) > 1 else _plain(next(iter(value), None))
    if value is None or isinstance(value, int | float):
        return value
    with suppress(ValueError):
        return int(str(value))
    return str(value)
