"""What a split costs: a long prompt's first token beside one node's, memory, and CPU when idle.

python -m batonkv.bench.handoff HuggingFaceTB/SmolLM2-135M-Instruct
"""

import asyncio
import json
import random
import statistics
import time
from typing import Annotated

import typer
import uvloop

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.files import find_model, weight_files
from ..common.errors import StartupError
from .load.client import Client, Server, connect
from .processes import get, running, sample_sum
from .tables import Row, print_table

_BLOCK_SIZE = 16
_SPLIT = "--prefill=1", "--decode=1", "--disaggregate=always"


async def _first_token_s(client: Client, prompt: list[int]) -> float:
    outcome, _ = await client.complete(prompt, 1)
    if outcome.error:
        raise StartupError(f"a request failed: {outcome.error}")
    return outcome.first_token_s


async def _first_tokens(one_url: str, split_url: str, tokens: int, repeats: int) -> list[Row]:
    """The two take turns, so that a change in the machine's speed reaches both."""
    pairs, draw = [], random.Random(0)
    async with connect(Server(one_url)) as one, connect(Server(split_url)) as split:
        for _ in range(repeats):
            prompt = draw.choices(range(100), k=tokens)
            pairs.append((await _first_token_s(one, prompt), await _first_token_s(split, prompt)))
    one_s, split_s = map(statistics.median, zip(*pairs, strict=True))
    ratio = statistics.median(after / before for before, after in pairs)
    return [
        ("First token from one node, median (ms)", f"{one_s * 1e3:,.0f}"),
        ("With a hand-off", f"{split_s * 1e3:,.0f}"),
        ("Ratio for one prompt, median", f"{ratio:.3f}"),
    ]


async def _nodes(url: str) -> dict[str, str]:
    return {node["role"]: node["url"] for node in json.loads(await get(f"{url}/cluster"))["nodes"]}


async def _idle_share(urls: list[str], seconds: float) -> float:
    """Of one core. It includes the answer to one request for each process's metrics."""

    async def cpu_s() -> float:
        return sum([await sample_sum(url, "process_cpu_seconds_total") for url in urls])

    before_s, started = await cpu_s(), time.perf_counter()
    await asyncio.sleep(seconds)
    return (await cpu_s() - before_s) / (time.perf_counter() - started)


async def measure(model: str, tokens: int, threads: int, repeats: int, idle_s: float) -> None:
    checkpoint = Checkpoint.open(find_model(model, weights=True))
    blocks = tokens // _BLOCK_SIZE + 2  # one prompt fills it: an unused page would cost no memory
    token_bytes = checkpoint.family_config.kv_bytes_per_token(checkpoint.resolve_dtype("auto"))
    pool_bytes = blocks * _BLOCK_SIZE * token_bytes
    weight_bytes = sum(path.stat().st_size for path in weight_files(checkpoint.folder))
    flags = f"--threads={threads}", f"--block-size={_BLOCK_SIZE}", f"--num-blocks={blocks}"
    async with (
        running("serve", model, *flags) as one,
        running("serve", model, *flags, *_SPLIT) as split,
    ):
        rows = await _first_tokens(one, split, tokens, repeats)
        rows.append(("The checkpoint's weight files (MB)", f"{weight_bytes / 1e6:,.0f}"))
        rows.append(("A node's pool (MB)", f"{pool_bytes / 1e6:,.0f}"))
        split_nodes = await _nodes(split)
        for role, url in (await _nodes(one) | split_nodes).items():
            resident = await sample_sum(url, "process_resident_memory_bytes")
            rest = resident - pool_bytes  # weights may take less room here than in their files
            rows.append((f"Memory beyond the pool, role {role} (MB)", f"{rest / 1e6:,.0f}"))
        share = await _idle_share([split, *split_nodes.values()], idle_s)
    print_table([*rows, ("A router and two nodes, idle (share of a core)", f"{share:.2%}")])


def main(
    model: Annotated[str, typer.Argument(help="A hub name or a folder.")],
    tokens: Annotated[int, typer.Option(min=16, help="In each prompt.")] = 2048,
    threads: Annotated[int, typer.Option(min=1, help="For each node.")] = 1,
    repeats: Annotated[int, typer.Option(min=1, help="Prompts for each server.")] = 5,
    idle_s: Annotated[float, typer.Option(min=0, help="Seconds to watch the idle fleet.")] = 15.0,
) -> None:
    uvloop.run(measure(model, tokens, threads, repeats, idle_s))


if __name__ == "__main__":
    typer.run(main)
