"""A node's HTTP routes. They answer while the model is still loading."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from ..protocol.connection import INFO_PATH, SECRET_VARIABLE, is_proof

if TYPE_CHECKING:
    from .node import Node
    from .pooling import PoolingNode

_LOADING = "the model is loading"


class ProbedApp(Starlette):
    """What every machine of a node answers."""

    def __init__(self, registry: CollectorRegistry, why_not_ready: Callable[[], str]) -> None:
        super().__init__(exception_handlers={HTTPException: _refuse})
        self._registry, self._why_not_ready = registry, why_not_ready
        self.add_route("/health", self._health)
        self.add_route("/ready", self._ready)
        self.add_route("/metrics", self._metrics)

    async def _health(self, request: Request) -> Response:
        """A node whose engine fails or hangs exits, so an answer means that it is well."""
        return JSONResponse({"status": "ok"})

    async def _ready(self, request: Request) -> Response:
        if reason := self._why_not_ready():
            raise HTTPException(503, reason)
        return JSONResponse({"status": "ready"})

    async def _metrics(self, request: Request) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)


class NodeApp(ProbedApp):
    def __init__(self, secret: str, registry: CollectorRegistry) -> None:
        super().__init__(registry, self._obstacle)
        self._secret = secret
        self._replicas: Sequence[Node | PoolingNode] = ()
        self.add_route(INFO_PATH, self._info)
        self.add_route("/replicas/{index:int}" + INFO_PATH, self._info)

    def attach(self, *replicas: "Node | PoolingNode") -> None:
        self._replicas = replicas

    def _obstacle(self) -> str:
        if not self._replicas:
            return _LOADING
        return "the node is shutting down" if self._replicas[0].core.leaving else ""

    async def _info(self, request: Request) -> Response:
        proof = request.headers.get("authorization", "").removeprefix("Bearer ")
        if not is_proof(proof, self._secret, INFO_PATH):
            raise HTTPException(401, f"{SECRET_VARIABLE} differs")
        if not self._replicas:
            raise HTTPException(503, _LOADING)
        if (index := request.path_params.get("index", 0)) >= len(self._replicas):
            raise HTTPException(404, "the node has no such replica")
        info = self._replicas[index].info
        return Response(msgspec.json.encode(info), media_type="application/json")


async def _refuse(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return JSONResponse({"detail": error.detail}, error.status_code, error.headers)
