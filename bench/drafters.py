"""A drafter's gain for one greedy chat stream, and its cost on the `batch` preset.

python -m batonkv.bench.drafters HuggingFaceTB/SmolLM2-1.7B-Instruct \\
    '{"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "quantization": "int8"}'
"""

import json
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated

import typer

from ..engine import LLM, SamplingParams
from ..engine.offline import RequestOutput
from ..scheduling.drafts import NgramDrafter
from .load.presets import batch_lengths
from .load.words import Words

_QUESTIONS = [
    "Explain how vaccines train the immune system.",
    "Write a Python function that checks whether a string is a palindrome, and explain it.",
    "Write a short story about a lighthouse keeper.",
    "What should I see on a three-day trip to Rome?",
]
Work = Callable[[], list[RequestOutput]]


def main(
    model: str,
    speculative_config: str,
    chat: bool = True,
    batch: bool = True,
    max_tokens: Annotated[int, typer.Option(min=1, help="Of a chat's reply.")] = 128,
    scale: Annotated[float, typer.Option(min=0.01, help="Of the batch's lengths.")] = 1.0,
    threads: Annotated[int | None, typer.Option(min=1)] = None,
) -> None:
    """One engine runs each workload without its drafter, and then with it. Prompts count too."""
    llm = LLM(
        model,
        speculative_config=json.loads(speculative_config),
        threads=threads,
        num_blocks=1024,
        enable_prefix_caching=False,
    )
    print("| Workload | Tokens/s without | With | Speed-up | Drafts | Right | Same replies |")
    print("|---" * 7 + "|")
    if chat:
        greedy = SamplingParams(max_tokens=max_tokens, temperature=0)
        turns = [[{"role": "user", "content": question}] for question in _QUESTIONS]
        ask = partial(llm.chat, sampling_params=greedy, use_tqdm=False)
        _compare("One chat", llm, [partial(ask, turn) for turn in turns])
    if batch:
        words, lengths = Words("drafters", scale), batch_lengths()
        prompts = [words.take(size) for size, _ in lengths]
        params = [
            SamplingParams(max_tokens=max(round(output * scale), 1), temperature=0, ignore_eos=True)
            for _, output in lengths
        ]
        _compare("`batch`", llm, [partial(llm.generate, prompts, params, use_tqdm=False)])


def _compare(name: str, llm: LLM, rounds: list[Work]) -> None:
    scheduler, drafter = llm._scheduler, llm._scheduler.drafter
    none = NgramDrafter(replace(scheduler.settings, speculative_tokens=0), scheduler.cache)
    drafted, accepted = drafter.drafted, drafter.accepted
    seconds, replies = [0.0, 0.0], [list[list[int]](), list[list[int]]()]
    for work in rounds:
        for side, each in enumerate([none, drafter]):
            scheduler.drafter, started = each, time.perf_counter()
            replies[side] += [result.outputs[0].token_ids for result in work()]
            seconds[side] += time.perf_counter() - started
    plain, drafting = (sum(map(len, r)) / s for r, s in zip(replies, seconds, strict=True))
    same = sum(one == other for one, other in zip(*replies, strict=True))
    print(
        f"| {name} | {plain:.1f} | {drafting:.1f} | {drafting / plain:.2f} "
        f"| {drafter.drafted - drafted} | {drafter.accepted - accepted} "
        f"| {same} of {len(replies[0])} |",
        flush=True,
    )


if __name__ == "__main__":
    typer.run(main)
