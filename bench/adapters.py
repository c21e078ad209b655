"""A server's throughput when each request names another adapter of a folder, against none.

python -m batonkv.bench.adapters HuggingFaceTB/SmolLM2-135M-Instruct
"""

import asyncio
import json
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import Annotated

import aiohttp
import torch
import typer
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from .processes import get, running, sample_sum

Positive = Annotated[int, typer.Option(min=1)]

_BASE = "base"


def main(
    model: str,
    adapters: Positive = 200,
    rank: Positive = 8,
    clients: Positive = 16,
    prompt_tokens: Positive = 128,
    output_tokens: Positive = 128,
    requests: Positive = 32,
    rounds: Positive = 3,
) -> None:
    """Adapters change every linear layer. Replies have 0.5 to 1.5 times --output-tokens.

    Three loads take turns on one server: the base model; an adapter for each client, which stays
    loaded; and the folder's adapters in turn, so that every request loads one.
    """
    with tempfile.TemporaryDirectory() as folder:
        names = save_adapters(model, Path(folder), adapters, rank)
        blocks = clients * ((prompt_tokens + 2 * output_tokens) // 16 + 1)
        flags = f"--lora-dir={folder}", f"--max-loras={clients}", f"--max-lora-rank={rank}"
        command = "serve", model, f"--served-model-name={_BASE}", f"--num-blocks={blocks}", *flags

        async def measure() -> None:
            async with running(*command) as url, aiohttp.ClientSession() as session:
                load = _Load(session, url, clients, prompt_tokens)
                await _compare(load, names, output_tokens, requests, rounds)

        asyncio.run(measure())


def save_adapters(model: str, folder: Path, count: int, rank: int) -> list[str]:
    """Random ones, as PEFT saves them in bfloat16."""
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))
    tensors = {}
    for name, module in network.named_modules():
        if isinstance(module, torch.nn.Linear) and module is not network.get_output_embeddings():
            shapes = {"A": (rank, module.in_features), "B": (module.out_features, rank)}
            for factor, shape in shapes.items():
                values = (torch.randn(shape) / 50).bfloat16()
                tensors[f"base_model.model.{name}.lora_{factor}.weight"] = values
    names = [f"adapter-{index}" for index in range(count)]
    config = json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank})
    for name in names:
        next(iter(tensors.values())).normal_(std=0.02)  # enough for a digest of its own
        (folder / name).mkdir()
        (folder / name / "adapter_config.json").write_text(config)
        save_file(tensors, folder / name / "adapter_model.safetensors")
    return names


class _Load:
    def __init__(
        self, session: aiohttp.ClientSession, url: str, clients: int, prompt_tokens: int
    ) -> None:
        self.url, self.clients = url, clients
        self._session, self._prompt_tokens = session, prompt_tokens

    async def rate(self, model_for: Callable[[int], str], lengths: list[int]) -> float:
        """Output tokens a second. `model_for` is asked for each request, with its client."""
        work, started = iter(lengths), time.perf_counter()
        clients = (self._client(partial(model_for, index), work) for index in range(self.clients))
        await asyncio.gather(*clients)
        return sum(lengths) / (time.perf_counter() - started)

    async def _client(self, model: Callable[[], str], lengths: Iterator[int]) -> None:
        for length in lengths:
            # In no cache. A request for one token is there only to load its adapter.
            prompt = random.choices(range(10, 250), k=self._prompt_tokens if length > 1 else 1)
            body = {"model": model(), "prompt": prompt, "max_tokens": length, "ignore_eos": True}
            async with self._session.post(f"{self.url}/v1/completions", json=body) as reply:
                assert reply.ok, await reply.text()
                await reply.read()


async def _compare(load: _Load, names: list[str], tokens: int, requests: int, rounds: int) -> None:
    (node,) = (each["url"] for each in json.loads(await get(f"{load.url}/cluster"))["nodes"])

    async def show_memory() -> None:
        loads = await sample_sum(node, "batonkv_adapter_loads_total", outcome="loaded")
        load_s = await sample_sum(node, "batonkv_adapter_load_seconds_total") / loads
        mib = await sample_sum(node, "process_resident_memory_bytes") / 2**20
        print(
            f"{loads:.0f} loads of {1000 * load_s:.0f} ms: the node has {mib:.0f} MiB", flush=True
        )

    in_turn, figures = cycle(names), []
    for count in 3 * load.clients, len(names) - 3 * load.clients:
        await load.rate(lambda _: next(in_turn), [1] * count)
        await show_memory()
    spread = range(-(-tokens // 2), tokens * 3 // 2 + 1)
    for seed in range(rounds):
        lengths = random.Random(seed).choices(spread, k=requests)
        base = await load.rate(lambda _: _BASE, lengths)
        loading = await load.rate(lambda _: next(in_turn), lengths)
        own = [next(in_turn) for _ in range(load.clients)]
        await load.rate(own.__getitem__, [1] * load.clients)
        held = await load.rate(own.__getitem__, lengths)
        figures.append((held / base, loading / base))
        print(f"Tokens/s: {base:.0f} base, {held:.0f} held, {loading:.0f} loading", flush=True)
    await show_memory()
    medians = map(median, zip(*figures, strict=True))
    print("Of the base model's throughput: {:.0%} held, {:.0%} loading".format(*medians))


if __name__ == "__main__":
    typer.run(main)
