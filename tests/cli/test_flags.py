import re
from dataclasses import fields
from pathlib import Path
from typing import get_args

from batonkv.cli.flags import (
    EngineFlags,
    ModelFlags,
    NodeFlags,
    PortFlags,
    ProcessFlags,
    RouterFlags,
)


def test_the_manual_lists_every_flag():
    manual = (Path(__file__).parents[2] / "docs/cli.md").read_text().replace("[no-]", "")
    groups = ModelFlags, ProcessFlags, EngineFlags, NodeFlags, PortFlags, RouterFlags
    shown = [f.name for group in groups for f in fields(group) if not get_args(f.type)[1].hidden]
    assert {f"--{name.replace('_', '-')}" for name in shown} <= set(re.findall(r"--[\w-]+", manual))
