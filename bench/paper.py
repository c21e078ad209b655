"""What paging buys, as the PagedAttention paper measured it, on the production pool and scheduler.

python -m batonkv.bench.paper                 # a stand-in for the model, in simulated time
python -m batonkv.bench.paper --model MODEL   # the model's own beams, in real time
"""

import math
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Annotated

import typer

from ..protocol.generation import Logprobs, Request, Sampling
from ..scheduling.generation import Generations
from ..scheduling.scheduler import Scheduler
from ..scheduling.settings import SchedulerSettings
from ..scheduling.step import Result, Sampled, Step
from .load.words import Words
from .simulator.profile import DEFAULT_PROFILE
from .tables import Row, print_table

LIMITS = SchedulerSettings(
    num_blocks=1024,
    block_size=16,
    max_model_len=2048,
    max_num_seqs=256,
    max_num_batched_tokens=2048,
    enable_prefix_caching=False,  # so that only a request's own sequences share
)
MEAN_LENGTHS = {"Chats": (160, 340), "Instructions": (20, 60)}  # of prompts and of replies
WIDTHS = 2, 4, 6


@dataclass(frozen=True)
class Model:
    run: Callable[[Step], tuple[Iterable[Result], float]]
    prompt: Callable[[int], list[int]]


@dataclass
class Usage:
    """Sums over all steps."""

    steps: int = 0
    seconds: float = 0.0
    sampled: int = 0
    tokens: int = 0  # with KV, in each sequence
    sequences: int = 0
    blocks: int = 0  # taken from the pool
    unshared_blocks: int = 0  # that the same sequences would take if each had its own


def serve(requests: list[Request], limits: SchedulerSettings, model: Model) -> Usage:
    scheduler, usage = Scheduler(limits), Usage()
    generations = Generations(scheduler)
    for key, request in enumerate(requests):
        scheduler.add(generations.start(str(key), request).leader)
    while step := scheduler.plan(usage.seconds):
        results, seconds = model.run(step)
        scheduler.complete()
        usage.steps += 1
        usage.seconds += seconds
        usage.sampled += sum(chunk.draw is not None for chunk in step.chunks)
        usage.sequences += len(scheduler.admitted)
        usage.tokens += sum(sequence.computed for sequence in scheduler.admitted)
        usage.unshared_blocks += sum(len(sequence.blocks) for sequence in scheduler.admitted)
        usage.blocks += scheduler.pool.num_active
        generations.accept(results)
    assert not generations.active
    return usage


def draw_requests(count: int, means: tuple[int, int], model: Model) -> list[Request]:
    """Log-normal lengths, cut off at half the context each."""
    draw = random.Random(0)

    def length(mean: int) -> int:
        tokens = math.ceil(draw.lognormvariate(math.log(mean) - 0.32, 0.8))
        return min(tokens, LIMITS.max_model_len // 2)

    return [
        Request(
            prompt=model.prompt(length(means[0])),
            sampling=Sampling(max_tokens=length(means[1]), seed=seed),
        )
        for seed in range(count)
    ]


def paged_and_reserved(requests: list[Request], model: Model) -> tuple[Usage, Usage]:
    """To reserve the longest length for each sequence is to seat only as many as then fit."""
    longest = LIMITS.blocks_for(LIMITS.max_model_len)
    reserved = serve(requests, replace(LIMITS, max_num_seqs=LIMITS.num_blocks // longest), model)
    return serve(requests, LIMITS, model), replace(reserved, blocks=reserved.sequences * longest)


def saved_by_sharing(requests: list[Request], width: int, beams: bool, model: Model) -> float:
    wide = [
        Request(
            prompt=request.prompt,
            sampling=Sampling(
                max_tokens=request.sampling.max_tokens, seed=seed, n=width, beam_search=beams
            ),
        )
        for seed, request in enumerate(requests)
    ]
    runs = [serve([request], LIMITS, model) for request in wide]  # alone, so that none is preempted
    return 1 - sum(run.blocks for run in runs) / sum(run.unshared_blocks for run in runs)


def stand_in() -> Model:
    """Each next token takes a random share of the probability that the likelier ones have left."""
    draw = random.Random(0)

    def sample(sequence: int, likeliest: int | None) -> Sampled:
        if not likeliest:
            return Sampled(sequence, 0)
        left = list(accumulate((draw.random() for _ in range(likeliest)), float.__mul__))
        shares = sorted((a - b for a, b in zip([1.0, *left], left, strict=False)), reverse=True)
        top = list(enumerate(map(math.log, shares)))
        return Sampled(sequence, 0, Logprobs(top[0][1], top))

    def run(step: Step) -> tuple[list[Sampled], float]:
        sampled = [sample(c.sequence, c.draw.sampling.logprobs) for c in step.chunks if c.draw]
        return sampled, DEFAULT_PROFILE.step_s(step)

    return Model(run, prompt=lambda tokens: [0] * tokens)


def real_model(name: str) -> Model:
    from tokenizers import Tokenizer

    from ..checkpoint.checkpoint import Checkpoint
    from ..checkpoint.files import find_model
    from ..engine.engine import load_engine
    from ..engine.settings import EngineSettings

    folder, words = find_model(name, weights=True), Words("paper")
    settings = EngineSettings(
        num_blocks=LIMITS.num_blocks,
        max_model_len=LIMITS.max_model_len,
        max_num_batched_tokens=LIMITS.max_num_batched_tokens,
    )
    runner = load_engine(Checkpoint.open(folder), settings).runner
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def run(step: Step) -> tuple[Iterable[Result], float]:
        result = runner.launch(step).result()
        return result.sampled, result.seconds

    return Model(run, prompt=lambda tokens: tokenizer.encode(words.take(tokens)).ids[:tokens])


def main(
    model: Annotated[str | None, typer.Option(help="Default: a stand-in.")] = None,
    requests: Annotated[int, typer.Option(min=1, help="For memory use and throughput.")] = 500,
    wide_requests: Annotated[int, typer.Option(min=1, help="For each width.")] = 40,
) -> None:
    runner = real_model(model) if model else stand_in()
    print(f"Model: {model}" if model else f"Simulated time. Profile: {DEFAULT_PROFILE.source}")
    for name, means in MEAN_LENGTHS.items():
        drawn = draw_requests(max(requests, wide_requests), means, runner)
        runs = paged_and_reserved(drawn[:requests], runner)
        held = [run.tokens / run.blocks / LIMITS.block_size for run in runs]
        print()
        print_table(
            [
                (f"{name} ({means[0]} tokens in, {means[1]} out)", "Paged", "Reserved"),
                ("Allocated KV that holds tokens", *(f"{share:.1%}" for share in held)),
                ("Sequences in a step", *(f"{run.sequences / run.steps:.1f}" for run in runs)),
                ("Tokens a second", *(f"{run.sampled / run.seconds:,.0f}" for run in runs)),
            ]
        )
        rows: list[Row] = [("Blocks saved by sharing, at width", *map(str, WIDTHS))]
        for label, beams in ("Parallel sampling", False), ("Beam search", True):
            saved = [saved_by_sharing(drawn[:wide_requests], w, beams, runner) for w in WIDTHS]
            rows.append((label, *(f"{share:.1%}" for share in saved)))
        print()
        print_table(rows)


if __name__ == "__main__":
    typer.run(main)
