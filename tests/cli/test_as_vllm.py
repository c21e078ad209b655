"""The commands of the image that stands in for vLLM's, run as a manifest runs them."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from batonkv.bench.processes import free_port, samples
from batonkv.cli.main import main_as_vllm
from batonkv.cli.supervisor import launcher
from support.fleet import Server, eventually, http
from support.k8s.hub import MODEL, TOKEN, Hub

FILES = Path(__file__).parents[2] / "docker/as_vllm"


def image_environment(**more):
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env["PATH"] = f"{FILES / 'bin'}:{Path(sys.executable).parent}:{env['PATH']}"
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(FILES), env.get("PYTHONPATH")]))
    return env | {"HF_HUB_CACHE": "", "no_proxy": "*"} | more


@contextmanager
def container(line, **env):
    with subprocess.Popen(["/bin/sh", "-c", f"exec {line}"], env=image_environment(**env)) as run:
        try:
            yield run
        finally:
            run.kill()


def is_healthy(server, timeout_s):
    try:
        return http.get(f"{server.url}/health", timeout=timeout_s).is_success
    except httpx.TransportError:
        return False


def test_a_manifests_command_probes_cache_and_scrapes_work(tiny_model, tmp_path):
    port = free_port()
    server = Server(f"http://127.0.0.1:{port}")
    line = (
        f"vllm serve {MODEL} --host 127.0.0.1 --port {port} --served-model-name test-model -dp 2 "
        "--trust-remote-code --enable-chunked-prefill --max_num_batched_tokens 1K --dtype float "
        "--enable-auto-tool-choice --tool-call-parser hermes --disable-log-requests"
    )
    with Hub(main=tiny_model) as hub:
        hub.weights_flow.clear()
        env = {"HF_ENDPOINT": hub.url, "HUGGING_FACE_HUB_TOKEN": TOKEN, "HF_HOME": str(tmp_path)}
        with container(line, **env) as process:
            eventually(hub.weight_downloads, 180)
            assert not is_healthy(server, 2)
            hub.weights_flow.set()
            eventually(lambda: is_healthy(server, 5), 180)
            assert server.is_ready()
            assert server.complete([5, 6, 7], 4).is_success
            eventually(lambda: server.metric("vllm:generation_tokens_total") == 4)
            page = http.get(f"{server.url}/metrics").text
            process.terminate()
            assert process.wait() == 0
    for engine in "01":
        assert samples(page, "vllm:num_requests_waiting", {"engine": engine}) == [0]
    assert samples(page, "vllm:time_to_first_token_seconds_count", {}) == [1]
    described = [row.split()[2] for row in page.splitlines() if row.startswith("# TYPE")]
    assert len(described) == len(set(described))  # or Prometheus drops the page
    assert list(tmp_path.glob("hub/models--*/snapshots/*/model.safetensors"))


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("python3 -m vllm.entrypoints.openai.api_server --model /nowhere", "/nowhere does not"),
        ("vllm bench serve", "only `vllm serve`"),
    ],
)
def test_the_older_module_serves_and_other_commands_are_refused(tmp_path, line, said):
    command = f"{line} --host 127.0.0.1 --port 0".split()
    done = subprocess.run(
        command, env=image_environment(), cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 2 and said in done.stderr


def test_it_listens_on_every_address_unless_told_otherwise(tmp_path, monkeypatch):
    hosts = []
    monkeypatch.setattr(launcher, "launch", lambda *given, **_: hosts.append(given[1].host))
    (config := tmp_path / "config.yaml").write_text("host: '::1'")
    for flags in [], ["--host", "127.0.0.1"], ["--config", str(config)]:
        with pytest.raises(SystemExit):
            main_as_vllm(["serve", "m", *flags])
    assert hosts == ["0.0.0.0", "127.0.0.1", "::1"]
