"""Flags that `simulate` and `bench` share."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ..common.errors import StartupError
from .extras import import_extra

if TYPE_CHECKING:
    from ..bench.latency import Targets

MAX_TOKENS = 2**20


@dataclass(frozen=True)
class ReportFlags:
    first_token_target: Annotated[float, Option(min=1e-6, help="In seconds.")] = 2.0
    inter_token_target: Annotated[
        float, Option(min=1e-6, help="In seconds, for the mean gap of a request.")
    ] = 0.05
    json: Annotated[bool, Option("--json", help="Print one JSON object, and no table.")] = False
    plot: Annotated[Path | None, Option(help="Draw latencies in this PNG, SVG or PDF file.")] = None

    @property
    def targets(self) -> "Targets":
        from ..bench.latency import Targets

        return Targets(self.first_token_target, self.inter_token_target)

    def check_plot(self) -> None:
        """Before the run, so that none is lost to a mistyped name."""
        if (path := self.plot) is None:
            return
        import_extra("matplotlib", "--plot", extra="plot")
        if path.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise StartupError(f"--plot {path} must end in .png, .svg or .pdf")
        if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise StartupError(f"--plot {path} cannot be written")


@dataclass(frozen=True)
class TraceFlags:
    requests: Annotated[
        int | None, Option(min=1, max=10**7, help="How many. Default for a trace: all of it.")
    ] = None
    speed: Annotated[
        float, Option(min=1e-3, help="Replay a trace this many times as fast as it was recorded.")
    ] = 1.0
    block_size: Annotated[
        int | None,
        Option(
            min=1, max=MAX_TOKENS, help="Tokens for each hash id. Default: what the trace fits."
        ),
    ] = None
