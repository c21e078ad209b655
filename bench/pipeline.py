"""Stages of one thread each, against one thread, on the `batch` preset.

python -m batonkv.bench.pipeline HuggingFaceTB/SmolLM2-135M-Instruct
"""

import asyncio
from statistics import median
from typing import Annotated

import typer

from ..common.errors import StartupError
from .load.client import Server, connect
from .load.presets import batch
from .load.words import Words
from .processes import running
from .tables import print_table


def main(
    model: str,
    stages: Annotated[int, typer.Option(min=2)] = 2,
    layers: Annotated[str | None, typer.Option(help="As --pipeline-layers.")] = None,
    rounds: Annotated[int, typer.Option(min=1)] = 3,
    scale: Annotated[float, typer.Option(min=0.01, help="Of the prompts' lengths.")] = 1.0,
) -> None:
    """The two servers take turns. Their routers and the client share the same cores."""
    split = [f"--pipeline-parallel-size={stages}", f"--threads={stages}"]
    split += [f"--pipeline-layers={layers}"] if layers else []

    async def measure() -> list[list[float]]:
        async with (
            running("serve", model, "--threads=1") as one,
            running("serve", model, *split) as several,
        ):
            return [
                [await _rate(url, Words(str(number), scale)) for url in (one, several)]
                for number in range(rounds)
            ]

    figures = [(one, several, several / one) for one, several in asyncio.run(measure())]
    medians = map(median, zip(*figures, strict=True))
    heading = "Tokens a second", "One thread", f"{stages} stages", "Speed-up"
    print_table([heading, ("batch", *map(format, medians, [".1f", ".1f", ".2f"]))])


async def _rate(url: str, words: Words) -> float:
    async with connect(Server(url)) as client:
        figures = await batch(client, words)
        if errors := [outcome.error for outcome in client.outcomes if outcome.error]:
            raise StartupError(f"a request failed: {errors[0]}")
        return figures["tokens_per_s"]


if __name__ == "__main__":
    typer.run(main)
