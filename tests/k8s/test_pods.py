"""What a container does to a process, without Kubernetes."""

import logging
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from batonkv.checkpoint.checkpoint import Checkpoint
from batonkv.common import machine
from batonkv.engine.engine import load_engine
from batonkv.engine.settings import EngineSettings
from support.fleet import Server, http, node, router, token_ids, wait_linked
from support.k8s.hub import MODEL, TOKEN, Hub
from support.models import assert_greedy, ids

ROOT = Path(__file__).resolve().parents[2]
SECRET = {"BATONKV_CLUSTER_SECRET": "shared"}
NODE_FLAGS = "--host=0.0.0.0", "--kernels=reference"

# Once the file exists, the next matrix product fails or never returns.
FAULT = """
import os, threading, torch
product = torch.nn.functional.linear
def linear(*arguments):
    if os.path.exists({trigger!r}):
        {fault}
    return product(*arguments)
torch.nn.functional.linear = linear
"""


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "200000 100000", "memory.max": 2**31},
        {
            "cpu/cpu.cfs_quota_us": 200000,
            "cpu/cpu.cfs_period_us": 100000,
            "memory/memory.limit_in_bytes": 2**31,
        },
    ],
    ids=["cgroup v2", "cgroup v1"],
)
def test_threads_and_pool_follow_the_cgroup_and_are_logged(
    files, tiny_model, tmp_path, monkeypatch, caplog
):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(96)))
    for reader in (machine.usable_cores, machine.usable_memory_bytes):
        monkeypatch.setattr(reader, "__defaults__", (tmp_path,))
    caplog.set_level(logging.INFO, "batonkv")
    engine = load_engine(Checkpoint.open(tiny_model), EngineSettings(device="cpu"))
    assert 2**29 < engine.pool.nbytes < 2**30
    assert "2 threads" in caplog.text and f"{engine.limits.num_blocks} blocks" in caplog.text


@pytest.fixture(scope="module")
def prefill(tiny_model):
    with node("prefill", tiny_model, *NODE_FLAGS, env=SECRET) as process:
        yield process


@pytest.fixture(
    scope="module",
    params=["raise RuntimeError('lost')", "threading.Event().wait()"],
    ids=["dies", "hangs"],
)
def fleet(request, tiny_model, tmp_path_factory, prefill):
    """Nodes on the wildcard address, and a router whose model is on a hub. The last test that
    takes this breaks the decode node."""
    folder = tmp_path_factory.mktemp("fleet")
    trigger = folder / "trigger"
    fault = FAULT.format(trigger=str(trigger), fault=request.param)
    (folder / "sitecustomize.py").write_text(fault)
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    flags = *NODE_FLAGS, "--step-timeout=3"
    with (
        node("decode", tiny_model, *flags, env=SECRET | {"PYTHONPATH": path}) as decode,
        Hub(main=tiny_model) as hub,
    ):
        pods = [Server(f"http://127.0.0.{n}:{p.port}") for n, p in enumerate((prefill, decode), 2)]
        env = SECRET | {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN, "HF_HOME": str(folder)}
        env |= {"HF_HUB_CACHE": str(folder), "HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"}
        with router(MODEL, pods, "--disaggregate=always", "--node-timeout=60", env=env) as front:
            wait_linked(front, 2)
            yield SimpleNamespace(front=front, pods=pods, decode=decode, hub=hub, trigger=trigger)


def test_a_router_downloads_no_weights(fleet):
    assert any(path.endswith("tokenizer.json") for _, path in fleet.hub.requests)
    assert not fleet.hub.weight_downloads()


def test_nodes_on_the_wildcard_address_are_known_by_their_pods_address(fleet):
    prefill, decode = fleet.pods
    reply = fleet.front.complete(ids(50))
    assert reply.headers["x-batonkv-prefill-node"] == prefill.url
    assert reply.headers["x-batonkv-decode-node"] == decode.url
    assert decode.prompt_tokens("fetched") == 49
    assert "0.0.0.0" not in str(fleet.front.cluster())
    assert http.get(f"{decode.url}/internal/v1/info").status_code == 401


def test_liveness_fails_when_the_engine_dies_or_hangs_and_requests_go_on(fleet, tiny_model):
    assert http.get(f"{fleet.decode.url}/health").is_success
    fleet.trigger.touch()
    prompt = ids(40, seed=1)
    assert_greedy(tiny_model, prompt, token_ids(fleet.front.complete(prompt)))
    assert fleet.front.metric("batonkv_resumes_total") == 1
    assert fleet.decode.process.wait() == 1
    with pytest.raises(httpx.ConnectError):
        http.get(f"{fleet.decode.url}/health")


def test_a_node_without_the_secret_does_not_serve_beyond_loopback(tiny_model):
    with node("decode", tiny_model, "--host=0.0.0.0", env=dict.fromkeys(SECRET, "")) as refused:
        assert refused.process.wait() == 2
        assert "set BATONKV_CLUSTER_SECRET" in refused.log()


def test_the_router_images_requirements_lack_only_torch():
    def requirements(*arguments):
        command = [sys.executable, "docker/requirements.py", "redis", "kubernetes", *arguments]
        return set(subprocess.check_output(command, cwd=ROOT, text=True).splitlines())

    everything = requirements()
    (left_out,) = everything - requirements("--without", "torch")
    assert left_out.startswith("torch>") and any(r.startswith("kubernetes") for r in everything)
