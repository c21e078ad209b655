import os
import subprocess
import sys
from pathlib import Path

HANGING = """
import asyncio, pytest, uvloop

@pytest.mark.timeout(0.2)
def test_that_hangs():
    uvloop.run(asyncio.Event().wait())

def test_after_it():
    pass
"""


def test_a_test_that_hangs_under_uvloop_fails_and_the_next_one_runs(tmp_path):
    (tmp_path / "test_hanging.py").write_text(HANGING)
    own = {"PYTHONPATH": str(Path(__file__).parent), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = sys.executable, "-m", "pytest", "-p", "pytest_timeout", "-p", "support.timeouts"
    said = subprocess.run(
        command, cwd=tmp_path, env=os.environ | own, capture_output=True, text=True, timeout=120
    ).stdout
    assert "Timeout" in said and "1 failed, 1 passed" in said
