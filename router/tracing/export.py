"""Sending spans to a collector, from a thread of their own. OpenTelemetry's variables apply."""

import asyncio
import os
import socket
from contextlib import suppress
from importlib.metadata import version
from urllib.parse import SplitResult, urlsplit

from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from ...common.errors import StartupError

_PROTOCOL_VARIABLES = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"
_TLS_VARIABLES = [
    f"OTEL_EXPORTER_OTLP_{signal}{name}"
    for signal in ("TRACES_", "")
    for name in ("INSECURE", "CERTIFICATE")
]
_GRPC_PORT, _HTTP_PORT = 4317, 4318
_LAST_SEND_S = 1.5


class Export:
    def __init__(self, endpoint: str) -> None:
        about = {
            "service.name": "batonkv",
            "service.version": version("batonkv"),
            "host.name": socket.gethostname(),
        }
        try:
            resource = Resource.create(about).merge(OTELResourceDetector().detect())
            self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
            self._provider.add_span_processor(BatchSpanProcessor(_exporter(_parsed(endpoint))))
        except (ValueError, OSError) as error:
            raise StartupError(
                f"--otlp-traces-endpoint: check the OTEL_ variables: {error}"
            ) from None
        self.tracer = self._provider.get_tracer("batonkv")

    async def finish(self) -> None:
        """A collector that is down does not hold up an exit."""
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.to_thread(self._provider.shutdown), _LAST_SEND_S)


def _parsed(endpoint: str) -> SplitResult:
    with suppress(ValueError):
        url = urlsplit(endpoint if "://" in endpoint else f"grpc://{endpoint}")
        # The exporters log their URL, so it may hold no password.
        plain = url.hostname and url.port != 0 and "@" not in endpoint
        if plain and url.scheme in ("grpc", "http", "https"):
            return url._replace(path="") if url.path == "/" else url
    raise StartupError(
        "--otlp-traces-endpoint must look like grpc://host:4317 or http://host:4318/v1/traces; "
        "credentials go in OTEL_EXPORTER_OTLP_HEADERS"
    )


def _exporter(url: SplitResult) -> SpanExporter:
    """As in vLLM, gRPC is the default. But a path, or OTLP's port for HTTP, can only mean HTTP."""
    chosen = next(filter(None, map(os.environ.get, _PROTOCOL_VARIABLES)), "").strip()
    protocol = chosen or ("http/protobuf" if url.path or url.port == _HTTP_PORT else "grpc")
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as by_grpc

        if url.scheme == "https":
            return by_grpc.OTLPSpanExporter(url.netloc, insecure=False)
        address = url.netloc if url.port else f"{url.netloc}:{_GRPC_PORT}"  # gRPC's own is 443
        by_variables = url.scheme == "grpc" and any(map(os.environ.get, _TLS_VARIABLES))
        return by_grpc.OTLPSpanExporter(address, insecure=None if by_variables else True)
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as by_http

        url = url._replace(scheme=url.scheme.replace("grpc", "http"), path=url.path or "/v1/traces")
        return by_http.OTLPSpanExporter(url.geturl())
    raise ValueError(f"the protocol must be grpc or http/protobuf, not {protocol!r}")
