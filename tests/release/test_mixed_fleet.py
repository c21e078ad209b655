"""An earlier release's real processes in one fleet with today's, as during an upgrade."""

import json
import re
import signal
import subprocess
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest

import batonkv
from support.families import save_family
from support.fleet import (
    Process,
    Server,
    eventually,
    free_port,
    node,
    router,
    token_ids,
    wait_linked,
)
from support.models import assert_greedy, assert_sampled, ids, save_tiny_model
from support.programs import program
from support.release.checkpoints import save_adapter
from support.release.records import RELEASES, read

ROOT = Path(__file__).parents[2]
TOKENS = 250
PATIENT = 600  # seconds: the test holds a node still while another starts
KINDS = [
    {"n": 2, "temperature": 1, "seed": 2**63 + 1, "top_k": 20, "top_p": 0.9, "min_p": 0.01},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "logit_bias": {"9": 3}, "logprobs": 2},
    {"structured_outputs": {"regex": "[a-f]{3}-[0-9]{9}"}, "ignore_eos": False},
    {"use_beam_search": True, "n": 2},
    {"model": "tuned"},
]
# Python runs this as it starts, so that a process can be asked which files it has loaded.
WITNESS = """
import json, signal, sys

def report(*_):
    modules = [m for name, m in list(sys.modules.items()) if name.startswith("batonkv")]
    print("loaded", json.dumps([m.__file__ for m in modules if m.__file__]), flush=True)

signal.signal(signal.SIGUSR2, report)
"""


@dataclass
class Installation:
    site: Path

    def __post_init__(self):
        (self.site / "sitecustomize.py").write_text(WITNESS)
        self.env = {"PYTHONPATH": str(self.site), "BATONKV_CLUSTER_SECRET": "shared"}

    def assert_runs(self, process):
        process.process.send_signal(signal.SIGUSR2)
        # Only with its newline: so long a line reaches the file a page at a time.
        [line] = eventually(lambda: re.findall(r"(?m)^loaded (\[.*)\n", process.log()))
        files = list(map(Path, json.loads(line)))
        assert len(files) > 20 and all(file.is_relative_to(self.site) for file in files)


@pytest.fixture(scope="module", params=RELEASES)
def released(request, tmp_path_factory):
    """The root of the tree is the package, and the reference kernels need no build."""
    commit, site = read(request.param, "source")["commit"], tmp_path_factory.mktemp("released")
    command = [program("git"), "-C", ROOT, "archive", "--prefix=batonkv/", commit]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy lacks the history that has release {request.param}, {commit}")
    subprocess.run(["tar", "-x", "-C", site], input=archive.stdout, check=True)
    return Installation(site)


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    site = tmp_path_factory.mktemp("today")
    (site / "batonkv").symlink_to(Path(batonkv.__file__).parent)
    return Installation(site)


@pytest.fixture(scope="module")
def slow_model(tmp_path_factory):
    """Deep enough for a fault to land in the middle of a stream."""
    return save_tiny_model(tmp_path_factory.mktemp("slow"), num_hidden_layers=10)


def hand_off_each_kind(front, prefill, decode, salt):
    replies = []
    for seed, options in enumerate(KINDS):
        before = decode.prompt_tokens("fetched"), decode.prompt_tokens("computed")
        reply = front.complete(ids(100, seed), cache_salt=salt, **options)
        assert reply.headers["x-batonkv-prefill-node"] == prefill.url
        assert reply.headers["x-batonkv-decode-node"] == decode.url
        assert decode.prompt_tokens("fetched") - before[0] >= 96
        assert decode.prompt_tokens("computed") - before[1] <= 4
        replies.append([choice["token_ids"] for choice in reply.json()["choices"]])
    return replies


@pytest.mark.timeout(PATIENT)
@pytest.mark.parametrize("direction", ["upgrade", "rollback"])
def test_two_releases_hand_off_and_fail_over(released, today, slow_model, tmp_path, direction):
    """The router has changed release first. Then a decode node does, and then that one dies."""
    before, after = (released, today) if direction == "upgrade" else (today, released)
    adapter = f"--lora-modules=tuned={save_adapter(tmp_path / 'adapter', 'plain')}"
    flags = "--kernels=reference", "--num-blocks=256", f"--step-timeout={PATIENT}", adapter
    prompt, port = ids(200, seed=9), free_port()

    with ExitStack() as stack:
        prefill = stack.enter_context(node("prefill", slow_model, *flags, env=before.env))
        leaving = stack.enter_context(node("decode", slow_model, *flags, env=before.env))
        nodes = prefill, leaving, Server(f"http://127.0.0.1:{port}")
        routing = "--disaggregate=always", f"--node-timeout={PATIENT}", adapter
        front = stack.enter_context(router(slow_model, nodes, *routing, env=after.env))

        def stream(salt):
            opened = front.stream(prompt, TOKENS, temperature=1, seed=5, cache_salt=salt)
            return stack.enter_context(opened)

        before.assert_runs(prefill.wait_ready())
        before.assert_runs(leaving.wait_ready())
        wait_linked(front, 2)
        after.assert_runs(front)
        within_a_release = hand_off_each_kind(front, prefill, leaving, "within")
        undisturbed = stream("undisturbed").read().tokens[0]
        assert len(undisturbed) == TOKENS
        if direction == "upgrade":  # the released node would drop the field, and say the word
            refusal = front.post("/v1/completions", prompt="a", bad_words=["a"])
            assert refusal.json()["error"]["param"] == "bad_words"
        assert_sampled(slow_model, prompt, undisturbed, 5)

        drained = stream("drained").read(33)
        leaving.process.send_signal(signal.SIGSTOP)
        joining = stack.enter_context(node("decode", slow_model, *flags, port=port, env=after.env))
        after.assert_runs(joining.wait_ready())
        wait_linked(front, 3)
        leaving.process.terminate()
        leaving.process.send_signal(signal.SIGCONT)
        assert drained.read().tokens[0] == undisturbed
        assert front.metric("batonkv_resumes_total", cause="drained") == 1
        moved = joining.metric("batonkv_kv_transfer_blocks_total", direction="received")
        assert moved >= (len(prompt) + 32) // 16  # the output's blocks too
        assert joining.prompt_tokens("computed") <= 16
        assert leaving.process.wait() == 0

        assert hand_off_each_kind(front, prefill, joining, "across") == within_a_release

        killed = stream("killed").read(3)
        joining.kill()
        assert killed.read().tokens[0] == undisturbed
        assert front.metric("batonkv_resumes_total", cause="died") == 1


@pytest.mark.real
@pytest.mark.timeout(PATIENT)
def test_a_released_node_serves_only_its_own_of_two_models(released, today, tmp_path):
    first, second = (save_tiny_model(tmp_path / str(seed), seed=seed) for seed in (1, 2))
    with (
        node("node", second, "--kernels=reference", names=(), env=released.env) as old,
        Process(
            "router", first, second, f"--node={old.url}", "--node-wait=0", names=(), env=today.env
        ) as front,
    ):
        released.assert_runs(old.wait_ready())
        reply = front.wait_ready().complete(ids(40), model=str(second))
        assert_greedy(second, ids(40), token_ids(reply))
        assert front.post("/v1/completions", model=str(first), prompt="a").status_code == 503


@pytest.mark.real
@pytest.mark.timeout(PATIENT)
def test_a_model_with_windows_goes_on_in_a_node_that_frees_them(released, today, tmp_path):
    model, prompt = save_family(tmp_path / "model", "gemma3", num_hidden_layers=10), ids(200)
    flags = "--kernels=reference", "--num-blocks=64", f"--step-timeout={PATIENT}"
    port = free_port()

    with ExitStack() as stack:
        old = stack.enter_context(node("decode", model, *flags, env=released.env))
        nodes = old, Server(f"http://127.0.0.1:{port}")
        routing = f"--node-timeout={PATIENT}"
        front = stack.enter_context(router(model, nodes, routing, env=released.env))
        released.assert_runs(old.wait_ready())
        wait_linked(front, 1)
        stream = stack.enter_context(front.stream(prompt, TOKENS, temperature=1, seed=5)).read(9)
        old.process.send_signal(signal.SIGSTOP)
        new = stack.enter_context(node("decode", model, *flags, port=port, env=today.env))
        new.wait_ready()
        wait_linked(front, 2)
        old.process.terminate()
        old.process.send_signal(signal.SIGCONT)
        assert_sampled(model, prompt, stream.read().tokens[0], 5)
        assert new.prompt_tokens("computed") >= len(prompt) and not new.prompt_tokens("fetched")
        assert old.process.wait() == 0
