"""Five fixed workloads for comparing servers. Each returns the figures that it is judged by."""

import asyncio
import random
import statistics
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from ..latency import Outcome, Spread
from .client import Client
from .words import Words
from .workloads import Shape, at_concurrency

Figures = dict[str, float]


async def single(client: Client, words: Words) -> Figures:
    await at_concurrency(client, Shape(3, 1, prompt_tokens=64, output_tokens=128), words, users=1)
    return _output_rate(client.outcomes)


async def prefill(client: Client, words: Words) -> Figures:
    await at_concurrency(client, Shape(3, 1, prompt_tokens=2048, output_tokens=1), words, users=1)
    tokens = sum(outcome.prompt_tokens for outcome in client.outcomes)
    return {"tokens_per_s": tokens / sum(outcome.first_token_s for outcome in client.outcomes)}


def batch_lengths() -> list[tuple[int, int]]:
    """Of each prompt and its output."""
    draw = random.Random(0)  # every run does the same amount of work
    return [(draw.randint(32, 256), draw.randint(32, 256)) for _ in range(32)]


async def batch(client: Client, words: Words) -> Figures:
    lengths = batch_lengths()
    await asyncio.gather(*[client.complete(words.take(size), output) for size, output in lengths])
    return _output_rate(client.outcomes)


async def chat(client: Client, words: Words) -> Figures:
    shape = Shape(8, turns=4, prompt_tokens=64, output_tokens=32, prefix_tokens=512)
    await at_concurrency(client, shape, words, users=8)
    median_s = statistics.median(outcome.first_token_s for outcome in client.outcomes)
    return _output_rate(client.outcomes) | {"median_first_token_s": median_s}


async def mixed(client: Client, words: Words) -> Figures:
    async def send(after_s: float, prompt: str, output_tokens: int) -> Outcome:
        await asyncio.sleep(after_s)
        # Past their end, replies are full of special tokens. Hidden, each would double a gap.
        return (await client.complete(prompt, output_tokens, show_special=True))[0]

    streams, long_prompts = await asyncio.gather(
        asyncio.gather(*[send(0, words.take(16), 256) for _ in range(4)]),
        asyncio.gather(*[send(after_s, words.take(1024), 1) for after_s in (1, 3, 5)]),
    )
    tokens = sum(stream.output_tokens for stream in streams)
    figures = {"tokens_per_s": tokens / _seconds(client.outcomes)}
    if gaps := Spread.of(sum((stream.gaps_s for stream in streams), Counter[float]())):
        figures |= {"p99_gap_s": gaps.p99, "max_gap_s": gaps.max}
    waits_s = [outcome.first_token_s for outcome in long_prompts]
    return figures | {"mean_long_first_token_s": statistics.mean(waits_s)}


def _output_rate(outcomes: Sequence[Outcome]) -> Figures:
    return {"tokens_per_s": sum(outcome.output_tokens for outcome in outcomes) / _seconds(outcomes)}


def _seconds(outcomes: Sequence[Outcome]) -> float:
    return max(o.last_at for o in outcomes) - min(o.sent_at for o in outcomes)


class Preset(NamedTuple):
    run: Callable[..., Awaitable[Figures]]  # of a client and words
    requests: int


PRESETS = {
    "single": Preset(single, 3),
    "prefill": Preset(prefill, 3),
    "batch": Preset(batch, 32),
    "chat": Preset(chat, 32),
    "mixed": Preset(mixed, 7),
}
