"""The committed tree, installed as a user would, and run from outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.fleet import serve
from support.programs import program, unavailable

ROOT = Path(__file__).parents[1]


def install(target, **environment):
    if not (ROOT / ".git").exists():
        unavailable("this is not a git checkout")
    program("git")
    command = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-cache-dir", "--quiet"]
    command += ["--target", target, f"git+{ROOT.as_uri()}"]
    subprocess.run(command, env=os.environ | environment, check=True)
    return {"PYTHONPATH": str(target)}


@pytest.mark.timeout(600)
@pytest.mark.parametrize("compiler", [pytest.param(True, marks=pytest.mark.real), False])
def test_an_installed_copy_answers_a_chat(tiny_model, tmp_path, monkeypatch, compiler):
    monkeypatch.chdir(tmp_path)
    site = tmp_path / "site"
    environment = install(site, **({} if compiler else {"CC": "false", "CXX": "false"}))
    with serve(tiny_model, "--prefill=1", "--decode=1", env=environment) as server:
        chat = {
            "messages": [{"role": "user", "content": "Hi"}],
            "max_tokens": 5,
            "ignore_eos": True,
        }
        assert server.post("/v1/chat/completions", **chat).json()["usage"]["completion_tokens"] == 5
        for node in server.cluster()["nodes"]:
            assert node["kernels"].startswith("cpu-" if compiler else "reference")
            assert (str(site) in str(server.child_at(node["url"]).memory_maps())) == compiler
        assert ("slow reference" in server.log()) != compiler
