"""Dataclasses as groups of flags, which Typer lacks."""

import dataclasses
import functools
import inspect
import json
import math
from collections.abc import Callable
from typing import Any

from ..common.errors import StartupError


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of each dataclass parameter, and give `command` the dataclasses."""
    groups: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[parameter.name] = parameter.annotation
            parameters += inspect.signature(groups[parameter.name]).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for name, value in values.items():
            if isinstance(value, float) and not math.isfinite(value):
                raise StartupError(f"{flag_of(name)} must be a finite number")
        for name, group in groups.items():
            values[name] = group(**{f.name: values.pop(f.name) for f in dataclasses.fields(group)})
        command(**values)

    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    run.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def as_arguments(*groups: Any) -> list[str]:
    """The flags that give these groups to another process."""
    arguments = []
    for group in groups:
        for field in dataclasses.fields(group):
            value, flag = getattr(group, field.name), flag_of(field.name)
            if value == field.default:
                continue
            if isinstance(value, bool):
                arguments.append(flag if value else f"--no-{flag[2:]}")
            elif isinstance(value, dict):
                arguments.append(f"{flag}={json.dumps(value)}")
            else:
                arguments += [
                    f"{flag}={v}" for v in (value if isinstance(value, list) else [value])
                ]
    return arguments


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")
