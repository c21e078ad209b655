import json
import subprocess
import sys

import pytest

from support.programs import program


@pytest.mark.real  # tests/fleet has each of its faults on real processes
def test_a_short_soak_loses_nothing(tiny_model, tmp_path):
    command = [sys.executable, "-P", "-m", "batonkv.bench.soak", tiny_model, "--seconds=25"]
    command += ["--max-tokens=400", "--redis-server", program("redis-server"), "--logs", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout, result.stderr
    report = json.loads(result.stdout)
    assert (report["failed"], report["wrong"], report["leaked_blocks"]) == ([], 0, 0)
    assert report["faults"]["kill"] and report["resumes"] and report["background_responses"]
