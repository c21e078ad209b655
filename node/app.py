"""A node's HTTP routes. They answer while the model is still loading."""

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


class NodeApp(Starlette):
    def __init__(self, secret: str, registry: CollectorRegistry) -> None:
        super().__init__(exception_handlers={HTTPException: _refuse})
        self._secret, self._registry = secret, registry
        self._node: Node | PoolingNode | None = None
        self.add_route("/health", self._health)
        self.add_route("/ready", self._ready)
        self.add_route("/metrics", self._metrics)
        self.add_route(INFO_PATH, self._info)

    def attach(self, node: "Node | PoolingNode") -> None:
        self._node = node

    async def _health(self, request: Request) -> Response:
        """A node whose engine fails or hangs exits, so an answer means that it is well."""
        return JSONResponse({"status": "ok"})

    async def _ready(self, request: Request) -> Response:
        if self._loaded().core.leaving:
            raise HTTPException(503, "the node is shutting down")
        return JSONResponse({"status": "ready"})

    async def _metrics(self, request: Request) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)

    async def _info(self, request: Request) -> Response:
        proof = request.headers.get("authorization", "").removeprefix("Bearer ")
        if not is_proof(proof, self._secret, INFO_PATH):
            raise HTTPException(401, f"{SECRET_VARIABLE} differs")
        return Response(msgspec.json.encode(self._loaded().info), media_type="application/json")

    def _loaded(self) -> "Node | PoolingNode":
        if self._node is None:
            raise HTTPException(503, "the model is loading")
        return self._node


async def _refuse(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return JSONResponse({"detail": error.detail}, error.status_code, error.headers)
