"""What FP8 KV does to the time of the C++ kernels, against bfloat16 KV.

python -m batonkv.bench.fp8_kv HuggingFaceTB/SmolLM2-135M-Instruct
"""

from typing import Annotated

import torch
import typer

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.files import find_model
from ..common.machine import usable_cores
from ..kernels.choice import choose_backend
from .cpu_kernels import CASES, Subject, best_seconds
from .tables import print_table

_TURNS = 3  # taken in turn, so that a busy moment does not fall on one side alone


def main(
    model: Annotated[str, typer.Argument(help="A hub name or a folder; only its shapes are used.")],
    threads: Annotated[int, typer.Option(min=1)] = usable_cores(),
    seconds: Annotated[float, typer.Option(help="How long to repeat each case.")] = 0.6,
) -> None:
    checkpoint = Checkpoint.open(find_model(model, weights=False))
    backend = choose_backend("cpu", torch.device("cpu"), threads)
    subjects = [Subject(backend, checkpoint, torch.bfloat16, fp8_kv) for fp8_kv in (False, True)]
    rows = [("Part", "Sequences", "New tokens", "Context", "bfloat16 (ms)", "FP8's time")]
    for case in (case for case in CASES if case.part != "linear"):
        runs = [subject.prepare(case) for subject in subjects]
        times = [best_seconds(run, seconds / _TURNS) for run in runs * _TURNS]
        wide, narrow = min(times[::2]), min(times[1::2])
        sizes = str(case.sequences), str(case.query), str(case.context)
        rows.append((case.part, *sizes, f"{wide * 1e3:.1f}", f"{narrow / wide:.2f}x"))
    print(f"{backend.name}, {threads} threads")
    print_table(rows)


if __name__ == "__main__":
    typer.run(main)
