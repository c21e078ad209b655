"""The background responses of a soak, each followed to its end through whichever router is up."""

from dataclasses import dataclass, field
from random import Random
from typing import Any

import httpx

from ..load.words import Words
from .questions import FailedRequestError, events_of


@dataclass
class Assignment:
    input: str
    max_output_tokens: int
    seed: int
    expected: str = ""

    @classmethod
    def make(cls, random: Random, longest_output: int) -> "Assignment":
        seed = random.randrange(2**32)
        return cls(Words(str(seed)).take(8), longest_output, seed)

    async def begin(self, http: httpx.AsyncClient, url: str) -> "Follower":
        body = {name: value for name, value in vars(self).items() if name != "expected"}
        reply = await http.post(f"{url}/v1/responses", json=body | {"background": True})
        if reply.is_error:
            raise FailedRequestError(reply.text)
        return Follower(reply.json()["id"])


@dataclass
class Follower:
    response_id: str
    events: list[dict[str, Any]] = field(default_factory=list)

    async def read_on(self, http: httpx.AsyncClient, url: str) -> str:
        """The whole text. If the connection breaks, call it again."""
        query = {"stream": True} | ({"starting_after": len(self.events) - 1} if self.events else {})
        url += f"/v1/responses/{self.response_id}"
        async with http.stream("GET", url, params=query) as reply:
            async for event in events_of(reply):
                self.events.append(event)
        return self._text()

    def _text(self) -> str:
        events, name = self.events, self.response_id
        if not events or events[-1]["type"] not in ("response.completed", "response.incomplete"):
            raise FailedRequestError(f"{name} ended with {events[-1:]}")
        if [event["sequence_number"] for event in events] != list(range(len(events))):
            raise FailedRequestError(f"{name} lost or repeated an event")
        return "".join(event["delta"] for event in events if event["type"].endswith(".delta"))
