"""What it costs to tell a node's other ranks of a decode step.

python -m batonkv.bench.step_messages
"""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Annotated

import msgspec
import typer

from ..common.garbage import settle_memory
from ..engine.execution.changes import StepReader, StepWriter
from ..protocol.generation import Request, Sampling
from ..scheduling.generation import Generations
from ..scheduling.scheduler import Scheduler
from ..scheduling.settings import SchedulerSettings
from ..scheduling.step import Sampled, Step
from .tables import Row, print_table

_BLOCK_SIZE = 16


def streams(sequences: int, context: int, steps: int) -> Iterator[Step]:
    """The real scheduler's, from the first after the prompts. Streams reach new blocks in turn."""
    longest = context + _BLOCK_SIZE + steps + 2
    blocks, tokens = sequences * (longest // _BLOCK_SIZE + 1), sequences * longest
    scheduler = Scheduler(SchedulerSettings(blocks, _BLOCK_SIZE, longest, sequences, tokens, False))
    generations = Generations(scheduler)
    for number in range(sequences):
        prompt = [number] * (context + number % _BLOCK_SIZE)
        request = Request(prompt=prompt, sampling=Sampling(max_tokens=longest, seed=number))
        scheduler.add(generations.start(str(number), request).leader)
    for number in range(steps + 1):
        step = scheduler.plan(0)
        assert step and len(step.chunks) == sequences
        if number:
            yield step
        scheduler.complete()
        generations.accept([Sampled(chunk.sequence, 1) for chunk in step.chunks])


def main(
    sequences: Annotated[int, typer.Option(min=1)] = 256,
    context: Annotated[int, typer.Option(min=1, help="Tokens in each sequence.")] = 32_000,
    steps: Annotated[int, typer.Option(min=2)] = 100,
) -> None:
    """The leader writes a message once, and every other rank reads it. Figures are medians."""
    settle_memory()  # as a node does
    ways: dict[str, tuple[Callable[[Step], bytes], Callable[[bytes], Step]]] = {
        "Changes": (StepWriter(with_draws=True).write, StepReader(samples=True).read),
        "The whole step": (msgspec.msgpack.encode, msgspec.msgpack.Decoder(Step).decode),
    }
    rows: list[Row] = [("Message", "Bytes", "Write (ms)", "Read (ms)", "Both (ms)")]
    for name, (write, read) in ways.items():
        timings = []
        for step in streams(sequences, context, steps):
            began = time.thread_time()
            message = write(step)
            written = time.thread_time()
            read(message)
            ended = time.thread_time()
            timings.append((len(message), written - began, ended - written, ended - began))
        size, *seconds = map(statistics.median, zip(*timings, strict=True))
        rows.append((name, f"{size:,.0f}", *(f"{1e3 * each:.2f}" for each in seconds)))
    print_table(rows)


if __name__ == "__main__":
    typer.run(main)
