"""Bodies that are compressed, that stall, or that never come."""

import gzip
import http.client
import json
import select
import socket
import threading
import zlib
from contextlib import ExitStack, contextmanager

import pytest

from batonkv.cli.connection import HttpConnection
from batonkv.cli.process import HttpServer
from support.fleet import eventually
from support.scripted import ScriptedApi

TEXT = "/v1/completions"
BODY = json.dumps({"prompt": "squeezed", "metadata": " " * 300_000}).encode()
LIMIT = 400_000


@pytest.fixture(scope="module")
def api(tiny_model):
    with ScriptedApi(tiny_model, max_body_bytes=LIMIT).serving() as api:
        yield api


def encoded(api, content, encoding):
    return api.http.post(TEXT, content=content, headers={"content-encoding": encoding})


@contextmanager
def connected(url, sent=b""):
    with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), 60) as connection:
        connection.sendall(sent)
        yield connection


def announcing(length):
    return b"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: %d\r\n\r\n" % length


def until_closed(connection):
    return connection.makefile("rb").read()


@pytest.mark.parametrize(
    ("encoding", "pack"), [("GZIP", gzip.compress), ("deflate", zlib.compress), ("identity", bytes)]
)
def test_a_compressed_body_is_read(api, encoding, pack):
    packed = pack(BODY)
    assert encoded(api, iter([packed[:9], packed[9:]]), encoding).is_success
    assert api.prompt == "squeezed"


def test_the_size_limit_holds_for_a_body_as_it_unpacks(api):
    assert encoded(api, gzip.compress(BODY.ljust(LIMIT)), "gzip").is_success
    assert encoded(api, gzip.compress(BODY.ljust(LIMIT + 1)), "gzip").status_code == 413


@pytest.mark.parametrize(
    "broken", [BODY, gzip.compress(BODY)[:-9], gzip.compress(BODY) + b"a"], ids=range(3)
)
def test_a_broken_archive_is_not_called_invalid_json(api, broken):
    reply = encoded(api, broken, "gzip")
    assert reply.status_code == 400 and "not valid gzip" in reply.text


def test_another_encoding_is_named_in_a_415(api):
    reply = encoded(api, BODY, "zstd")
    assert reply.status_code == 415 and "zstd" in reply.text
    assert reply.headers["accept-encoding"] == "gzip, deflate"


def test_stalled_uploads_count_against_the_bound_until_they_end(api):
    with ExitStack() as stalled:
        start = announcing(LIMIT) + b" " * (LIMIT - 1)
        uploads = [stalled.enter_context(connected(api.url, start)) for _ in range(17)]
        [refused], *_ = select.select(uploads, [], [], 20)
        assert refused.recv(12) == b"HTTP/1.1 429"
        assert api.http.post(TEXT, json={"prompt": "a"}).is_success
    eventually(lambda: api.http.post(TEXT, content=BODY).is_success)


def test_a_body_that_stalls_gets_a_408_and_its_connection_is_closed(tiny_model):
    with (
        ScriptedApi(tiny_model, upload_patience_s=0.1).serving() as api,
        connected(api.url, announcing(100) + b"{") as connection,
    ):
        assert until_closed(connection).startswith(b"HTTP/1.1 408 ")


@pytest.fixture
def server(tiny_model):
    """As a process runs it, and with a grace that no test would outlast."""
    api = ScriptedApi(tiny_model)
    server = HttpServer(api.app, grace_s=3600, idle_s=3600)
    listener = socket.create_server(("127.0.0.1", 0))
    server.api, server.url = api, f"http://127.0.0.1:{listener.getsockname()[1]}"
    server.thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    server.thread.start()
    yield server
    server.should_exit = True
    server.thread.join()


@pytest.mark.parametrize(
    "sent",
    [b"", b"POST /v1/comp", b"GET /health HTTP/1.1\r\nhost: a\r\n"],
    ids=["nothing", "half a line", "half the headers"],
)
def test_a_connection_whose_headers_do_not_come_is_closed(server, monkeypatch, sent):
    monkeypatch.setattr(HttpConnection, "header_s", 0.1)
    with connected(server.url, sent) as connection:
        assert until_closed(connection) == b""


def test_a_long_reply_outlasts_the_time_for_headers_and_the_next_request_does_not(
    server, monkeypatch
):
    monkeypatch.setattr(HttpConnection, "header_s", 1.0)
    server.api.say(1.5, "late")
    body = b'{"prompt": "a"}'
    with connected(server.url, announcing(len(body)) + body) as connection:
        reply = http.client.HTTPResponse(connection)
        reply.begin()
        assert b"late" in reply.read()
        connection.sendall(b"POST /v1/comp")
        assert until_closed(connection) == b""


def test_endless_headers_are_refused(server, monkeypatch):
    monkeypatch.setattr(HttpConnection, "header_s", 3600)
    start = b"GET / HTTP/1.1\r\nlong: "
    with connected(server.url, start) as connection, pytest.raises(ConnectionError):
        connection.sendall(b"a" * 2**26)


def test_a_stalled_upload_does_not_hold_up_a_shutdown(server, monkeypatch):
    monkeypatch.setattr(HttpConnection, "last_upload_s", 0.1)
    with connected(server.url, announcing(100) + b"{") as connection:
        eventually(lambda: server.server_state.tasks)
        server.should_exit = True
        assert until_closed(connection) == b""  # and no 408, which would have come much later
        server.thread.join()
