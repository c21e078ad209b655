"""The router's time for one placement, from the block names to the orders.

python -m batonkv.bench.placement
"""

import random
import statistics
import time
from typing import Annotated

import typer

from ..cluster.index import MemoryIndex, Probes
from ..protocol.cluster import Load
from ..protocol.generation import Request, Sampling
from ..protocol.hashing import chain_hashes, root_hash
from ..protocol.messages import Holdings
from ..router.dispatch import candidates, commit
from ..router.placement import PlacementQuery, place
from ..scheduling.settings import SchedulerSettings
from .simulator.fleet import Layout, view_of
from .simulator.profile import DEFAULT_PROFILE
from .tables import Row, print_table

_LIMITS = SchedulerSettings(25_000, 16, 400_000, 256, 8192)


def time_placements(layout: Layout, tokens: int, cached: bool, repeats: int) -> list[float]:
    """When `cached`, every node holds some of the prompt and computes others with its start."""
    draw, size, index = random.Random(0), _LIMITS.block_size, MemoryIndex()
    request = Request(prompt=list(range(tokens)), sampling=Sampling(max_tokens=256, seed=0))
    names = chain_hashes(root_hash(), request.prompt[:-1], size)
    keys, views = Probes.of(names, size).keys, []
    for number, role in enumerate(layout.roles):
        load = Load(
            rates=DEFAULT_PROFILE.rates,
            sequences=draw.randrange(64),
            queued_tokens=draw.randrange(20_000),
            active_blocks=draw.randrange(_LIMITS.num_blocks),
        )
        views.append(view := view_of(str(number), role, _LIMITS, load))
        others = [draw.randbytes(8) for _ in range(2000)]
        held = draw.randint(1, len(keys)) if cached and keys else 0
        index.apply(view.boot_id, Holdings(others + keys[:held], []))
        view.promise(others[:500] + keys[: draw.randint(0, held)])

    seconds = []
    for _ in range(repeats):
        started = time.thread_time()
        (nodes,) = candidates(views, tokens, tokens + 256, under_way=False)
        probes = Probes.of(names, size)
        query = PlacementQuery(
            tokens, 1, 256, probes, index.lookup(probes, [v.boot_id for v in nodes.holders])
        )
        placement = place(query, nodes.generators, nodes.prefillers, nodes.holders, "auto")
        commit("key", request, None, query, placement)
        computing = (placement.prefill or placement.decode).node
        computing.promise(probes.keys)
        seconds.append(time.thread_time() - started)
        computing.withdraw(probes.keys)
    return seconds


def main(
    nodes: Annotated[int, typer.Option(min=2, max=4096)] = 256,
    tokens: Annotated[int, typer.Option(min=2, max=300_000)] = 32_000,
    repeats: Annotated[int, typer.Option(min=2, max=1000)] = 300,
) -> None:
    rows: list[Row] = [(f"{tokens:,} tokens, prefill:decode", "Median (ms)", "p99 (ms)")]
    for prefill in 0, nodes // 2:
        for cached in False, True:
            layout = Layout(prefill, nodes - prefill, _LIMITS.max_model_len)
            cuts = statistics.quantiles(time_placements(layout, tokens, cached, repeats), n=100)
            label = f"{prefill}:{nodes - prefill}, {'partly on every node' if cached else 'cold'}"
            rows.append((label, f"{cuts[49] * 1e3:.2f}", f"{cuts[98] * 1e3:.2f}"))
    print_table(rows)


if __name__ == "__main__":
    typer.run(main)
