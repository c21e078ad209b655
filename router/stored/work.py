"""One background response on the router that holds its lease."""

import asyncio
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace

from ...cluster.response_store import LEASE_S, Ending, Lease, ResponseStore
from ...common.errors import RequestError
from ...protocol.generation import Token
from ...text.reader import ChoiceReader
from ..api.dialect import encode, reported
from ..api.responses.reply import ModelResponse, ResponsesReply, with_error
from ..contract import Caller, Fleet, Run

_WRITE_GAP_S = 0.1  # tokens gather meanwhile, so Redis's load does not grow with their rate
_HEARTBEAT_S = 1.0
_RETRY_S = 1.0


def split_events(events: bytes) -> list[bytes]:
    return [event + b"\n\n" for event in events.split(b"\n\n")[:-1]]


def ending_of(reply: ResponsesReply) -> Ending:
    response = reply.result()
    return Ending(response.status, encode(response), reply.history_with(response))


class Work:
    """Tokens are stored in one write with their events. So a router that reads the stored tokens
    again is exactly where the stored events end."""

    def __init__(self, reply: ResponsesReply, caller: Caller, earlier: Sequence[int] = ()) -> None:
        """Reading the `earlier` tokens may be too slow for the event loop."""
        self._reply, self._caller = reply, replace(caller, accepted=True)
        self._reader = ChoiceReader(reply.jobs[0].reading, 0)
        self._tokens: list[int] = []
        for position, token in enumerate(earlier):
            self._take(Token(0, position, token))
        self._written = len(self._tokens)
        self._events: list[bytes] = []  # not yet written
        self._ending: Ending | None = None
        self._news = asyncio.Event()

    async def run(self, fleet: Fleet, store: ResponseStore, lease: Lease, run: Run | None) -> None:
        """Until it has ended, or has been cancelled, deleted or taken over.

        If this task is cancelled, the response is left for the next router to take at once.
        """
        self._reply.number_from(lease.events)
        generating = asyncio.create_task(self._generate(fleet, run))
        try:
            while await self._write(store, lease, LEASE_S):
                await asyncio.sleep(_WRITE_GAP_S)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._news.wait(), _HEARTBEAT_S)
        except asyncio.CancelledError:
            await self._write(store, lease, 0)
            raise
        finally:
            generating.cancel()
            if run:
                run.close()

    async def _write(self, store: ResponseStore, lease: Lease, lease_s: float) -> bool:
        """Returns whether to go on."""
        self._news.clear()
        tokens, events, ending = self._tokens[self._written :], self._events[:], self._ending
        cached_tokens = self._reply.usage.cached_tokens
        try:
            held = await store.advance(lease, tokens, events, cached_tokens, ending, lease_s)
        except RequestError:  # it is all kept until Redis is back
            return True
        self._written += len(tokens)
        del self._events[: len(events)]
        return held and not ending

    async def _generate(self, fleet: Fleet, run: Run | None) -> None:
        request = self._reply.jobs[0].request
        while not self._ending:
            try:
                with closing(run or await fleet.start(request, self._caller, self._tokens)) as run:
                    await self._read(run)
            except Exception as cause:
                error = reported(cause, self._caller.request_id)
                if error.status in (429, 503):  # nobody is there to ask again
                    await asyncio.sleep(_RETRY_S)
                else:
                    self._events.append(self._reply.failure(error))
                    self._end(failed_ending(with_error(self._reply.result(), error)))
            run = None

    async def _read(self, run: Run) -> None:
        async for tokens in run:
            if not self._tokens:
                self._reply.usage.cached_tokens = run.cached_tokens
            for token in tokens:
                self._events += split_events(self._take(token))
                if self._reader.finished:
                    if not token.finish_reason:
                        run.stop_choice(0)
                    self._events.append(self._reply.closing())
                    self._end(ending_of(self._reply))
                    return
            self._news.set()

    def _take(self, token: Token) -> bytes:
        self._tokens.append(token.id)
        self._reply.usage.output_tokens += 1
        return self._reply.events(self._reader.read(token))

    def _end(self, ending: Ending) -> None:
        self._ending = ending
        self._news.set()


def failed_ending(response: ModelResponse) -> Ending:
    return Ending(response.status, encode(response))
