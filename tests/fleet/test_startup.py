"""Starting and stopping, as someone at a terminal would."""

import re
import resource
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest

from support.fleet import Process, eventually, free_port, http, node, router, wait_linked
from support.models import ids, save_tiny_model


def error_of(*arguments):
    command = [sys.executable, "-P", "-m", "batonkv.cli", *map(str, arguments)]
    port = [] if "--port" in arguments else ["--port", str(free_port())]
    result = subprocess.run(command + port, capture_output=True, text=True, timeout=120)
    assert result.returncode == 2, result.stderr
    [line] = result.stderr.splitlines()
    assert line.startswith("error: ")
    return line


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["serve", "--no-such-flag"], "--no-such-flag"),
        (["serve", "--dtype", "int8"], "--dtype"),
        (["serve", "--block_size", "0"], "--block-size"),
        (["serve", "--host-cache-gib", "nan"], "--host-cache-gib"),
        (["serve", "--max-model-len", "99999"], "--max-model-len 99999 is past the model's 2048"),
        (["router"], "--node"),
        (["router", "--node", "127.0.0.1:80"], "http://HOST:PORT"),
        (["router", "--node", "http://127.0.0.256:80"], "http://HOST:PORT"),
        (["router", "--node", "http://me:secret@127.0.0.1:80"], "no password"),
        (["serve", "--api-key", ""], "blank"),
        (["decode", "--redis-url", "nonsense"], "--redis-url"),
        (["decode", "--host", "0.0.0.0"], "BATONKV_CLUSTER_SECRET"),
    ],
)
def test_a_bad_flag_is_one_line(tiny_model, arguments, named):
    assert named in error_of(*arguments, tiny_model)


def test_a_plain_node_loads_no_large_library_that_it_has_no_use_for(tiny_model):
    with Process("node", tiny_model, env={"PYTHONPROFILEIMPORTTIME": "1"}) as plain:
        loaded = re.findall(r"^import time:.*\| +(\S+)$", plain.wait_ready().log(), re.MULTILINE)
    assert "torch" in loaded
    unwanted = (
        *("transformers", "huggingface_hub", "torch._dynamo", "torch._inductor", "sympy"),
        *("triton", "nixl", "PIL", "fastapi", "httpx", "aiohttp", "redis", "opentelemetry"),
    )
    assert not [name for name in loaded if name.startswith(unwanted)]


def test_a_router_says_which_node_it_cannot_reach(tiny_model):
    url = f"http://127.0.0.1:{free_port()}"
    with Process("router", tiny_model, "--node", url) as front:
        eventually(lambda: f"cannot reach {url}" in front.log(), 180)


def test_a_server_may_open_as_many_sockets_as_the_system_allows(tiny_model):
    files = resource.RLIMIT_NOFILE
    _, most = own = resource.getrlimit(files)
    with ExitStack() as stack:
        stack.callback(resource.setrlimit, files, own)
        resource.setrlimit(files, (1000, most))
        front = stack.enter_context(Process("router", tiny_model, "--node=http://127.0.0.1:1"))
        eventually(lambda: resource.prlimit(front.process.pid, files) == (most, most))


def test_ctrl_c_stops_a_router_that_waits_for_the_hub(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as hub:
        hub.settimeout(180)
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "HF_HOME": str(tmp_path)}
        env |= {"HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"}
        front = Process("router", "some/model", f"--node={env['HF_ENDPOINT']}", env=env)
        with front, hub.accept()[0]:
            front.process.send_signal(signal.SIGINT)
            assert front.process.wait(60) == 0


def test_a_bad_end_token_is_blamed_on_the_file_that_has_it(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"eos_token_id": "2"}')
    assert "generation_config.json: eos_token_id" in error_of("serve", folder)


def test_a_missing_or_empty_folder_is_one_line(tmp_path):
    assert "does not exist" in error_of("serve", "~no-such-user/model")
    assert "does not exist" in error_of("serve", tmp_path / "nothing")
    assert "config.json" in error_of("serve", tmp_path)


def test_a_fault_that_every_node_finds_is_still_one_line(tiny_model, tmp_path):
    weights = shutil.copytree(tiny_model, tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert str(weights) in error_of("serve", weights.parent, "--prefill", 1)


@pytest.mark.parametrize("command", ["serve", "prefill"])
def test_a_busy_port_is_one_line(tiny_model, command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: Address already in use" in error_of(
            command, tiny_model, "--port", port
        )


def is_gone(child):
    try:
        return child.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("number", "ready"),
    [
        (signal.SIGINT, True),
        (signal.SIGKILL, True),
        (signal.SIGTERM, False),
        (signal.SIGKILL, False),
    ],
)
def test_no_child_outlives_the_launcher(tiny_model, number, ready):
    with Process("serve", tiny_model) as launcher:
        children = eventually(lambda: len(found := launcher.children()) == 2 and found)
        if ready:
            launcher.wait_ready()
        launcher.process.send_signal(number)
        assert launcher.process.wait() == (-number if number == signal.SIGKILL else 0)
        eventually(lambda: all(map(is_gone, children)))
        assert "Traceback" not in launcher.log()


def test_the_sample_chat_shows_the_blocks_moved_and_a_curl_line_that_works(tiny_model):
    flags = "--prefill=1", "--disaggregate=always", "--sample-chat", "--max-model-len=100"
    with Process("serve", tiny_model, *flags, "--api-key=hush-hush") as server:
        server.wait_ready()
        curl = eventually(lambda: [x for x in server.log().splitlines() if x.startswith("curl ")])
        assert "5 KV blocks" in server.log()
        assert re.search(
            r"\n\n[\d:]+ INFO \[router:\d+\] request ", server.log()
        )  # after the reply
        reply = subprocess.check_output(f"BATONKV_API_KEY=hush-hush; {curl[0]} -s", shell=True)
        assert b'"chat.completion"' in reply
        assert "hush-hush" not in server.log()
        assert not any("hush-hush" in " ".join(child.cmdline()) for child in server.children())
        assert "libtorch" not in str(server.child_at(server.url).memory_maps())


def test_nodes_that_differ_are_never_paired_and_the_log_says_how(tiny_model, tmp_path):
    other_weights = save_tiny_model(tmp_path, seed=1)
    secret = {"env": {"BATONKV_CLUSTER_SECRET": "another"}}
    with ExitStack() as stack:
        decode, *others = (
            stack.enter_context(process)
            for process in (
                node("decode", tiny_model),
                node("prefill", tiny_model, "--dtype=bfloat16", "--block-size=8"),
                node("prefill", other_weights),
                node("prefill", tiny_model, **secret),
            )
        )
        front = stack.enter_context(router(tiny_model, [decode, *others], "--disaggregate=always"))
        wait_linked(front, 3)
        assert "x-batonkv-prefill-node" not in front.complete(ids(100)).headers
        eventually(lambda: "BATONKV_CLUSTER_SECRET differs" in front.log())
        assert all(f"{part} (" in front.log() for part in ("dtype", "block_size", "weights"))
        assert http.get(f"{others[2].url}/internal/v1/info").status_code == 401
