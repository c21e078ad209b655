"""A web server on loopback that has one file."""

import ssl
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    """/to?URL redirects, and /loop, /absent, /endless and /slow do as they say."""

    def do_GET(self):
        self.server.paths.append(self.path)
        what, _, target = self.path[1:].partition("?")
        self.send_response({"to": 302, "loop": 307, "absent": 404}.get(what, 200))
        self.send_header("location", target or self.path)
        self.end_headers()
        with suppress(OSError):
            while what in ("endless", "slow") and not self.server.over.wait(0.01):
                self.wfile.write(self.server.file * 100 if what == "endless" else b"x")
            self.wfile.write(self.server.file)

    def log_message(self, *_):
        pass


@contextmanager
def host(address, file, authority=None):
    with ThreadingHTTPServer((address, 0), Handler) as server:
        server.file, server.paths, server.over = file, [], threading.Event()
        server.url = f"{'https' if authority else 'http'}://{address}:{server.server_port}"
        if authority:
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert(address).configure_cert(tls)
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.over.set()
            server.shutdown()
