"""`batonkv plan`."""

import json
import os
import subprocess
import sys

import pytest
from safetensors import safe_open

from batonkv.bench.plan import weight_bytes
from batonkv.checkpoint.checkpoint import Checkpoint
from batonkv.cli.main import main
from support.k8s.hub import MODEL, TOKEN, Hub

QWEN_72B = {
    "architectures": ["Qwen2ForCausalLM"],
    "vocab_size": 152064,
    "hidden_size": 8192,
    "intermediate_size": 29568,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "torch_dtype": "bfloat16",
}


@pytest.fixture
def plan(tmp_path, monkeypatch, capsys):
    """Gives the printed rows by name, or the error line."""

    def run(*flags, **overrides):
        (tmp_path / "config.json").write_text(json.dumps(QWEN_72B | overrides))
        monkeypatch.setattr(sys, "argv", ["batonkv", "plan", str(tmp_path), *flags])
        with pytest.raises(SystemExit) as ended:
            main()
        out, error = capsys.readouterr()
        return error if ended.value.code else {s[:26].strip(): s[26:] for s in out.splitlines()}

    return run


def test_a_72b_model_is_sized_with_the_defaults(plan):
    rows = plan()
    assert rows["KV a token"] == "327,680 bytes"
    assert rows["Weights"] == "135.4 GiB in bfloat16"  # 72.7 billion parameters
    assert (rows["Tensor-parallel size"], rows["Decode nodes"]) == ("4", "1")
    # 4 * (0.9 * 79 - 4) - 135.4 = 133 GiB, and 8,192 tokens take 2.5 GiB.
    assert rows["Requests that fit a node"] == "53 (53 at size 4, 160 at size 8)"
    assert rows["Hand-off of a request"] == "2.50 GiB, 215 ms at 100 Gbit/s"


@pytest.mark.parametrize(
    ("flags", "size", "nodes"),
    [
        (["--gpu=H200"], 2, 1),
        (["--gpu=139"], 2, 1),
        (["--concurrency=53"], 4, 1),
        (["--concurrency=54"], 8, 1),
        (["--context=32768", "--concurrency=100"], 8, 3),
        (["--dtype=float32"], 8, 1),
    ],
)
def test_the_size_follows_the_gpu_and_the_load(plan, flags, size, nodes):
    rows = plan(*flags)
    assert (rows["Tensor-parallel size"], rows["Decode nodes"]) == (str(size), str(nodes))


def test_heads_decide_which_sizes_there_are_and_what_a_hand_off_carries(plan):
    uneven = plan("--concurrency=999", num_attention_heads=28, num_key_value_heads=4, head_dim=128)
    assert uneven["Tensor-parallel size"] == "4"
    # Two KV heads on eight GPUs are stored, and shipped, four times.
    repeated = plan("--concurrency=999", "--link-gbps=25", num_key_value_heads=2)
    assert repeated["KV a token"] == "81,920 bytes"
    assert repeated["Hand-off of a request"] == "2.50 GiB, 859 ms at 25 Gbit/s"


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--gpu=l4", "do not fit in 8 GPUs of 22 GiB"),
        ("--gpu=tpu", "none of l4"),
        ("--gpu=nan", "none of l4"),
        ("--context=40000", "past the model's 32768"),
        ("--concurrency=0", "--concurrency"),
        ("--link-gbps=nan", "--link-gbps"),
    ],
)
def test_what_cannot_be_planned_gets_one_line(plan, flag, cause):
    (line,) = plan(flag).splitlines()
    assert cause in line


def test_the_weights_are_those_of_a_real_checkpoint(tiny_model):
    with safe_open(tiny_model / "model.safetensors", "pt") as stored:
        tensors = [stored.get_tensor(name) for name in stored.keys()]  # noqa: SIM118
    matrices = sum(tensor.nbytes for tensor in tensors if tensor.ndim == 2)
    assert weight_bytes(Checkpoint.open(tiny_model).config, "float32") == matrices


def test_only_the_config_is_downloaded(tiny_model, tmp_path):
    with Hub(main=tiny_model) as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN, "HF_HOME": str(tmp_path)}
        env["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
        command = [sys.executable, "-P", "-m", "batonkv.cli", "plan", MODEL]
        result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert "256 bytes" in result.stdout, result.stderr
    assert {os.path.basename(p) for _, p in hub.requests if "/resolve/" in p} == {"config.json"}
