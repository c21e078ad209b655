"""A long prompt's first token: computed, and then from the disk cache after a restart.

python -m batonkv.bench.disk HuggingFaceTB/SmolLM2-135M-Instruct
"""

import os
import random
import statistics
import tempfile
from pathlib import Path
from typing import Annotated

import typer
import uvloop

from ..common.errors import StartupError
from .load.client import Server, connect
from .processes import running
from .tables import print_table


async def _first_tokens_s(model: str, folder: str, prompts: list[list[int]]) -> list[float]:
    times = []
    async with (
        running("serve", model, f"--disk-cache-dir={folder}") as url,
        connect(Server(url)) as client,
    ):
        for prompt in prompts:
            outcome, _ = await client.complete(prompt, 1)
            if outcome.error:
                raise StartupError(f"a request failed: {outcome.error}")
            times.append(outcome.first_token_s)
    return times


def _leave_memory(folder: str) -> None:
    """Or the reads would be from the kernel's cache, and not from the disk."""
    for path in Path(folder).glob("*/*"):
        with path.open("rb") as file:
            os.fsync(file)
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main(
    model: Annotated[str, typer.Argument(help="A hub name or a folder.")],
    tokens: Annotated[int, typer.Option(min=32, help="In each prompt.")] = 2048,
    repeats: Annotated[int, typer.Option(min=1, help="Prompts.")] = 3,
    directory: Annotated[Path | None, typer.Option(help="On the disk to measure.")] = None,
) -> None:
    draw = random.Random(0)
    prompts = [draw.choices(range(100), k=tokens) for _ in range(repeats)]
    with tempfile.TemporaryDirectory(dir=directory) as folder:
        computed_s = statistics.median(uvloop.run(_first_tokens_s(model, folder, prompts)))
        _leave_memory(folder)
        loaded_s = statistics.median(uvloop.run(_first_tokens_s(model, folder, prompts)))
    print_table(
        [
            ("First token, computed, median (ms)", f"{computed_s * 1e3:,.0f}"),
            ("From disk after a restart", f"{loaded_s * 1e3:,.0f}"),
            ("Times sooner", f"{computed_s / loaded_s:.1f}"),
        ]
    )


if __name__ == "__main__":
    typer.run(main)
