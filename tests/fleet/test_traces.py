"""Traces from real routers and nodes, as an OTLP receiver gets them."""

import asyncio
import secrets
import subprocess
from contextlib import ExitStack
from itertools import pairwise
from unittest.mock import Mock

import pytest
import trustme
from opentelemetry.exporter.otlp.proto.grpc import trace_exporter

from batonkv.common.errors import StartupError
from batonkv.router.tracing.export import Export
from support.certificates import files_of
from support.clients import python_with
from support.fleet import (
    GREEDY,
    MODEL_NAME,
    Stream,
    eventually,
    free_port,
    http,
    node,
    router,
    wait_linked,
)
from support.models import ids
from support.otlp import attributes, receiving

AT_ONCE = {"OTEL_BSP_SCHEDULE_DELAY": "20"}
PRIVATE = "swordfish"
ERROR = 2


class Caller:
    def __init__(self, sampled=True):
        self.trace_id, self.span_id = secrets.token_bytes(16), secrets.token_bytes(8)
        traceparent = f"00-{self.trace_id.hex()}-{self.span_id.hex()}-0{sampled:d}"
        self.headers = {"traceparent": traceparent, "x-api-key": PRIVATE}

    def post(self, front, path="/v1/completions", **body):
        return http.post(front.url + path, json=GREEDY | body, headers=self.headers)

    def generation(self, receiver):
        """Its one generation's span, and the phases under it."""
        (server,) = receiver.under(self.span_id)
        (generation,) = receiver.under(server.span_id)
        return generation, receiver.under(generation.span_id)


@pytest.fixture(scope="module")
def receiver():
    with receiving() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def nodes(tiny_model):
    with node("prefill", tiny_model) as prefill, node("decode", tiny_model) as decode:
        yield prefill, decode


@pytest.fixture(scope="module")
def start_router(tiny_model, nodes):
    def start(endpoint, *flags, nodes=nodes, env=AT_ONCE):
        flags += f"--otlp-traces-endpoint={endpoint}", "--disaggregate=always", "--node-timeout=60"
        return router(tiny_model, nodes, *flags, env=env)

    return start


@pytest.fixture(scope="module")
def front(start_router, receiver, tmp_path_factory):
    tenants = tmp_path_factory.mktemp("traces") / "tenants.yaml"
    tenants.write_text(f"tenants: [{{name: search, keys: [{PRIVATE}]}}]")
    with start_router(f"grpc://127.0.0.1:{receiver.grpc_port}", "--tenants", tenants) as front:
        front.wait_ready()
        eventually(lambda: front.metric("batonkv_nodes") == 2)
        yield front


def test_a_chat_is_one_trace_under_its_callers_span_with_none_of_its_text(front, receiver, nodes):
    caller, messages = Caller(), [{"role": "user", "content": f"{PRIVATE} " * 20}]
    options = {"max_tokens": 6, "n": 2, "stop": PRIVATE, "user": PRIVATE}
    reply = caller.post(front, "/v1/chat/completions", messages=messages, **options)
    (server,) = receiver.under(caller.span_id)
    generation, phases = caller.generation(receiver)
    assert (server.name, generation.name) == ("POST /v1/chat/completions", f"chat {MODEL_NAME}")
    assert {span.trace_id for span in (server, generation, *phases)} == {caller.trace_id}
    assert attributes(server).items() >= {
        ("http.response.status_code", 200),
        ("batonkv.request.id", reply.headers["x-request-id"]),
        ("batonkv.tenant", "search"),
    }
    about = attributes(generation)
    assert about["gen_ai.usage.input_tokens"] == reply.json()["usage"]["prompt_tokens"]
    assert about["gen_ai.usage.output_tokens"] == 12 and about["gen_ai.request.temperature"] == 0
    assert about["gen_ai.response.finish_reasons"] == ["length", "length"]

    assert [span.name for span in phases] == ["queue", "prefill", "transfer", "decode"]
    assert all(a.end_time_unix_nano == b.start_time_unix_nano for a, b in pairwise(phases))
    assert phases[0].start_time_unix_nano == generation.start_time_unix_nano
    assert phases[-1].end_time_unix_nano == generation.end_time_unix_nano
    first_token_s = (phases[-1].start_time_unix_nano - generation.start_time_unix_nano) / 1e9
    assert about["gen_ai.response.time_to_first_chunk"] == pytest.approx(first_token_s)
    placed = attributes(phases[1])
    assert [placed[f"batonkv.node.{r}"] for r in ("prefill", "decode")] == [n.url for n in nodes]
    assert attributes(receiver.batches[0].resource)["service.name"] == "batonkv"
    assert PRIVATE not in str(receiver.batches)


def test_refusals_are_traced_but_not_probes_or_what_the_caller_left_unsampled(front, receiver):
    unsampled, mistaken = Caller(sampled=False), Caller()
    mistaken.headers["tracestate"] = f"not {PRIVATE}"
    assert unsampled.post(front, prompt="Hi", max_tokens=1).is_success
    assert mistaken.post(front, prompt="Hi", model=PRIVATE).status_code == 404
    (server,) = receiver.under(mistaken.span_id)
    assert attributes(server)["http.response.status_code"] == 404
    assert unsampled.trace_id not in {span.trace_id for span in receiver.spans}
    assert not [span for span in receiver.spans if span.name.endswith(("/ready", "/metrics"))]
    assert PRIVATE not in str(receiver.batches) + front.log()


def test_prompts_that_come_under_no_valid_traceparent_share_a_new_trace(front, receiver):
    (caller := Caller()).headers["traceparent"] = "00-nonsense"
    assert caller.post(front, prompt=["a", "b", "c"], max_tokens=1).is_success
    (server,) = receiver.under(b"")
    names = [span.name for span in receiver.under(server.span_id)]
    assert names == [f"text_completion {MODEL_NAME}"] * 3


def test_a_trace_follows_a_request_off_a_killed_node_and_to_its_failure(
    tiny_model, start_router, receiver
):
    with ExitStack() as stack:
        pair = [stack.enter_context(node("decode", tiny_model)) for _ in range(2)]
        endpoint = f"http://127.0.0.1:{receiver.http_port}/v1/traces"
        front = stack.enter_context(start_router(endpoint, "--node-wait=0", nodes=pair))
        wait_linked(front, 2)
        caller, body = Caller(), {"prompt": ids(20), "max_tokens": 2000, "n": 16, "stream": True}
        url = f"{front.url}/v1/completions"
        with http.stream("POST", url, json=GREEDY | body, headers=caller.headers) as reply:
            stream = Stream(reply).read(1)
            first, second = sorted(pair, key=lambda each: each.url != stream.decode_node)
            first.kill()
            eventually(lambda: second.metric("vllm:generation_tokens_total") > 64)
            second.kill()
            assert stream.read().error["code"] == "no_node"
        generation, phases = caller.generation(receiver)
    assert [(span.name, attributes(span).get("batonkv.node.decode")) for span in phases] == [
        *((name, first.url) for name in ("queue", "prefill", "decode")),
        *((name, second.url) for name in ("move", "prefill", "decode")),
        ("move", None),
    ]
    assert attributes(phases[3])["batonkv.move.cause"] == "died"
    assert generation.status.code == ERROR and attributes(generation)["error.type"] == "no_node"
    assert attributes(generation)["gen_ai.usage.output_tokens"] == sum(
        map(len, stream.tokens.values())
    )


def test_a_router_sends_its_last_spans_as_it_exits(start_router, receiver):
    env = {
        "OTEL_BSP_SCHEDULE_DELAY": "3600000",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
        "OTEL_SERVICE_NAME": "llm",
    }
    with start_router(f"http://127.0.0.1:{receiver.http_port}", env=env) as front:
        (caller := Caller()).post(front.wait_ready(), prompt="Hi", max_tokens=1)
        front.process.terminate()
        assert front.process.wait() == 0 and caller.generation(receiver)
    assert attributes(receiver.batches[-1].resource)["service.name"] == "llm"


def test_a_collector_that_is_down_stops_neither_requests_nor_an_exit(start_router):
    env = AT_ONCE | {"OTEL_EXPORTER_OTLP_TIMEOUT": "3600"}
    with start_router(f"127.0.0.1:{free_port()}", env=env) as front:
        front.wait_ready().complete("Hi")
        eventually(lambda: "UNAVAILABLE" in front.log())
        front.complete("Hi")
        front.process.terminate()
        assert front.process.wait(25) == 0


@pytest.mark.parametrize(
    "endpoint", [f"https://me:{PRIVATE}@127.0.0.1", "ftp://127.0.0.1", "http://", "127.0.0.1:x"]
)
def test_a_bad_endpoint_is_refused_without_being_quoted(endpoint):
    with pytest.raises(StartupError, match="must look like") as refusal:
        Export(endpoint)
    assert PRIVATE not in str(refusal.value)


@pytest.mark.parametrize(
    ("scheme", "variables"),
    [
        ("https://", {"CERTIFICATE": "ca.crt"}),
        ("grpc://", {"TRACES_CERTIFICATE": "ca.crt"}),
        ("", {"CERTIFICATE": "ca.crt", "INSECURE": "false"}),
    ],
)
def test_spans_travel_by_tls_if_the_url_or_a_variable_asks(
    scheme, variables, tmp_path, monkeypatch
):
    files = files_of(trustme.CA())
    (tmp_path / "ca.crt").write_bytes(files["ca.crt"])
    monkeypatch.chdir(tmp_path)
    for name, value in variables.items():
        monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", value)
    with receiving(tls=files) as receiver:
        export = Export(f"{scheme}127.0.0.1:{receiver.grpc_port}")
        export.tracer.start_span("secured").end()
        asyncio.run(export.finish())
        assert [span.name for span in eventually(lambda: receiver.spans)] == ["secured"]


@pytest.mark.parametrize(
    ("endpoint", "address"),
    [("grpc://[::1]", "[::1]:4317"), ("otel", "otel:4317"), ("https://otel", "otel")],
)
def test_plain_grpc_has_otlps_port_by_default(endpoint, address, monkeypatch):
    monkeypatch.setattr(trace_exporter, "OTLPSpanExporter", exporter := Mock())
    asyncio.run(Export(endpoint).finish())
    assert exporter.call_args.args == (address,)


def test_a_protocol_that_we_lack_is_named(monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/json")
    with pytest.raises(StartupError, match="not 'http/json'"):
        Export("http://127.0.0.1:4318")


@pytest.mark.real
@pytest.mark.parametrize("form", ["grpc://{grpc}", "http://{http}/v1/traces"])
def test_a_real_collector_takes_the_spans_and_passes_them_on(start_router, receiver, form):
    (program,) = python_with("rotel").parents[1].rglob("rotel-agent")
    addresses = {protocol: f"127.0.0.1:{free_port()}" for protocol in ("grpc", "http")}
    flags = [f"--otlp-{protocol}-endpoint={address}" for protocol, address in addresses.items()]
    flags.append(f"--otlp-exporter-endpoint=http://127.0.0.1:{receiver.grpc_port}")
    with subprocess.Popen([program, "start", *flags]) as collector, ExitStack() as stack:
        stack.callback(collector.kill)
        wait_linked(front := stack.enter_context(start_router(form.format(**addresses))), 2)
        (caller := Caller()).post(front, prompt=ids(60, seed=len(form)), max_tokens=3)
        generation, phases = caller.generation(receiver)
    assert attributes(generation)["gen_ai.usage.input_tokens"] == 60
    assert [span.name for span in phases] == ["queue", "prefill", "transfer", "decode"]
