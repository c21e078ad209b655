"""As much of the Hugging Face hub as a download needs, on loopback."""

import json
import re
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

MODEL = "tests/tiny"
TOKEN = "hub-token"


def _hash(data):
    return sha1(data).hexdigest()


class Hub(ThreadingHTTPServer):
    """Serves one gated model, whose branches are folders."""

    def __init__(self, **branches):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {_hash(name.encode()): folder for name, folder in branches.items()}
        self.requests = []  # (method, path)
        self.weights_flow = threading.Event()  # cleared, a download of weights stalls
        self.weights_flow.set()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def weight_downloads(self):
        return [p for method, p in self.requests if method == "GET" and p.endswith(".safetensors")]

    def __exit__(self, *_):
        self.weights_flow.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append((self.command, path))
        if "/resolve/" in path and self.headers["authorization"] != f"Bearer {TOKEN}":
            self.send_response(401)  # the list of files is open to all
            self.send_header("x-error-code", "GatedRepo")
            self.end_headers()
        elif match := re.fullmatch(rf"/api/models/{MODEL}(?:/revision/(\w+))?", path):
            commit = match[1] if match[1] in hub.commits else _hash((match[1] or "main").encode())
            self._send(json.dumps({"id": MODEL, "sha": commit}).encode())
        elif match := re.fullmatch(rf"/api/models/{MODEL}/tree/(\w+)", path):
            files = [
                {
                    "type": "file",
                    "path": f.name,
                    "size": f.stat().st_size,
                    "oid": _hash(f.read_bytes()),
                }
                for f in hub.commits[match[1]].iterdir()
            ]
            self._send(json.dumps(files).encode())
        elif match := re.fullmatch(rf"/{MODEL}/resolve/(\w+)/(.+)", path):
            self._send((hub.commits[match[1]] / match[2]).read_bytes(), commit=match[1])
        else:
            self.send_error(404)

    do_HEAD = do_GET

    def _send(self, body, commit=""):
        self.send_response(200)
        self.send_header("content-length", str(len(body)))
        self.send_header("etag", _hash(body))
        self.send_header("x-repo-commit", commit)
        self.end_headers()
        if self.command == "GET":
            if self.path.endswith(".safetensors"):
                self.server.weights_flow.wait()
            self.wfile.write(body)

    def log_message(self, *_):
        pass
