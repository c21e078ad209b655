"""Real batonkv processes on loopback, and ways to watch them."""

import json
import os
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from batonkv.bench.processes import free_port, samples
from support.forks import start_python

MODEL_NAME = "test-model"
GREEDY = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
NIXL_ON_LOOPBACK = {"UCX_TLS": "sm,self,tcp", "UCX_NET_DEVICES": "lo"}
MAIN = "import runpy; runpy.run_module('batonkv.cli', run_name='__main__')"
# What `node` and `router` find imported. `Process` and `serve` start from nothing, as users do.
NODE_IMPORTS = """
import batonkv.cli.main, batonkv.cli.run_node, batonkv.engine.engine, batonkv.node.node
import batonkv.models.general.blueprint
"""
ROUTER_IMPORTS = """
import os, sys
sys.modules["torch"], os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = None, "1"
import batonkv.cli.main, batonkv.cli.run_router, batonkv.router.app
from transformers import AutoTokenizer
"""
http = httpx.Client(trust_env=False, timeout=120, limits=httpx.Limits(max_connections=None))


def eventually(condition, timeout_s=60.0):
    """The first true value of `condition`. The limit only keeps a broken test from hanging."""
    start = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - start
        assert waited < timeout_s, "the condition never held"
        time.sleep(min(0.02 + waited / 20, 0.2))  # asking takes cores from what is waited for
    return value


class Server:
    """Whatever answers at a URL."""

    def __init__(self, url):
        self.url = url

    def is_ready(self):
        try:
            return http.get(f"{self.url}/ready", timeout=2).is_success
        except httpx.HTTPError:
            return False

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        values = samples(http.get(f"{self.url}/metrics").text, name, labels)
        assert values, f"no metric {name} {labels}"
        return sum(values)

    def prompt_tokens(self, source):
        return self.metric("batonkv_prompt_tokens_total", source=source)

    def active_blocks(self):
        return self.metric("batonkv_kv_blocks", state="active")

    def cluster(self):
        return http.get(f"{self.url}/cluster").json()

    def nodes(self, role=None):
        return [Server(n["url"]) for n in self.cluster()["nodes"] if role in (None, n["role"])]

    def post(self, path, **body):
        return http.post(self.url + path, json=body)

    def complete(self, prompt, max_tokens=8, **options):
        """A greedy completion that runs to its length. `token_ids` reads the reply."""
        reply = self.post(
            "/v1/completions", prompt=prompt, max_tokens=max_tokens, **GREEDY | options
        )
        assert reply.status_code == 200, reply.text
        return reply

    @contextmanager
    def stream(self, prompt, max_tokens, **options):
        """A chat, in place of the prompt, if the options have messages."""
        body = GREEDY | {"max_tokens": max_tokens, "stream": True} | options
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        body |= {} if "messages" in body else {"prompt": prompt}
        with http.stream("POST", self.url + path, json=body) as reply:
            assert reply.status_code == 200, reply.read()
            yield Stream(reply)


class Stream:
    def __init__(self, reply):
        self.decode_node = reply.headers["x-batonkv-decode-node"]
        self.prefill_node = reply.headers.get("x-batonkv-prefill-node")
        self.tokens, self.texts = defaultdict(list), defaultdict(str)
        self.finish_reasons, self.error = {}, None
        self._lines = reply.iter_lines()

    def read(self, tokens=None):
        """Until the first choice has that many, or else to the end."""
        for line in self._lines:
            event = json.loads(line.removeprefix("data: ")) if line.startswith("data: {") else {}
            self.error = event.get("error", self.error)
            for choice in event.get("choices", []):
                self.tokens[choice["index"]] += choice.get("token_ids") or []
                self.texts[choice["index"]] += _text_of(choice)
                if choice["finish_reason"]:
                    self.finish_reasons[choice["index"]] = choice["finish_reason"]
            if tokens and len(self.tokens[0]) >= tokens:
                break
        return self


def _text_of(choice):
    calls = choice.get("delta", {}).get("tool_calls") or []
    return choice.get("text", "") + "".join(c["function"].get("arguments") or "" for c in calls)


def token_ids(reply, choice=0):
    return reply.json()["choices"][choice]["token_ids"]


def cached_tokens(reply):
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


class Process(Server):
    """One `batonkv` command. As a context manager, it is killed at the end."""

    def __init__(
        self, command, model, *flags, port=None, env=None, imports=None, names=(MODEL_NAME,)
    ):
        self.port = port or free_port()
        super().__init__(f"http://127.0.0.1:{self.port}")
        handle, self._log = tempfile.mkstemp(suffix=".log")
        arguments = [command, model, "--port", self.port, *flags]
        arguments[4:4] = [f"--served-model-name={name}" for name in names]
        if any(not name.startswith("BATONKV_") for name in env or {}):
            imports = None  # a library may read it on import
        env = os.environ | NIXL_ON_LOOPBACK | (env or {})
        self.process = start_python(MAIN, list(map(str, arguments)), env, self._log, imports)
        os.close(handle)

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.kill()
        if kind:
            print(self.log())
        os.unlink(self._log)

    def log(self):
        return Path(self._log).read_text()

    def wait_ready(self):
        def ready():
            assert self.process.poll() is None, self.log()
            return self.is_ready()

        eventually(ready, 180)
        return self

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def child_at(self, url):
        """The process that the launcher runs at `url`, if it is up."""
        for child in self.children():
            with suppress(psutil.Error):
                if any(
                    url.endswith(f":{c.laddr.port}") and not c.raddr
                    for c in child.net_connections()
                ):
                    return child
        return None

    def kill(self):
        self.process.kill()
        self.process.wait()


def node(role, model, *flags, **options):
    flags = "--dtype", "float32", "--threads", 1, *flags
    return Process(role, model, *flags, imports=NODE_IMPORTS, **options)


def router(model, nodes, *flags, **options):
    flags = *(f"--node={n.url}" for n in nodes), *flags
    return Process("router", model, *flags, imports=ROUTER_IMPORTS, **options)


def wait_linked(front, count):
    front.wait_ready()
    eventually(lambda: len(front.cluster()["nodes"]) == count, 180)


@contextmanager
def serve(model, *flags, **options):
    """`batonkv serve` in float32, ready."""
    with Process("serve", model, "--dtype", "float32", *flags, **options) as process:
        yield process.wait_ready()


@contextmanager
def fleet(model, *node_flags, router_flags=()):
    """A router and one node for each of `node_flags`, a role and its flags. Yields all, linked."""
    with ExitStack() as stack:
        nodes = [stack.enter_context(node(role, model, *flags)) for role, *flags in node_flags]
        front = stack.enter_context(router(model, nodes, *router_flags))
        for process in nodes:
            process.wait_ready()
        wait_linked(front, len(nodes))
        yield front, *nodes
