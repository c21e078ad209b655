"""The programs behind `make gpu-kit` and `make gpu-check`."""

import importlib
import json
import os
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
