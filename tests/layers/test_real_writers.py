"""Checkpoints packed by AutoAWQ, AutoGPTQ and Model Optimizer themselves."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from batonkv.checkpoint.checkpoint import Checkpoint
from batonkv.kernels.choice import choose_backend
from support.clients import _install
from support.models import ids, reference_logprobs, save_tiny_model
from support.nodes import built_model
from support.programs import TOOLS
from support.ranks import CPU, logprobs_of

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]

# Without what they depend on, which would replace torch and transformers.
PACKAGES = {
    "autoawq": ["autoawq==0.2.9"],
    "autogptq": ["auto-gptq==0.7.1"],
    "modelopt": [
        *("nvidia-modelopt==0.49.0", "nvidia-ml-py==13.620.70", "omegaconf==2.4.0"),
        *("pulp==3.3.2", "scipy==1.17.1"),
    ],
}


@pytest.mark.parametrize(
    ("library", "setting"),
    [
        ("autoawq", "32"),
        ("autogptq", "4"),
        ("autogptq", "8"),
        ("modelopt", "FP8_DEFAULT_CFG"),
        ("modelopt", "NVFP4_DEFAULT_CFG"),
    ],
)
def test_what_a_library_packs_gives_the_logprobs_of_what_it_unpacks(tmp_path, library, setting):
    place = TOOLS / PACKAGES[library][0].replace("==", "-")
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    _install(place, [*pip, "--target", place, *PACKAGES[library]])
    plain = save_tiny_model(tmp_path / "plain", intermediate_size=128)
    path = os.pathsep.join([str(Path(__file__).parents[1]), str(place), *sys.path])
    command = [sys.executable, "-m", "support.writers", library, plain, tmp_path, setting]
    subprocess.run(
        command, check=True, env=os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
    )

    assert Checkpoint.open(tmp_path / "stored").quantization.schemes
    model = built_model(tmp_path / "stored", choose_backend("auto", CPU, 1), torch.float32, 64)
    expected = reference_logprobs(tmp_path / "twin", ids(1), [*ids(40)[1:], 0])
    torch.testing.assert_close(logprobs_of(model, ids(40)), expected, rtol=0, atol=1e-3)
