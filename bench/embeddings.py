"""Embedding over HTTP, beside sentence-transformers in a process of its own. Install that first.

python -m batonkv.bench.embeddings sentence-transformers/all-MiniLM-L6-v2
"""

import asyncio
import base64
import multiprocessing
import random
import time
from collections.abc import Awaitable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Annotated, Any

import aiohttp
import numpy as np
import typer
import uvloop

from ..checkpoint.files import find_model
from ..common.machine import usable_cores
from ..text.loading import load_tokenizer
from .processes import running
from .tables import Row, print_table

_LONGEST_WORDS = 250
_SPREAD = 0.9  # of the logarithm of a text's length
_TEXTS_A_REQUEST = 2000
_SENT_SINGLY = 1000  # of the texts


def mixed_texts(model: str, count: int, median_words: int) -> list[str]:
    """Of the model's own words, from a few to a page."""
    vocabulary = load_tokenizer(find_model(model, weights=False), False)[1].get_vocab()
    words, draw = sorted(w for w in vocabulary if w.isascii() and w.isalpha()), random.Random(0)
    lengths = (round(median_words * draw.lognormvariate(0, _SPREAD)) for _ in range(count))
    return [" ".join(draw.choices(words, k=min(max(k, 1), _LONGEST_WORDS))) for k in lengths]


@cache
def _peer(model: str, dtype: str) -> Any:
    import torch

    torch.set_num_threads(usable_cores())
    kind = import_module("sentence_transformers").SentenceTransformer
    return kind(model, model_kwargs={"dtype": getattr(torch, dtype)})


def _embed_in_peer(model: str, dtype: str, calls: list[list[str]]) -> Any:
    return np.concatenate([_peer(model, dtype).encode(texts) for texts in calls])


async def _embed_over_http(url: str, calls: list[list[str]], clients: int) -> Any:
    rows, pending = dict[int, list[Any]](), enumerate(calls)

    async def client(http: aiohttp.ClientSession) -> None:
        for index, texts in pending:
            body = {"input": texts, "encoding_format": "base64", "truncate_prompt_tokens": -1}
            async with http.post(f"{url}/v1/embeddings", json=body) as reply:
                data = (await reply.json())["data"]
            rows[index] = [np.frombuffer(base64.b64decode(x["embedding"]), "<f4") for x in data]

    async with aiohttp.ClientSession(raise_for_status=True) as http:
        await asyncio.gather(*(client(http) for _ in range(clients)))
    return np.array([row for index in sorted(rows) for row in rows[index]])


async def _timed(work: Awaitable[Any]) -> tuple[float, Any]:
    began = time.perf_counter()
    vectors = await work
    return len(vectors) / (time.perf_counter() - began), vectors


async def measure(model: str, dtype: str, texts: list[str], clients: int) -> None:
    loop, spawn = asyncio.get_running_loop(), multiprocessing.get_context("spawn")
    whole = [texts[at : at + _TEXTS_A_REQUEST] for at in range(0, len(texts), _TEXTS_A_REQUEST)]
    cases = {
        "All at once": (whole, 1),
        f"One a call; {clients} clients": ([[t] for t in texts[:_SENT_SINGLY]], clients),
    }
    rows: list[Row] = [("Texts a second", "batonkv", "sentence-transformers", "Ratio", "Differ by")]
    with ProcessPoolExecutor(1, spawn) as peer:

        async def theirs(calls: list[list[str]]) -> Any:
            return await loop.run_in_executor(peer, _embed_in_peer, model, dtype, calls)

        async with running("serve", model, f"--dtype={dtype}") as url:
            await theirs([texts[:32]])
            await _embed_over_http(url, [texts[:32]], 1)
            for name, (calls, count) in cases.items():
                their_rate, expected = await _timed(theirs(calls))
                rate, vectors = await _timed(_embed_over_http(url, calls, count))
                error = np.abs(vectors - expected).max()
                ratio = f"{rate / their_rate:.2f}"
                rows.append((name, f"{rate:,.0f}", f"{their_rate:,.0f}", ratio, f"{error:.1e}"))
    print_table(rows)


def main(
    model: str,
    texts: Annotated[int, typer.Option(min=1)] = 2000,
    median_words: Annotated[int, typer.Option(min=1)] = 40,
    clients: Annotated[int, typer.Option(min=1, max=100)] = 32,
    dtype: str = "float32",
) -> None:
    """Both use every core. Ours shares them with its router and with this client."""
    if not find_spec("sentence_transformers"):
        raise SystemExit("this needs `pip install sentence-transformers`")
    uvloop.run(measure(model, dtype, mixed_texts(model, texts, median_words), clients))


if __name__ == "__main__":
    typer.run(main)
