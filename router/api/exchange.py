"""One generation over HTTP: start its runs, write what they produce, and always close them."""

import asyncio
import dataclasses
import time
from collections.abc import Coroutine, Iterator
from typing import Any

from msgspec.structs import replace
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ...common.errors import RequestError
from ...protocol.generation import Token
from ...text.reader import ChoiceReader, Delta
from ..contract import Caller, Fleet, Run
from .dialect import ErrorShape, Reply, error_response, reported

# A stream's headers wait this long for its first token, so that a node's refusal keeps its status.
_HEADER_WAIT_SECONDS = 0.5
_RUNS_AT_ONCE = 128  # or a request with many prompts would overflow a node's queue by itself
# One reply does this much, then lets the others have the event loop.
_TOKENS_A_TURN = 128
_BYTES_A_TURN = 256 << 10
_SLOW_TOKEN_S = 0.0003  # as one is that rules out many long stop strings; it ends the turn
_MAX_KEPT_BYTES = 1 << 30  # of a reply that is not streamed
_TOKEN_BYTES, _SCORE_BYTES = 400, 100  # roughly what each takes in memory
STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx holds the stream back
}


class Exchange(Response):
    def __init__(
        self,
        reply: Reply,
        fleet: Fleet,
        caller: Caller,
        error_shape: ErrorShape,
        keep_alive_seconds: float,
        names_nodes: bool,
    ) -> None:
        super().__init__()
        self._reply = reply
        self._fleet = fleet
        self._caller = caller
        self._error_shape = error_shape
        self._keep_alive_seconds = keep_alive_seconds
        self._names_nodes = names_nodes
        self._runs: list[Run] = []
        self._deltas: list[Delta] = []  # of a reply that is not streamed
        self._kept_bytes = 0
        self._opening = asyncio.Lock()
        self._stream_open = self._writing_long = False
        self._quiet = True
        self._turn = asyncio.Lock()
        self._tokens_this_turn = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        await race(self._answer(scope, receive), hang_up(receive))
        while len(self._deltas) > _TOKENS_A_TURN:  # even freeing them all at once would be a stall
            del self._deltas[-_TOKENS_A_TURN:]
            await asyncio.sleep(0)

    async def _answer(self, scope: Scope, receive: Receive) -> None:
        reply = self._reply
        try:
            await self._generate()
            if reply.before_end:
                await reply.before_end(self._deltas)
            if reply.stream:
                await self._write(reply.closing(), last=True)
                return
            pieces = reply.whole(self._deltas)
            start = await self._next_part(pieces)
            if len(start) >= _BYTES_A_TURN:
                await self._write_long(start, pieces)
                return
            response = Response(start, media_type="application/json")
        except Exception as cause:
            if self._writing_long:  # too late for an answer: the connection is cut instead
                raise
            error = reported(cause, self._caller.request_id)
            if self._stream_open:
                await self._write(reply.failure(error), last=True)
                return
            response = error_response(error, self._error_shape)
        response.headers.update(self._node_headers())
        await response(scope, receive, self._send)

    async def _generate(self) -> None:
        try:
            for index in range(min(len(self._reply.jobs), _RUNS_AT_ONCE)):
                await self._start(index)
            if len(self._reply.jobs) > _RUNS_AT_ONCE:  # each later one takes an ended one's place
                self._caller = dataclasses.replace(self._caller, accepted=True)
            if self._reply.stream:
                await race(self._read_all(), self._keep_alive())
            else:
                await self._read_all()
        finally:
            for run in self._runs:
                run.close()

    async def _start(self, index: int) -> Run:
        run = await self._fleet.start(self._reply.jobs[index].request, self._caller)
        self._runs.append(run)
        return run

    async def _read_all(self) -> None:
        unstarted = iter(range(len(self._runs), len(self._reply.jobs)))

        async def read_in_turn(index: int, run: Run) -> None:
            await self._read(index, run)
            for later in unstarted:
                await self._read(later, await self._start(later))

        try:
            async with asyncio.TaskGroup() as group:
                for index, run in enumerate(self._runs):
                    group.create_task(read_in_turn(index, run))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _read(self, index: int, run: Run) -> None:
        reply, job = self._reply, self._reply.jobs[index]
        n = job.request.sampling.n
        readers = [ChoiceReader(job.reading, index * n + choice) for choice in range(n)]
        token_bytes = _TOKEN_BYTES + _SCORE_BYTES * (job.request.sampling.logprobs or 0)
        async for tokens in run:
            events = b""
            for token in tokens:
                if (reader := readers[token.choice]).finished:
                    continue
                if token.prompt_logprobs is not None:
                    token = await self._take_prompt_scores(index, token)
                if self._tokens_this_turn >= _TOKENS_A_TURN:
                    await self._next_turn()
                began = time.perf_counter()
                delta = reader.read(token)
                is_slow = time.perf_counter() - began > _SLOW_TOKEN_S
                self._tokens_this_turn += _TOKENS_A_TURN if is_slow else 1
                if reader.finished and not token.finish_reason:
                    run.stop_choice(token.choice)
                reply.usage.output_tokens += 1
                if not reply.stream:
                    self._keep(token_bytes)
                    self._deltas.append(delta)
                elif len(events := events + reply.events(delta)) >= _BYTES_A_TURN:
                    self._tokens_this_turn = _TOKENS_A_TURN
                    await self._write(events)
                    events = b""
            if events:
                await self._write(events)
        reply.usage.cached_tokens += run.cached_tokens
        run.close()

    def _keep(self, size: int) -> None:
        self._kept_bytes += size
        if self._kept_bytes > _MAX_KEPT_BYTES:
            message = "the reply has grown too large to send whole; stream it, or ask for less"
            raise RequestError(message, code="reply_too_large")

    async def _next_turn(self) -> None:
        async with self._turn:  # its runs take turns too, or each would add one to the same pass
            await asyncio.sleep(0)
            self._tokens_this_turn = 0

    async def _take_prompt_scores(self, job: int, token: Token) -> Token:
        assert token.prompt_logprobs is not None
        if not self._reply.stream:
            self._keep(_SCORE_BYTES * sum(1 + len(each.top) for each in token.prompt_logprobs))
        async with self._turn:  # one thread a reply
            await asyncio.to_thread(self._reply.take_prompt_scores, job, token.prompt_logprobs)
        return replace(token, prompt_logprobs=None)

    async def _next_part(self, pieces: Iterator[bytes]) -> bytes:
        """Shorter than `_BYTES_A_TURN` only at the end of the body."""

        def gather() -> bytes:
            part = b""
            while len(part) < _BYTES_A_TURN and (piece := next(pieces, None)):
                part += piece
            return part

        return await asyncio.to_thread(gather) if len(self._deltas) > 256 else gather()

    async def _write_long(self, part: bytes, pieces: Iterator[bytes]) -> None:
        """A long body is made as the client reads it."""
        self._writing_long = True
        await self._send_headers({"content-type": "application/json"})
        while part:
            await self._send({"type": "http.response.body", "body": part, "more_body": True})
            await asyncio.sleep(0)
            part = await self._next_part(pieces)
        await self._send({"type": "http.response.body", "body": b""})

    async def _keep_alive(self) -> None:
        """Proxies close a connection that stays silent, as one may in a queue or a long prefill."""
        await asyncio.sleep(min(_HEADER_WAIT_SECONDS, self._keep_alive_seconds))
        while True:
            if self._quiet:
                await self._write(b": keep-alive\n\n" if self._stream_open else b"")
            self._quiet = True
            await asyncio.sleep(self._keep_alive_seconds)

    async def _write(self, events: bytes, last: bool = False) -> None:
        self._quiet = False
        if not self._stream_open:
            await self._open_stream()
        await self._send({"type": "http.response.body", "body": events, "more_body": not last})

    async def _open_stream(self) -> None:
        async with self._opening:  # each run writes from a task of its own
            if self._stream_open:
                return
            await self._send_headers(STREAM_HEADERS)
            opening = self._reply.opening()
            await self._send({"type": "http.response.body", "body": opening, "more_body": True})
            self._stream_open = True

    async def _send_headers(self, own: dict[str, str]) -> None:
        named = own | self._node_headers()
        headers = [(name.encode(), value.encode()) for name, value in named.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    def _node_headers(self) -> dict[str, str]:
        if not (self._runs and self._names_nodes):
            return {}
        run = self._runs[0]
        nodes = {"decode": run.decode_node, "prefill": run.prefill_node}
        return {f"x-batonkv-{role}-node": url for role, url in nodes.items() if url}


async def hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def race(*work: Coroutine[Any, Any, None]) -> None:
    """Run until one ends, then cancel the others and wait for them to clean up."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    for task in done:
        task.result()
