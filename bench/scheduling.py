"""A node's own time around a decode step: planning it, preparing its tensors, taking its tokens.

python -m batonkv.bench.scheduling
"""

import gc
import statistics
import time
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import Annotated

import torch
import typer

from ..common.garbage import settle_memory
from ..engine.execution.inputs import InputBuffers
from ..protocol.generation import Request, Sampling
from ..scheduling.generation import Generations
from ..scheduling.scheduler import Scheduler
from ..scheduling.settings import SchedulerSettings
from ..scheduling.step import Sampled
from .tables import Row, print_table

_BLOCK_SIZE = 16
_SIZES, _STEPS_A_TURN = (256, 1024, 2560), 10


def time_steps(sequences: int, context: int, steps: int) -> Iterator[list[float]]:
    """Each step's seconds to plan, to prepare, and to complete. One step is always in flight."""
    longest = 2 * context + steps + 4
    blocks = sequences * (longest // _BLOCK_SIZE + 1)
    limits = SchedulerSettings(blocks, _BLOCK_SIZE, longest, sequences, 2 * sequences * context)
    scheduler, buffers = Scheduler(limits), InputBuffers(limits, torch.device("cpu"))
    generations = Generations(scheduler)
    for number in range(sequences):
        prompt = [number] * (context // 2 + number * 37 % context + 1)
        request = Request(prompt=prompt, sampling=Sampling(max_tokens=longest, seed=number))
        scheduler.add(generations.start(str(number), request).leader)
    running = scheduler.plan(0)
    gc.collect()
    for _ in range(steps):
        assert running and len(running.chunks) == sequences
        sampled = [Sampled(chunk.sequence, 1) for chunk in running.chunks]
        marks = [time.thread_time()]
        running = scheduler.plan(0)
        marks.append(time.thread_time())
        assert running
        buffers.load(running)
        marks.append(time.thread_time())
        scheduler.complete()
        generations.accept(sampled)
        marks.append(time.thread_time())
        yield [end - start for start, end in pairwise(marks)]


def main(
    context: Annotated[int, typer.Option(min=1, help="Mean tokens in a sequence.")] = 1024,
    steps: Annotated[int, typer.Option(min=1, help="For each batch size.")] = 100,
) -> None:
    settle_memory()  # as a node does
    rows: list[Row] = [("Sequences", "Plan (ms)", "Prepare", "Both", "Each (µs)", "Complete (ms)")]
    runs = {sequences: time_steps(sequences, context, steps) for sequences in _SIZES}
    timings = {sequences: list[list[float]]() for sequences in _SIZES}
    for _ in range(0, steps, _STEPS_A_TURN):  # in turns, so that a slow spell reaches every size
        for sequences, run in runs.items():
            timings[sequences] += islice(run, _STEPS_A_TURN)
    for sequences, timed in timings.items():
        plan, prepare, complete = (1e3 * statistics.median(p) for p in zip(*timed, strict=True))
        figures = plan, prepare, plan + prepare, 1e3 * (plan + prepare) / sequences, complete
        rows.append((f"{sequences:,}", *(f"{figure:.2f}" for figure in figures)))
    print_table(rows)


if __name__ == "__main__":
    typer.run(main)
