"""What one client's outsized request costs the others, on a real router and node.

python -m batonkv.bench.neighbours TINY_MODEL
"""

import asyncio
import json
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPResponse
from itertools import pairwise
from typing import Annotated, NamedTuple

import typer
import uvloop

from ..common.sockets import allow_many_sockets
from ..router.api.upload import MAX_BODY_BYTES
from .processes import HOST, running
from .tables import Row, print_table

_PATH = "/v1/completions"
_PAUSE_S = 0.005


class Sample(NamedTuple):
    at_s: float
    cpu_s: float
    memory: float


class Router:
    """Each method that returns a text is a case. The text says how it ended."""

    def __init__(self, url: str, node_url: str, scale: float) -> None:
        self._port, self._node_port = (int(each.rpartition(":")[2]) for each in (url, node_url))
        self._scale = scale

    def echo_streamed(self) -> str:
        return self.echo_whole(stream=True)

    def echo_whole(self, stream: bool = False) -> str:
        prompt = [3 + place % 200 for place in range(self._scaled(4000))]
        with self._posted(prompt=prompt, n=128, echo=True, logprobs=20, stream=stream) as reply:
            return _read_out(reply)

    def stream_read_late(self) -> str:
        chat = {"messages": [{"role": "user", "content": "Hi"}], "stream": True, "ignore_eos": True}
        wide = {"n": 32, "logprobs": True, "top_logprobs": 20, "max_tokens": self._scaled(1000)}
        with self._posted("/v1/chat/completions", **chat, **wide) as reply:
            while b"top_logprobs" not in reply.readline():
                pass
            while _metrics(self._node_port, "vllm:num_requests_running") != [0]:
                time.sleep(0.1)
            return _read_out(reply)

    def huge_metadata(self) -> str:
        strings = ',""' * self._scaled(MAX_BODY_BYTES // 3 - 100)
        body = f'{{"prompt": "a", "metadata": [""{strings}]}}'.encode()
        with ExitStack() as stack:
            huge = [stack.enter_context(_connection(self._port)) for _ in range(4)]
            for connection in huge:
                connection.request("POST", _PATH, body)
            began = time.perf_counter()
            with self._posted(prompt="a", max_tokens=1, metadata=" " * 18_000) as reply:
                _read_out(reply)
            waited_s = time.perf_counter() - began
            for connection in huge:
                assert connection.getresponse().status == 200
        return f"18 KB behind them took {waited_s:.2f} s"

    def idle_connections(self) -> str:
        head = f"POST {_PATH} HTTP/1.1\r\nhost: a\r\ncontent-length: {MAX_BODY_BYTES}\r\n\r\n"
        upload = head.encode() + bytes(self._scaled(15 << 20))
        with ExitStack() as stack:
            peers = []
            for sent in [upload] * self._scaled(100) + [b""] * self._scaled(1000):
                peers.append(stack.enter_context(socket.create_connection((HOST, self._port))))
                peers[-1].sendall(sent)
            began = time.perf_counter()
            for peer in peers:
                with suppress(ConnectionError):
                    while peer.recv(4096):
                        pass
        return f"all closed within {time.perf_counter() - began:.0f} s"

    def watch(self, case: Callable[["Router"], str]) -> tuple[str, ...]:
        """A neighbour asks for the metrics again and again while the case runs."""
        samples, over = [self._sample()], threading.Event()

        def ask() -> None:
            while not over.wait(_PAUSE_S):
                samples.append(self._sample())

        with ThreadPoolExecutor(1) as thread:
            asking = thread.submit(ask)
            try:
                ending = case(self)
            finally:
                over.set()
            asking.result()
        samples.append(self._sample())
        return (
            f"{max(b.at_s - a.at_s for a, b in pairwise(samples)) * 1e3:,.0f}",
            f"{max(b.cpu_s - a.cpu_s for a, b in pairwise(samples)) * 1e3:,.0f}",
            f"{(max(each.memory for each in samples) - samples[0].memory) / 1e6:,.0f}",
            ending,
        )

    def _sample(self) -> Sample:
        values = _metrics(self._port, "process_cpu_seconds_total", "process_resident_memory_bytes")
        return Sample(time.perf_counter(), *values)

    @contextmanager
    def _posted(self, path: str = _PATH, **body: object) -> Iterator[HTTPResponse]:
        with _connection(self._port) as connection:
            connection.request("POST", path, json.dumps(body))
            reply = connection.getresponse()
            assert reply.status == 200, reply.read()
            yield reply

    def _scaled(self, size: int) -> int:
        return max(round(size * self._scale), 1)


CASES = {
    "echo": Router.echo_streamed,
    "echo-whole": Router.echo_whole,
    "late": Router.stream_read_late,
    "metadata": Router.huge_metadata,
    "idle": Router.idle_connections,
}


def _connection(port: int) -> closing[HTTPConnection]:
    return closing(HTTPConnection(HOST, port))


def _metrics(port: int, *names: str) -> list[float]:
    with _connection(port) as connection:
        connection.request("GET", "/metrics")
        page = connection.getresponse().read().decode()
    return [float(re.findall(rf"\n{name}\b.* (\S+)", page)[0]) for name in names]


def _read_out(reply: HTTPResponse) -> str:
    return f"{sum(map(len, iter(lambda: reply.read1(1 << 20), b''))) / 1e6:,.0f} MB read"


async def measure(model: str, cases: list[str], scale: float) -> None:
    rows: list[Row] = [("Case", "Longest wait (ms)", "Router's CPU in one (ms)", "Growth (MB)", "")]
    async with running("decode", model, "--threads=1", "--num-blocks=4096") as node:
        for name in cases:
            async with running("router", model, "--node", node) as url:  # with its memory unused
                watch = Router(url, node, scale).watch
                rows.append((name, *await asyncio.to_thread(watch, CASES[name])))
    print_table(rows)


def main(
    model: Annotated[str, typer.Argument(help="With a context of 4,096; the smaller the better.")],
    case: Annotated[list[str] | None, typer.Option(help=f"Of {', '.join(CASES)}.")] = None,
    scale: Annotated[float, typer.Option(min=0, max=1, help="Multiplies each size.")] = 1.0,
) -> None:
    if unknown := set(case or ()) - CASES.keys():
        raise typer.BadParameter(f"there is no case {min(unknown)!r}")
    allow_many_sockets()
    uvloop.run(measure(model, case or list(CASES), scale))


if __name__ == "__main__":
    typer.run(main)
