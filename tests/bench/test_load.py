import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from typer.testing import CliRunner

from batonkv.bench.latency import Spread
from batonkv.bench.load.workloads import Shape, poisson_starts_s
from batonkv.cli.main import app
from batonkv.common.errors import StartupError
from support.fleet import fleet, free_port


def bench(url, flags):
    result = CliRunner().invoke(app, ["bench", url, *flags.split()], catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout)[
        "runs"
    ] if "--json" in flags else result.stdout


@pytest.fixture(scope="module")
def url(tiny_model):
    with fleet(tiny_model, ["node"]) as (server, _):
        yield server.url


def test_conversations_reach_a_real_server_and_reuse_their_history(url, tmp_path):
    flags = "--concurrency 1,2 --requests 6 --turns 3 --prompt-tokens 20 --output-tokens 5 --json"
    status, runs = bench(url + "/v1/", f"{flags} --plot {tmp_path}/load.png")
    assert (status, [run["load"] for run in runs]) == (0, [1, 2])
    for latency in (run["latency"] for run in runs):
        assert (latency["requests"], latency["output_tokens"]) == (6, 30)
        assert 0.3 < latency["cached_tokens"] / latency["prompt_tokens"] < 0.6
    assert (tmp_path / "load.png").read_bytes().startswith(b"\x89PNG")


def test_a_traces_equal_blocks_are_equal_text(url, tmp_path):
    line = {"input_length": 48, "output_length": 2}
    lines = [line | {"timestamp": i, "hash_ids": [1, 2, 3 + i]} for i in range(2)]
    (path := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    latency = bench(url, f"--trace {path} --json")[1][0]["latency"]
    assert 0.25 < latency["cached_tokens"] / latency["prompt_tokens"] < 0.4


def test_a_real_refusal_is_counted_with_its_cause(url):
    status, text = bench(url, "--rate 100 --requests 3 --prompt-tokens 3000")
    assert status == 1
    assert "3 failed: HTTP 400: prompt is too long" in text


class Scripted(BaseHTTPRequestHandler):
    """Answers in full, unless the server's `faults` say otherwise."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.bodies.append(body)
        fault = self.server.faults.pop(0) if self.server.faults else None
        tokens = body["max_tokens"] - (fault == "short")
        usage = {"prompt_tokens": len(body["prompt"].split()), "completion_tokens": tokens}
        events = [*[{"choices": [{"text": " a"}]}] * tokens, {"choices": [], "usage": usage}]
        events = {"cut": events[:1], "error": [{"error": {"message": "\x1b[31m"}}]}.get(
            fault, events
        )
        self.send_response(503 if fault == "busy" else 200)
        self.end_headers()
        self.wfile.write(b": hello\r\n\r\n" + b"data: {\n" * (fault == "garbled"))
        lines = [f"data:{json.dumps(event)}\r\n\r\n".encode() for event in events]
        if fault == "mute":  # only the first token has text, and the others take their time
            self.wfile.write(lines[0])
            time.sleep(0.3)
            del lines[:-1]
        self.wfile.write(b"".join(lines))

    def log_message(self, *_):
        pass


@pytest.fixture
def scripted():
    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Scripted) as server:
        server.bodies, server.faults, server.url = [], [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_every_kind_of_failure_is_counted(scripted):
    scripted.faults += [None, "busy", "cut", "short", "garbled", "error"]
    status, (run,) = bench(scripted.url, "--model m --concurrency 1 --requests 10 --json")
    latency = run["latency"]
    assert (status, latency["requests"], latency["failed"], len(latency["errors"])) == (1, 10, 5, 5)
    assert (latency["output_tokens"], latency["within_targets"]) == (5 * 128, 0.5)


def test_a_preset_with_a_failure_has_no_figure_and_a_servers_words_stay_text(scripted):
    scripted.faults += [None, "error"]
    _, text = bench(scripted.url, "--model m --preset single")
    assert "tokens_per_s" not in text
    assert r"in the stream: \x1b[31m" in text


def test_tokens_without_text_still_take_their_time(scripted):
    scripted.faults += [None, "mute"]
    _, (run,) = bench(scripted.url, "--model m --requests 1 --json")
    assert run["latency"]["output_tokens_per_s"] <= 128 / 0.3


def test_presets_do_their_stated_work(scripted):
    status, runs = bench(scripted.url, "--model m --preset all --json")
    work = {
        run["workload"]: tuple(
            map(run["latency"].get, ("requests", "prompt_tokens", "output_tokens"))
        )
        for run in runs
    }
    assert status == 0
    assert work == {
        "single": (3, 3 * 64, 3 * 128),
        "prefill": (3, 3 * 2048, 3),
        "batch": (32, 5313, 4488),
        "chat": (32, 8 * sum(512 + 64 + 96 * turn for turn in range(4)), 32 * 32),
        "mixed": (7, 4 * 16 + 3 * 1024, 4 * 256 + 3),
    }
    assert all(run["figures"]["tokens_per_s"] > 0 for run in runs)
    shown = [body.get("skip_special_tokens") is False for body in scripted.bodies]
    assert sum(shown) == sum(shown[-7:]) == 7  # only for `mixed`, whose gaps are its figures


def test_prompts_repeat_only_with_their_seed(scripted):
    for flags in "--seed 1", "--seed 1", "", "":
        bench(scripted.url, f"--model m --requests 1 {flags}")
    prompts = [body["prompt"] for body in scripted.bodies[1::2]]
    assert prompts[0] == prompts[1]
    assert len(set(prompts)) == 3


def test_a_short_run_offers_the_rate_that_it_is_labelled_with():
    starts_s = poisson_starts_s(Shape(11, 2, 1, 1), rate=4, seed=0)
    assert (len(starts_s), starts_s[0], starts_s[-1]) == (11, 0, pytest.approx(5))
    assert starts_s[1:-1] != pytest.approx([i / 2 for i in range(1, 10)], abs=0.1)


def test_percentiles_count_every_occurrence():
    assert Spread.of({1.0: 89, 2.0: 10, 9.0: 1}) == Spread(1.18, p50=1, p90=2, p99=2, max=9)


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("", "cannot reach"),
        ("--model m", "a first request"),
        ("--rate 1 --concurrency 2", "only one of"),
        ("--rate nan", "numbers above 0"),
        ("--concurrency 1.5", "numbers above 0"),
        ("--preset fast", "single, prefill"),
        ("--preset chat --turns 2", "its own lengths"),
        ("--speed 2", "for --trace"),
    ],
)
def test_what_cannot_be_measured_is_refused(flags, problem):
    with pytest.raises(StartupError, match=problem):
        bench(f"http://127.0.0.1:{free_port()}", flags)
