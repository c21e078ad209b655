"""What a dialect provides: endpoints, and the writing of their replies and errors."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeVar, cast

import msgspec
from starlette.responses import Response

from ...common.errors import RequestError
from ...protocol.generation import Logprobs
from ...text.chat import JsonObject
from ...text.reader import Delta
from ...text.request_builder import Job, RequestBuilder
from ..served import ServedModel
from .hosted import HostedTools

log = logging.getLogger(__name__)

encode = msgspec.json.Encoder().encode

_ITEMS_A_PART = 256

T = TypeVar("T")
ErrorShape = Callable[[RequestError], JsonObject]


@dataclass
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0


@dataclass(frozen=True)
class Context:
    """What an endpoint knows of a request besides its body."""

    builder: RequestBuilder
    model: str
    request_id: str
    hosted_tools: HostedTools = field(default_factory=HostedTools)
    history: bytes | None = None  # with a response store: the JSON items before the body's input
    served: ServedModel | None = None  # what `model` names


class Reply(ABC):
    """The jobs to run for one request, and how to write what they produce.

    Choices are numbered through all the jobs in turn.
    """

    # Awaited between the last token and the reply's end, with the deltas that `whole` will get.
    before_end: Callable[[list[Delta]], Awaitable[None]] | None = None

    def __init__(self, jobs: list[Job], stream: bool) -> None:
        self.jobs = jobs
        self.stream = stream
        self.usage = Usage(prompt_tokens=sum(len(job.request.prompt) for job in jobs))

    def take_prompt_scores(self, job: int, scores: list[Logprobs]) -> None:
        """Comes before any of the job's deltas, off the event loop, if the job asked for them."""
        raise NotImplementedError

    def opening(self) -> bytes:
        return b""

    @abstractmethod
    def events(self, delta: Delta) -> bytes: ...

    @abstractmethod
    def closing(self) -> bytes: ...

    @abstractmethod
    def failure(self, error: RequestError) -> bytes:
        """The event that ends a stream in place of its closing."""

    @abstractmethod
    def whole(self, deltas: list[Delta]) -> Iterator[bytes]:
        """The body of a reply that is not streamed, in pieces."""


@dataclass(frozen=True)
class Endpoint:
    path: str
    summary: str
    body: Any  # the types, for parsing and for the OpenAPI page
    answer: Any
    # Runs off the event loop. Returns a `Reply`, or the answer itself if it needs no generation.
    prepare: Callable[[Any, Context], object]
    event: Any = None
    tasks: tuple[str, ...] = ("generate",)  # its model must do one of them, if any are listed


def encoded_in_parts(items: Iterable[T]) -> list[T]:
    """Stands for a list of the items in what is to be encoded, and takes far less memory.

    One call that encoded them all would hold the GIL, and so every stream, until it was done.
    """
    rest, parts = iter(items), []
    while part := list(islice(rest, _ITEMS_A_PART)):
        parts.append(msgspec.Raw(encode(part)[1:-1]))
    return cast(list[T], parts)


def json_response(body: object, status: int = 200) -> Response:
    return Response(encode(body), status, media_type="application/json")


def error_response(error: RequestError, shape: ErrorShape) -> Response:
    response = json_response(shape(error), error.status)
    if error.status in (429, 503):
        response.headers["retry-after"] = "1"
    if error.status == 408:
        response.headers["connection"] = "close"
    if error.status == 415:
        response.headers["accept-encoding"] = "gzip, deflate"
    if error.status == 401:
        response.headers["www-authenticate"] = "Bearer"
    return response


def reported(error: Exception, request_id: str) -> RequestError:
    """What the client is told. A fault of our own goes to the log."""
    if isinstance(error, RequestError):
        return error
    log.error("request %s failed", request_id, exc_info=error)
    return RequestError("the router failed; its log has the cause", status=500)


def printable(text: str) -> str:
    """An error may quote the request, at any length and in broken Unicode."""
    return text[:2000].encode(errors="backslashreplace").decode()


def named_event(event: JsonObject) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event))
