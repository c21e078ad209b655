"""Pin a release: `python -m support.release VERSION CHECKOUT`, from the tests folder.

CHECKOUT is at the release's commit, with its C++ kernels built.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import typer

from .facts import tersely
from .records import write


def main(version: str, checkout: Path) -> None:
    commit = subprocess.check_output(["git", "-C", checkout, "rev-parse", "HEAD"], text=True)
    with tempfile.TemporaryDirectory() as scratch:
        (site := Path(scratch, "site")).mkdir()
        (site / "batonkv").symlink_to(checkout.resolve())
        sys.path.insert(0, str(site))
        os.environ["PYTHONPATH"] = str(site)
        from . import chart, commands, models, python, server, wire

        write(version, "source", {"commit": commit.strip()})
        write(version, "names", wire.names())
        write(version, "wire", wire.record())
        write(version, "commands", commands.record())
        write(version, "models", models.record(Path(scratch)))
        for name, part in {"python": python, "chart": chart, "server": server}.items():
            write(version, name, tersely(part.observe(Path(scratch))))


typer.run(main)
