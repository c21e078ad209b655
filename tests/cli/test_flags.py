import re
from dataclasses import fields
from pathlib import Path
from typing import get_args

import pytest

from batonkv.cli.flags import (
    EngineFlags,
    ModelFlags,
    NodeFlags,
    PortFlags,
    ProcessFlags,
    RouterFlags,
)
from batonkv.cli.groups import repeat_list_flags


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("serve m --names a b --port 1", "serve m --names a --names b --port 1"),
        ("serve m --names=a b c", "serve m --names=a --names b --names c"),
        ("serve m --names a --names b", "serve m --names a --names b"),
        ("serve --names a m", "serve --names a m"),
    ],
)
def test_a_list_flag_takes_several_values_after_the_model(typed, meant):
    assert repeat_list_flags(typed.split(), ["--names"]) == meant.split()


def test_the_manual_lists_every_flag():
    manual = (Path(__file__).parents[2] / "docs/cli.md").read_text().replace("[no-]", "")
    groups = ModelFlags, ProcessFlags, EngineFlags, NodeFlags, PortFlags, RouterFlags
    shown = [f.name for group in groups for f in fields(group) if not get_args(f.type)[1].hidden]
    assert {f"--{name.replace('_', '-')}" for name in shown} <= set(re.findall(r"--[\w-]+", manual))
