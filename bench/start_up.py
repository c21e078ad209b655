"""From starting `batonkv serve` to its first token, beside `import torch` alone.

python -m batonkv.bench.start_up HuggingFaceTB/SmolLM2-135M-Instruct
"""

import statistics
import subprocess
import sys
import time
from typing import Annotated

import typer
import uvloop

from ..checkpoint.files import find_model
from ..common.errors import StartupError
from .load.client import Server, connect
from .processes import running
from .tables import print_table


async def _serve_s(model: str) -> float:
    started = time.perf_counter()
    async with running("serve", model) as url, connect(Server(url)) as client:
        outcome, _ = await client.complete("Hello", 1)
        if outcome.error:
            raise StartupError(f"a request failed: {outcome.error}")
        return time.perf_counter() - started


def _import_torch_s() -> float:
    started = time.perf_counter()
    # An orderly exit would add the time to take torch apart.
    subprocess.run([sys.executable, "-P", "-c", "import os, torch; os._exit(0)"], check=True)
    return time.perf_counter() - started


def main(
    model: Annotated[str, typer.Argument(help="A hub name or a folder.")],
    repeats: Annotated[int, typer.Option(min=1, help="Starts of each.")] = 5,
) -> None:
    find_model(model, weights=True)  # the download is not timed
    # The two take turns, so that a change in the machine's speed reaches both.
    pairs = [(_import_torch_s(), uvloop.run(_serve_s(model))) for _ in range(repeats)]
    rows = [("Seconds", "Median", "Least", "Most")]
    labels = "import torch", "batonkv serve, to its first token"
    for label, times in zip(labels, zip(*pairs, strict=True), strict=True):
        median, least, most = (f"{of(times):.2f}" for of in (statistics.median, min, max))
        rows.append((label, median, least, most))
    print_table(rows)


if __name__ == "__main__":
    typer.run(main)
