"""A real router process in front of a node that costs nothing: its rate, and the wait it adds.

python -m batonkv.bench.router HuggingFaceTB/SmolLM2-135M-Instruct
"""

import asyncio
import os
import socket
import statistics
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Annotated

import msgspec
import typer
import uvloop
from aiohttp import web
from tokenizers import Tokenizer

from ..checkpoint.files import find_model
from ..checkpoint.fingerprint import tokenizer_digest
from ..protocol.cluster import Fingerprint, Load, ModelCard, NodeInfo, Rates
from ..protocol.connection import INFO_PATH, SECRET_VARIABLE, Connection
from ..protocol.generation import Token
from ..protocol.messages import Generate, Output, Report, Timings, ToNode, Watch
from .latency import Targets, summarise
from .load.client import Client, Server, connect
from .load.words import Words
from .processes import HOST, running, sample_sum
from .tables import print_table

_SEATS = 10**6
_CPU_SECONDS = "process_cpu_seconds_total"
_PLAIN_REPLY = b'data: {"choices":[{"text":"a"}]}\n\n'


class FreeNode:
    """Answers a request at once, then sends each stream a token every `step_s`."""

    def __init__(self, folder: Path, step_s: float, model: str = "") -> None:
        self._peers, self._step_s = socket.create_server((HOST, 0)), step_s
        self._token = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(" rain").ids[-1]
        self._info = NodeInfo(
            boot_id="free",
            role="both",
            peer_port=self._peers.getsockname()[1],
            fingerprint=Fingerprint("", tokenizer_digest(folder), "", "", 16, ""),
            num_blocks=_SEATS,
            context_tokens=_SEATS,
            max_num_seqs=_SEATS,
            max_queued=_SEATS,
            card=ModelCard(names=(model or str(folder),), source=str(folder)),
        )
        self._load, self._received = Load(rates=Rates(1e9, 1e9, step_s)), 0
        self._streams: dict[str, range] = {}  # the positions still to be sent

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[str]:
        app = web.Application()
        app.add_routes([web.get(INFO_PATH, self._describe), web.post("/v1/completions", _answer)])
        await (runner := web.AppRunner(app, access_log=None)).setup()
        await web.TCPSite(runner, HOST, 0).start()
        peers = await asyncio.start_server(self._serve_router, sock=self._peers)
        try:
            yield f"http://{HOST}:{runner.addresses[0][1]}"
        finally:
            peers.close()
            await runner.cleanup()

    async def _describe(self, request: web.Request) -> web.Response:
        return web.Response(body=msgspec.json.encode(self._info))

    async def _serve_router(self, reader: asyncio.StreamReader, out: asyncio.StreamWriter) -> None:
        link = Connection(reader, out)
        await link.accept(self._info.boot_id, os.environ.get(SECRET_VARIABLE, "").strip())
        steps = asyncio.create_task(self._step(link))
        with suppress(OSError):
            while True:
                if isinstance(order := await link.receive(ToNode | Watch), Generate):
                    self._received += 1
                    self._streams[order.key] = range(order.request.sampling.max_tokens)
                    first = Output(order.key, self._next(order.key), Timings(0, 0.0, 0.0))
                    link.send(Report(self._load, self._received, [first]))
        steps.cancel()

    async def _step(self, link: Connection) -> None:
        due = time.perf_counter()
        while True:
            outputs = [Output(key, self._next(key)) for key in list(self._streams)]
            link.send(Report(self._load, self._received, outputs))
            due = max(due + self._step_s, time.perf_counter())
            await asyncio.sleep(due - time.perf_counter())

    def _next(self, key: str) -> list[Token]:
        positions = self._streams.pop(key)
        if rest := positions[1:]:
            self._streams[key] = rest
        return [Token(0, positions[0], self._token, None if rest else "length")]


async def _answer(request: web.Request) -> web.Response:
    """The same client's time with no router on the way."""
    await request.read()
    return web.Response(body=_PLAIN_REPLY + b"data: [DONE]\n\n")


async def _short_request_s(client: Client, repeats: int) -> float:
    words = Words("short")
    outcomes = [(await client.complete(words.take(32), 1))[0] for _ in range(repeats)]
    assert not any(outcome.error for outcome in outcomes)
    return statistics.median(outcome.first_token_s for outcome in outcomes)


async def measure(model: str, streams: int, tokens: int, step_s: float, repeats: int) -> None:
    async with (
        FreeNode(find_model(model, weights=False), step_s, model).serving() as node_url,
        running("router", model, "--node", node_url) as url,
        connect(Server(url)) as client,
        connect(Server(node_url, model, ignore_eos=False)) as direct,
    ):
        plain_s = await _short_request_s(direct, repeats)
        short_cpu_s = -await sample_sum(url, _CPU_SECONDS)
        routed_s = await _short_request_s(client, repeats)
        short_cpu_s += await sample_sum(url, _CPU_SECONDS)
        client.outcomes, words = [], Words("streams")
        cpu_s, own_s = -await sample_sum(url, _CPU_SECONDS), -time.process_time()
        await asyncio.gather(*(client.complete(words.take(32), tokens) for _ in range(streams)))
        own_s += time.process_time()
        cpu_s += await sample_sum(url, _CPU_SECONDS)
        memory = await sample_sum(url, "process_resident_memory_bytes")
    run = summarise(client.outcomes, Targets(1, step_s))
    print_table(
        [
            ("Added to a short request, median (ms)", f"{(routed_s - plain_s) * 1e3:.2f}"),
            ("The router's CPU time for one (ms)", f"{short_cpu_s / repeats * 1e3:.2f}"),
            ("Streams, and those that failed", f"{streams:,} and {run.failed}"),
            ("Tokens a second, offered", f"{streams / step_s:,.0f}"),
            ("Tokens a second, delivered", f"{run.output_tokens_per_s:,.0f}"),
            (
                "Tokens a second of the router's CPU time",
                f"{run.output_tokens / max(cpu_s, 0.01):,.0f}",
            ),
            ("The same for this client and its node", f"{run.output_tokens / own_s:,.0f}"),
            ("The router's memory (MB)", f"{memory / 1e6:.0f}"),
        ]
    )


def main(
    model: Annotated[str, typer.Argument(help="A hub name or a folder; only its text is used.")],
    streams: Annotated[int, typer.Option(min=1)] = 1000,
    tokens: Annotated[int, typer.Option(min=1, help="In each stream.")] = 256,
    step_ms: Annotated[float, typer.Option(min=1, max=1000)] = 40.0,
    repeats: Annotated[int, typer.Option(min=1, help="Of the short request.")] = 500,
) -> None:
    uvloop.run(measure(model, streams, tokens, step_ms / 1000, repeats))


if __name__ == "__main__":
    typer.run(main)
