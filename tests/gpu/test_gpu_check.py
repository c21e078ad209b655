"""The programs behind `make gpu-kit` and `make gpu-check`."""

import importlib
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import psutil
import pytest

from support.fleet import eventually

HERE = Path(__file__).parent
NEED_NO_GPU = {"test_compiling", "test_fake_gpu", "test_gpu_check", "test_gpu_sizing"}


@pytest.fixture
def check(monkeypatch):
    monkeypatch.syspath_prepend(HERE)
    return importlib.import_module("check")


def test_every_file_of_tests_has_one_stage(check):
    staged = [HERE.parent / f"{file}.py" for files in check.STAGES.values() for file in files]
    assert all(path.exists() for path in staged) and len(set(staged)) == len(staged)
    assert {path.stem for path in {*HERE.glob("test_*.py")} - {*staged}} == NEED_NO_GPU


def test_a_python_without_batonkv_finds_the_checkout_and_its_release(check, tmp_path, monkeypatch):
    monkeypatch.setattr(check, "SITE", tmp_path / "site")
    monkeypatch.setattr(check, "KIT", tmp_path / "no kit")
    check.install()
    code = "import batonkv, importlib.metadata as m; print(*batonkv.__path__, m.version('batonkv'))"
    command, env = [sys.executable, "-SPc", code], os.environ | {"PYTHONPATH": str(check.SITE)}
    said = subprocess.check_output(command, env=env, text=True)
    assert said == f"{check.ROOT} {check.PROJECT['version']}\n"


def test_a_stage_that_fails_or_hangs_leaves_its_log_and_skips_no_other(
    check, tmp_path, monkeypatch
):
    scripts = {
        "fails": "echo wrong; exit 1",
        "hangs": "sleep 600 & echo $!; exec sleep 600",
        "passes": f"cat '{tmp_path}/summary.json'",
    }
    monkeypatch.setattr(check, "command_of", lambda stage, out: ["sh", "-c", scripts[stage]])
    assert not check.run_stages(["fails"], tmp_path, 60, os.environ, {"gpus": []})
    assert not check.run_stages(["hangs", "passes"], tmp_path, 2, os.environ, {"gpus": []})

    def outcomes(name):
        return [
            each["outcome"] for each in json.loads((tmp_path / name).read_text())["stages"].values()
        ]

    assert outcomes("passes.log") == ["failed", "timed out"]
    assert outcomes("summary.json") == ["failed", "timed out", "passed"]
    assert (tmp_path / "fails.log").read_text() == "wrong\n"
    left = int((tmp_path / "hangs.log").read_text())
    eventually(lambda: all(p.pid != left or p.status() == "zombie" for p in psutil.process_iter()))


@pytest.mark.parametrize(("gpus", "outcome"), [(0, "passed"), (1, "skipped"), (2, "passed")])
def test_with_one_gpu_the_stage_for_several_says_that_it_was_skipped(
    check, tmp_path, monkeypatch, capsys, gpus, outcome
):
    monkeypatch.setattr(check, "command_of", lambda stage, out: ["true"])
    assert check.run_stages(["ranks", "engine"], tmp_path, 60, os.environ, {"gpus": ["H"] * gpus})
    results = json.loads((tmp_path / "summary.json").read_text())["stages"]
    assert [each["outcome"] for each in results.values()] == [outcome, "passed"]
    assert ("skipped, because it needs two GPUs" in capsys.readouterr().out) == (gpus == 1)


def test_nixl_keeps_what_ucx_needs_and_no_more(check, tmp_path):
    kept = {
        "nixl_cu13/_api.py": "",
        "nixl_cu13/_bindings.cpython-312-x86_64-linux-gnu.so": "libnixl.so",
        ".nixl_cu13.mesonpy.libs/libnixl.so": "libabsl-1a.so.2508.0.0",
        ".nixl_cu13.mesonpy.libs/plugins/libplugin_UCX.so": "",
        "nixl_cu13.libs/libabsl-1a.so.2508.0.0": "",
        "nixl_cu13.libs/ucx/libuct_cuda.so.0": "",
    }
    spare = {
        ".nixl_cu13.mesonpy.libs/plugins/libplugin_OBJ.so": "libaws-2b.so.1",
        "nixl_cu13.libs/libaws-2b.so.1": "",
        "nixl_ep_cu13/ep.cpython-312-x86_64-linux-gnu.so": "",
    }
    record = "nixl_cu13-1.dist-info/RECORD"
    with zipfile.ZipFile(tmp_path / "whole", "w") as whole:
        for name, data in (
            kept | spare | {record: "".join(f"{n},,\n" for n in kept | spare)}
        ).items():
            whole.writestr(name, data)
    sys.modules["kit"].cut_down_to_ucx(tmp_path / "whole", tmp_path / "cut")
    with zipfile.ZipFile(tmp_path / "cut") as cut:
        assert cut.namelist() == [*kept, record]
        assert cut.read(record).decode().split() == [f"{name},," for name in kept]
