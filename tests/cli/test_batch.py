"""`batonkv batch` against a real fleet, and against a server that misbehaves to order."""

import fcntl
import json
import os
import signal
import ssl
import subprocess
import sys
import threading
import tracemalloc
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trustme
from openai.types import BatchError, Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from batonkv.cli.batch import lines as reading
from batonkv.cli.main import main
from support.fleet import GREEDY, eventually, fleet, free_port, router
from support.models import assert_greedy, ids
from support.pooling import (
    assert_near,
    plain_embeddings,
    plain_logits,
    save_classifier,
    save_pooling_model,
)

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}


def line(custom_id, url="/v1/completions", **body):
    request = {"custom_id": custom_id, "method": "POST", "url": url}
    return json.dumps(request | {"body": body or {"prompt": custom_id}}, ensure_ascii=False)


class Batch:
    """An input, an output, and the command between them."""

    def __init__(self, folder, monkeypatch, capsys):
        self.source, self.target = folder / "in put.jsonl", folder / "out put.jsonl"
        self._monkeypatch, self._capsys = monkeypatch, capsys

    def write(self, *lines):
        self.source.write_text("".join(f"{each}\n" for each in lines))

    def arguments(self, url, *flags):
        return ["batch", str(self.source), str(self.target), f"--url={url}", *flags]

    def run(self, url, *flags):
        """Its exit status. `said` is what it printed."""
        self._monkeypatch.setattr(sys, "argv", ["batonkv", *self.arguments(url, *flags)])
        with pytest.raises(SystemExit) as ending:
            main()
        self.said = self._capsys.readouterr().err
        return ending.value.code or 0

    @contextmanager
    def started(self, url, *flags):
        command = [sys.executable, "-P", "-m", "batonkv.cli", *self.arguments(url, *flags)]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                yield process
            finally:
                process.kill()

    def written(self):
        return self.target.read_bytes().count(b"\n") if self.target.exists() else 0

    def results(self):
        return [json.loads(each) for each in self.target.read_bytes().splitlines()]

    def replies(self):
        found = [(each["custom_id"], each["response"]) for each in self.results()]
        assert max(Counter(name for name, _ in found if name).values()) == 1
        return {name: response for name, response in found if response}


@pytest.fixture
def batch(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("batonkv.cli.batch.sender._BACKOFF_S", (0.01, 0.05))
    return Batch(tmp_path, monkeypatch, capsys)


@pytest.fixture(scope="module")
def served(tiny_model):
    with fleet(tiny_model, ["decode"]) as processes:
        yield processes


class Echo(BaseHTTPRequestHandler):
    """Answers with the body that it got, once the steps in `server.script` have run out."""

    def do_GET(self):
        self.send(200 if self.path == "/v1/models" else 404, b"{}")

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.bodies.append(body)
        if not self.server.script:
            self.send(200, json.dumps(body, indent=2).encode())
        elif step := self.server.script.pop(0):  # None hangs up
            step() if callable(step) else self.send(*step)

    def send(self, status, body):
        self.send_response(status)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def echoing(tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        server.bodies, server.script = [], []
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def echo():
    with echoing() as server:
        yield server


def test_each_dialect_comes_back_as_openais_client_reads_it(batch, served):
    batch.write(
        line("chat", "/v1/chat/completions", **CHAT),
        line("text"),
        line("response", "/v1/responses", input="Hi", max_output_tokens=3),
        line("message", "/v1/messages", **CHAT),
        line("refused", prompt="Hi", temperature=-1),
        line("huge", prompt="x" * 40_000_000),
    )
    assert batch.run(f"{served[0].url}/v1") == 1
    assert batch.said.endswith("6 of 6 done, 2 failed\n")
    replies = batch.replies()
    for name, kind in {"chat": ChatCompletion, "text": Completion, "response": Response}.items():
        assert replies[name]["status_code"] == 200
        assert replies[name]["request_id"] in kind.model_validate(replies[name]["body"]).id
    assert replies["message"]["body"]["type"] == "message"
    assert replies["refused"]["body"]["error"]["param"] == "temperature"
    assert (replies["refused"]["status_code"], replies["huge"]["status_code"]) == (400, 413)
    assert {tuple(each) for each in batch.results()} == {("id", "custom_id", "response", "error")}


def test_texts_are_embedded(batch, tmp_path):
    model, texts = save_pooling_model(tmp_path / "model"), ["a cat", "two dogs"]
    batch.write(line("a", "/v1/embeddings", input=texts))
    with fleet(model, ["node"]) as (front, _):
        assert batch.run(front.url) == 0
    reply = CreateEmbeddingResponse.model_validate(batch.replies()["a"]["body"])
    assert_near([each.embedding for each in reply.data], plain_embeddings(model, texts))


def test_texts_are_reranked_scored_and_classified(batch, tmp_path):
    model, texts = save_classifier(tmp_path / "model", labels=["match"]), ["a cat", "two dogs"]
    batch.write(
        line("rerank", "/v1/rerank", query="pets", documents=texts),
        line("score", "/score", text_1="pets", text_2=texts),
        line("classify", "/classify", input=texts),
    )
    with fleet(model, ["node"]) as (front, _):
        assert batch.run(front.url) == 0, batch.results()
    bodies = {name: reply["body"] for name, reply in batch.replies().items()}
    expected = plain_logits(model, [("pets", text) for text in texts])[:, 0].sigmoid()
    ranked = sorted(bodies["rerank"]["results"], key=lambda each: each["index"])
    assert_near([each["relevance_score"] for each in ranked], expected)
    assert_near([each["score"] for each in bodies["score"]["data"]], expected)
    assert [each["label"] for each in bodies["classify"]["data"]] == ["match"] * 2


def test_a_batch_outlives_its_own_kill_and_its_servers(batch, served, tiny_model):
    prompts = {f"p{seed}": ids(20, seed) for seed in range(60)}
    batch.write(*(line(name, prompt=x, max_tokens=60, **GREEDY) for name, x in prompts.items()))
    front, node = served
    with batch.started(front.url, "--concurrency=1") as first:
        eventually(lambda: batch.written() >= 3)
    assert first.returncode == -signal.SIGKILL
    kept = b"".join(batch.target.read_bytes().splitlines(keepends=True)[:2])
    os.truncate(batch.target, len(kept) + 100)

    port = free_port()
    with batch.started(f"http://127.0.0.1:{port}", "--concurrency=2") as second:
        assert "waiting for the server" in second.stderr.readline()
        with router(tiny_model, [node], port=port):
            eventually(lambda: batch.written() >= 5)
        with router(tiny_model, [node], "--api-key=other", port=port):
            assert second.wait(120) == 2
        assert "--api-key" in second.stderr.read()
    left = len(prompts) - batch.written()
    with router(tiny_model, [node], "--api-key=other") as last:
        assert batch.run(last.wait_ready().url, "--api-key=other") == 0
        assert last.metric("batonkv_http_requests_total", route="/v1/completions") == left

    assert batch.target.read_bytes().startswith(kept)
    assert batch.replies().keys() == prompts.keys()
    for name, reply in batch.replies().items():
        assert_greedy(tiny_model, prompts[name], reply["body"]["choices"][0]["token_ids"])


def test_ctrl_c_stops_it_quietly(batch):
    batch.write(line("a"))
    with batch.started(f"http://127.0.0.1:{free_port()}") as process:
        assert "waiting for the server" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
        assert "Traceback" not in process.stderr.read()


def test_a_bad_line_gets_an_error_of_its_own_once(batch, echo, monkeypatch):
    monkeypatch.setattr(reading, "MAX_LINE_CHARACTERS", 200_000)
    bad = [
        ('{"custom_id": "cut", "url', None, "invalid_json_line"),
        ('{"custom_id": "cut", "url', None, "invalid_json_line"),
        ("[]", None, "invalid_request"),
        (line(7), None, "invalid_request"),
        ('{"custom_id": "bare"}', "bare", "invalid_request"),
        (line("get").replace("POST", "GET"), "get", "invalid_request"),
        (line("elsewhere", "/metrics"), "elsewhere", "invalid_url"),
        (line("stream", prompt="a", stream=True), "stream", "invalid_request"),
        (line("later", "/v1/responses", background=True), "later", "invalid_request"),
        (line("good"), None, "duplicate_custom_id"),
        (line("good", prompt="other"), None, "duplicate_custom_id"),
        ('{"body":' + "[" * 100_000, None, "invalid_json_line"),
        (line("long", prompt="x" * 3_000_000), None, "line_too_long"),
        (line("latin", prompt="LATIN"), None, "invalid_json_line"),
    ]
    batch.write(line("good"), "", *(text for text, _, _ in bad), line("last"))
    batch.source.write_bytes(batch.source.read_bytes().replace(b"LATIN", b"caf\xe9"))
    for _ in range(2):
        assert batch.run(echo.url) == 1
        errors = [(x["custom_id"], BatchError(**x["error"])) for x in batch.results() if x["error"]]
        assert sorted((error.line, name, error.code) for name, error in errors) == [
            (number, name, code) for number, (_, name, code) in enumerate(bad, 3)
        ]
        assert sorted(body["prompt"] for body in echo.bodies) == ["good", "last"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_the_same_batch(batch, echo, encoding):
    lines = line("é\u2028界"), line("b")
    batch.source.write_bytes("\r\n \r\n".join(lines).encode(encoding))
    assert batch.run(echo.url) == 0
    assert {reply["body"]["prompt"] for reply in batch.replies().values()} == {"é\u2028界", "b"}
    batch.write(*lines)
    assert batch.run(echo.url) == 0
    assert len(echo.bodies) == 2


def test_a_lines_own_priority_wins_and_zero_sends_none(batch, echo):
    lines = line("a"), line("b", priority=-1), line("c", priority=None)
    batch.write(*lines)
    batch.run(echo.url, "--concurrency=1")
    batch.write(*lines, line("d"))
    batch.run(echo.url, "--priority=0")
    assert [body.get("priority") for body in echo.bodies] == [100, -1, 100, None]


def test_a_mended_line_is_run_and_other_failures_only_on_request(batch, echo):
    echo.script = [(500, b'{"error": {}}')]
    batch.write(line("unlucky"), line("fine"), line("typo", "/v1/complete"))
    assert batch.run(echo.url, "--concurrency=1") == 1
    batch.target.chmod(0o600)
    batch.write(line("new"), line("unlucky"), line("fine"), line("typo"))
    assert batch.run(echo.url, "--concurrency=1") == 1
    assert batch.run(echo.url, "--retry-failed") == 0
    assert [body["prompt"] for body in echo.bodies] == ["unlucky", "fine", "new", "typo", "unlucky"]
    assert [reply["status_code"] for reply in batch.replies().values()] == [200] * 4
    assert batch.target.stat().st_mode & 0o777 == 0o600
    assert len(list(batch.target.parent.iterdir())) == 2


@pytest.mark.parametrize("cut", [1, 5, 40, -1])
@pytest.mark.parametrize("zeros", [0, 100])
def test_a_torn_last_line_is_done_again(batch, echo, cut, zeros):
    batch.write(line("a"), line("b"))
    batch.run(echo.url, "--concurrency=1")
    first, second = batch.target.read_bytes().splitlines(keepends=True)
    batch.target.write_bytes(first + second[:cut] + bytes(zeros))
    assert batch.run(echo.url) == 0
    assert batch.target.read_bytes() == first + second
    assert [body["prompt"] for body in echo.bodies] == ["a", "b", "b"]


def test_an_output_that_is_not_this_batchs_is_left_as_it_is(batch, echo):
    def refusal():
        before = batch.target.read_bytes()
        assert batch.run(echo.url, "--retry-failed") == 2
        assert batch.target.read_bytes() == before
        return batch.said

    batch.write("bad", line("a"))
    batch.run(echo.url)
    with batch.target.open("ab") as held:
        held.write(b'{"id":"batch')
        held.flush()
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another run" in refusal()
    batch.write(line("a", prompt="changed"))
    assert "result for 'a'" in refusal()
    for notes in ("my notes", "{\n", line("a") + "\n"):
        batch.target.write_text(notes)
        assert "line 1 of" in refusal()
    batch.target.unlink()
    batch.target.hardlink_to(batch.source)
    assert "is the input file" in refusal()
    assert len(echo.bodies) == 1


def test_a_busy_or_absent_server_fails_no_line(batch, echo):
    echo.script = [(429, b"{}"), None, (503, b"{}"), (502, b"<html>"), (429, b"")]
    batch.write(line("a"))
    assert batch.run(echo.url) == 0
    assert "waiting for the server: status 429" in batch.said
    assert len(echo.bodies) == 6

    echo.script = [(429, b"{}"), (503, b'{"error": {"message": "no node is up"}}')]
    batch.write(line("a"), line("b"))
    assert batch.run(echo.url, "--patience=0") == 2
    assert "no node is up" in batch.said.splitlines()[-1]
    assert list(batch.replies()) == ["a"]


def test_what_is_one_requests_fault_fails_only_that(batch, echo):
    blamed = (500, b'{"error": {"code": "nodes_died"}}')
    echo.script = [blamed, (200, b"<html>")]
    batch.write(*map(line, "abc"))
    assert batch.run(echo.url, "--concurrency=1") == 1
    killer, page, fine = batch.results()
    assert (killer["response"]["status_code"], fine["response"]["status_code"]) == (500, 200)
    assert page["error"]["code"] == "invalid_response"

    released = threading.Event()
    echo.script = [released.wait]
    batch.write(*map(line, "abcd"))
    assert batch.run(echo.url, "--timeout=2") == 1
    released.set()
    assert batch.results()[-1]["error"]["code"] == "request_timeout"


def test_https_needs_a_trusted_authority(batch, tmp_path):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.crt")
    batch.write(line("a"))
    with echoing(tls) as echo:
        assert batch.run(echo.url) == 2
        assert "--ca-file" in batch.said and not echo.bodies
        assert batch.run(echo.url, f"--ca-file={tmp_path / 'ca.crt'}") == 0


def test_a_wrong_url_or_file_is_one_line(batch, echo, tmp_path):
    def error(*arguments):
        assert batch.run(*arguments) == 2
        return batch.said.splitlines()[-1]

    assert "cannot read" in error(echo.url)
    assert not batch.target.exists()
    batch.write(line("a"))
    assert "Check --url" in error(f"{echo.url}/wrong")
    assert "--ca-file" in error(echo.url, f"--ca-file={batch.source}")
    assert "--api-key" in error(echo.url, "--api-key=two\nlines")
    batch.target = tmp_path / "no folder" / "out.jsonl"
    assert "cannot write" in error(echo.url)
    batch.target = tmp_path
    assert "regular file" in error(echo.url)


def test_memory_does_not_grow_with_the_file(batch, echo):
    def peak(count):
        batch.write(*(line(f"{i:05000}", "/nowhere") for i in range(count)))
        tracemalloc.start()
        batch.run(echo.url)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert batch.written() == count
        return most

    peak(10)
    assert peak(2200) < peak(200) + 1_000_000  # for 10 MB more
