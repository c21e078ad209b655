"""A receiver of OTLP traces by gRPC and HTTP, made from the protocol's own definitions."""

import gzip
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

from .fleet import eventually


class Receiver(service.TraceServiceServicer):
    def __init__(self):
        self.batches = []

    def Export(self, request, context=None):
        self.batches += request.resource_spans
        return messages.ExportTraceServiceResponse()

    @property
    def spans(self):
        return [s for batch in self.batches for scope in batch.scope_spans for s in scope.spans]

    def under(self, span_id):
        """The children of a span, in the order that they began, once there are any."""
        children = eventually(lambda: [s for s in self.spans if s.parent_span_id == span_id])
        return sorted(children, key=lambda span: span.start_time_unix_nano)


def attributes(holder):
    def plain(value):
        content = getattr(value, kind := value.WhichOneof("value"))
        return list(map(plain, content.values)) if kind == "array_value" else content

    return {each.key: plain(each.value) for each in holder.attributes}


@contextmanager
def receiving(tls=None):
    """With `tls`, the files of a certificate, the gRPC port speaks only TLS."""
    receiver = Receiver()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["content-length"]))
            body = gzip.decompress(body) if self.headers["content-encoding"] == "gzip" else body
            receiver.Export(messages.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.send_header("content-length", "0")
            self.end_headers()

    by_grpc = grpc.server(ThreadPoolExecutor(1))
    service.add_TraceServiceServicer_to_server(receiver, by_grpc)
    if tls:
        credentials = grpc.ssl_server_credentials([(tls["tls.key"], tls["tls.crt"])])
        receiver.grpc_port = by_grpc.add_secure_port("127.0.0.1:0", credentials)
    else:
        receiver.grpc_port = by_grpc.add_insecure_port("127.0.0.1:0")
    by_grpc.start()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as by_http:
        receiver.http_port = by_http.server_port
        threading.Thread(target=by_http.serve_forever, daemon=True).start()
        try:
            yield receiver
        finally:
            by_http.shutdown()
            by_grpc.stop(None).wait()
