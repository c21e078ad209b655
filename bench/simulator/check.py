"""The simulator's error: one workload on real processes, and again on their measured profile.

python -m batonkv.bench.simulator.check HuggingFaceTB/SmolLM2-135M-Instruct
"""

import asyncio
import json
import secrets
import statistics
from pathlib import Path
from typing import Annotated

import msgspec
import typer
import uvloop

from ..latency import Summary, Targets, summarise
from ..load.client import Client, Server, connect
from ..load.words import Words
from ..load.workloads import replay_trace
from ..processes import get, running, sample_sum
from ..tables import print_table
from ..trace import Chats, Trace, generate_trace
from .fleet import Layout
from .profile import Profile
from .replay import replay

_BLOCK_SIZE, _STEP_TOKENS = 16, 512
_SHORT, _LONG, _OUTPUT = 128, 1024, 24
_UNCACHED = 256  # about, in a request of this workload
_TARGETS = Targets(first_token_s=1.0, inter_token_s=0.05)


async def measure_profile(client: Client, url: str, source: str) -> Profile:
    """From a short and a long prompt, each alone on an idle fleet."""
    words = Words(secrets.token_hex())

    async def alone(tokens: int) -> tuple[float, float]:
        outcomes = [(await client.complete(words.take(tokens), _OUTPUT))[0] for _ in range(3)]
        gap_s = statistics.median(outcome.mean_gap_s for outcome in outcomes)
        return statistics.median(outcome.first_token_s for outcome in outcomes) / tokens, gap_s

    (short_s, short_gap_s), (long_s, long_gap_s) = await alone(_SHORT), await alone(_LONG)
    pair_s = max(2 * (long_s - short_s) / (_LONG - _SHORT), 0)
    context_s = max((long_gap_s - short_gap_s) / (_LONG - _SHORT), 0)
    nodes = json.loads(await get(f"{url}/cluster"))["nodes"]
    return Profile(
        source=source,
        prefill_tokens_per_s=1 / (long_s - pair_s * _LONG / 2),
        fetch_tokens_per_s=statistics.mean(
            node["rates"]["fetch_tokens_per_s"] for node in nodes if node["role"] != "prefill"
        ),
        decode_step_s=long_gap_s - context_s * _LONG,
        decode_context_s=context_s,
        prefill_context_s=pair_s,
        max_num_batched_tokens=_STEP_TOKENS,
        stream_gap_s=None,
    )


def paced(trace: Trace, profile: Profile, load: float) -> Trace:
    """At a load of 1, requests come as fast as a node could serve them one at a time."""
    request_s = _UNCACHED / profile.prefill_tokens_per_s + _OUTPUT * profile.decode_step_s
    return trace.faster(load / request_s)


async def run_for_real(
    model: str, layout: Layout, trace: Trace, load: float
) -> tuple[Profile, float, Summary]:
    flags = (
        *("--prefill", layout.prefill, "--decode", layout.decode),
        *("--block-size", _BLOCK_SIZE, "--num-blocks", layout.cache_tokens // _BLOCK_SIZE),
        *("--max-num-batched-tokens", _STEP_TOKENS),
    )
    async with running("serve", model, *flags) as url, connect(Server(url)) as client:
        profile = await measure_profile(client, url, f"measured with {model}")
        nodes = [node["url"] for node in json.loads(await get(f"{url}/cluster"))["nodes"]]

        async def computed_tokens() -> float:
            name = "batonkv_prompt_tokens_total"
            return sum(
                await asyncio.gather(*(sample_sum(n, name, source="computed") for n in nodes))
            )

        client.outcomes, before = [], await computed_tokens()
        await replay_trace(client, paced(trace, profile, load), "check")
        latency = summarise(client.outcomes, _TARGETS)
        return profile, 1 - (await computed_tokens() - before) / latency.prompt_tokens, latency


def _figures(reuse: float, run: Summary) -> dict[str, float]:
    figures = {"Prompt tokens reused (%)": 100 * reuse}
    for name, spread in ("First token", run.first_token_s), ("Between tokens", run.inter_token_s):
        for part in "mean", "p50", "p90":
            figures[f"{name}, {part} (ms)"] = 1000 * getattr(spread, part)
    return figures


def main(
    model: Annotated[str, typer.Argument(help="A hub name or a folder.")],
    prefill: Annotated[int, typer.Option(min=0)] = 1,
    decode: Annotated[int, typer.Option(min=1)] = 1,
    requests: Annotated[int, typer.Option(min=2)] = 60,
    load: Annotated[float, typer.Option(min=0.01, help="Of one node, without batching.")] = 0.7,
    save_profile: Annotated[Path | None, typer.Option(help="For batonkv simulate.")] = None,
) -> None:
    chats = Chats(requests, 1.0, prefix_tokens=256, prompt_tokens=128, output_tokens=24, think_s=6)
    trace, layout = generate_trace(chats, _BLOCK_SIZE), Layout(prefill, decode, cache_tokens=4096)
    profile, reuse, latency = uvloop.run(run_for_real(model, layout, trace, load))
    print("Profile:", text := msgspec.json.encode(profile).decode())
    if save_profile:
        save_profile.write_text(text + "\n", encoding="utf-8")
    result = replay(paced(trace, profile, load), layout, profile, "batonkv", _TARGETS)
    real, simulated = _figures(reuse, latency), _figures(result.reuse, result.latency)
    print_table(
        [
            ("", "Real", "Simulated", "Error"),
            ("Failed", str(latency.failed), str(result.latency.failed), ""),
            *(
                (name, f"{value:.1f}", f"{simulated[name]:.1f}", _error(simulated[name], value))
                for name, value in real.items()
            ),
        ]
    )


def _error(simulated: float, real: float) -> str:
    return f"{simulated / real - 1:+.0%}" if real else "-"


if __name__ == "__main__":
    typer.run(main)
