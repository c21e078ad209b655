"""What a running fleet shows: routes, fields, headers, metrics, its log, and reports on it."""

import io
import json
from contextlib import redirect_stdout
from pathlib import Path

import yaml
from prometheus_client.parser import text_string_to_metric_families

from support.fleet import MODEL_NAME, eventually, http, serve
from support.redis import RedisServer

from . import commands, facts
from .checkpoints import save_checkpoint

_KEY = {"x-api-key": "key"}
_GETS = "/v1/models", f"/v1/models/{MODEL_NAME}", "/health", "/ready", "/cluster"
_EXACT = {"object", "type", "role", "code", "param", "status", "finish_reason", "stop_reason"}
_OPAQUE = {"top_logprobs[]", "bytes"}  # they depend on the tokens
_ALWAYS_SENT = "x-request-id", "x-batonkv-decode-node"
_OPEN_LABELS = {"model_name", "kernels", "le", "route", "status", "num_gpu_blocks"}
_TRACE = [
    {"timestamp": 10 * i, "input_length": 40, "output_length": 32, "hash_ids": [0, 1, 2 + i]}
    for i in range(4)
]
_PROFILE = {
    "source": "made up",
    "prefill_tokens_per_s": 1000,
    "fetch_tokens_per_s": 9000,
    "decode_step_s": 0.01,
    "decode_context_s": 1e-6,
    "prefill_context_s": 1e-7,
    "message_s": 0.001,
    "max_num_batched_tokens": 512,
    "max_num_seqs": 8,
}


def observe(folder):
    model = save_checkpoint(folder / "served", "llama")
    flags = "--prefill=1", "--decode=1", "--disaggregate=always", "--log-format=json"
    with RedisServer() as redis:
        variables = {"BATONKV_API_KEY": "key", "BATONKV_REDIS_URL": redis.start().url}
        with serve(model, *flags, "--kernels=reference", env=variables) as server:
            nodes = http.get(f"{server.url}/cluster", headers=_KEY).json()["nodes"]
            urls = {"router": server.url} | {node["role"]: node["url"] for node in nodes}
            # Which label values appear later depends on timing.
            at_first = {name: _metrics(url, values=True) for name, url in urls.items()}
            surface = _documented(server) | _replies(server, urls["decode"])
            surface |= {f"{name} metrics": at_first[name] | _metrics(urls[name]) for name in urls}
            return surface | _reports(server, folder) | {"log": _request_line(server)}


def _documented(server):
    document, surface = http.get(f"{server.url}/openapi.json", headers=_KEY).json(), {}
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            surface.setdefault("routes", set()).add(f"{method} {path}")
            if body := operation.get("requestBody"):
                for side, part in ("request", body), ("reply", operation["responses"]["200"]):
                    schemas = (each["schema"] for each in part["content"].values())
                    found = (facts.of_schema(schema, document) for schema in schemas)
                    surface[f"{path} {side} schema"] = set().union(*found)
    return surface


def _replies(server, node_url):
    replies = {
        f"{path} {name}": http.post(server.url + path, json=body, headers=_KEY)
        for path, name, body in _posts()
    }
    replies |= {path: http.get(server.url + path, headers=_KEY) for path in (*_GETS, "/docs")}
    replies |= {f"a node's {path}": http.get(node_url + path) for path in ("/health", "/ready")}
    replies["no key"] = http.get(f"{server.url}/v1/models")
    # Not reply by reply, since which of them use a prefill node depends on timing.
    names = {name for reply in replies.values() for name in reply.headers}
    headers = {"headers": {name for name in names if name.startswith(("x-", "www-"))}}
    return headers | {name: _reply(reply) for name, reply in replies.items()}


def _posts():
    listed = yaml.safe_load(Path(__file__).with_name("requests.yaml").read_text())
    for path, bodies in listed["generations"].items():
        streamed = {"stream": True} | listed["when streamed"].get(path, {})
        for name, body in bodies.items():
            yield path, name, {"temperature": 0} | body
            yield path, f"{name}, streamed", {"temperature": 0} | body | streamed
    for path, bodies in listed["others"].items():
        yield from ((path, name, body) for name, body in bodies.items())
    yield "/v1/completions", "too long", {"prompt": [5] * 4000}


def _reply(reply):
    kind, lines = reply.headers["content-type"].partition(";")[0], reply.text.splitlines()
    found = {f"status {reply.status_code}", f"content-type {kind}"}
    found |= {f"header {name}" for name in reply.headers if name in _ALWAYS_SENT}
    found |= {line for line in lines if line.startswith(("event: ", "data: [DONE]"))}
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    for document in [reply.json()] if kind == "application/json" else events:
        found |= facts.of_document(document, _EXACT, _OPAQUE)
    return found


def _metrics(url, values=False):
    found = set()
    for family in text_string_to_metric_families(http.get(f"{url}/metrics").text):
        if family.name.startswith(("vllm:", "batonkv_")) and not family.name.endswith("_created"):
            found.add(f"{family.type} {family.name}")
            for label, value in {pair for each in family.samples for pair in each.labels.items()}:
                shown = f" {value}" if values and label not in _OPEN_LABELS else ""
                found.add(f"{family.name} {label}{shown}")
    return found


def _request_line(server):
    lines = eventually(lambda: [x for x in server.log().splitlines() if '"prefilled"' in x])
    return facts.of_document(json.loads(lines[0]))


def _reports(server, folder):
    """They read a trace and a profile, and write JSON."""
    (trace := folder / "trace.jsonl").write_text("\n".join(map(json.dumps, _TRACE)))
    (profile := folder / "profile.json").write_text(json.dumps(_PROFILE))
    reports = {}
    for name, arguments in {
        "bench": [server.url, "--api-key=key", "--seed=1", "--trace", trace],
        "simulate": [trace, "--profile", profile, "--nodes=2"],
        "simulate --sweep": [trace, "--nodes=2"],
    }.items():
        with redirect_stdout(io.StringIO()) as printed:
            commands.run(*name.split(), *arguments, "--json")
        reports[f"{name} --json"] = facts.of_document(
            json.loads(printed.getvalue()), opaque={"placements"}
        )
    return reports
