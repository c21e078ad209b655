"""What the configs of quantised checkpoints are read as, and which are refused."""

import subprocess
import sys

import pytest

from batonkv.checkpoint.checkpoint import Checkpoint
from batonkv.checkpoint.opening import ModelSettings
from batonkv.checkpoint.parallelism import Parallelism
from batonkv.common.errors import StartupError
from batonkv.engine.opening import open_for_engine
from batonkv.engine.settings import EngineSettings
from support.families import edited_copy
from support.models import save_tiny_model

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}


def compressed(weights, **keys):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    known = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    return known | {"config_groups": groups} | keys


def without_weights(model, folder, config):
    edited_copy(model, folder, quantization_config=config)
    (folder / "model.safetensors").unlink()
    return folder


def opened(folder, ranks=1, **settings):
    wanted = EngineSettings(load_format="dummy", **settings)
    return open_for_engine(str(folder), ModelSettings(), wanted, Parallelism(ranks))


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "quant_method 'bitsandbytes'"),
        ({"group_size": 64, "bits": 4}, "quant_method None"),
        ("awq", "must be an object"),
        (FP8 | {"fmt": "e5m2"}, "fmt 'e5m2'"),
        (FP8 | {"expert_dtype": "fp4"}, "expert_dtype 'fp4'"),
        (FP8 | {"weight_block_size": [128]}, "fp8: .*length 2"),
        (FP8 | {"weight_block_size": [8, 8]}, "groups of 8"),
        (AWQ | {"version": "GEMV"}, "version 'GEMV'"),
        (AWQ | {"modules_to_not_convert": "gate"}, "awq: .*array"),
        (GPTQ | {"bits": 3}, "3-bit integers"),
        (GPTQ | {"group_size": 0}, "groups of 0"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        (GPTQ | {"dynamic": {"+:.*mlp": {"bits": 2}}}, "2-bit integers"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "unterminated"),
        (NVFP4 | {"quant_algo": "W4A16_AWQ"}, "quant_algo 'W4A16_AWQ'"),
        (NVFP4 | {"group_size": 64}, "group_size 64"),
        (compressed({"num_bits": 3}), "3-bit int weights"),
        (compressed({"num_bits": 6, "type": "float"}), "6-bit float weights"),
        (compressed({"strategy": "attn_head"}), "strategy 'attn_head'"),
        (compressed({}, format="marlin-24"), "format 'marlin-24'"),
        (compressed({}, sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed({}, transform_config={"config_groups": {"u": {}}}), "transform_config"),
    ],
)
def test_a_scheme_that_we_lack_is_named_before_any_weights(tiny_model, tmp_path, config, named):
    with pytest.raises(StartupError, match=f"config.json: quantization_config: .*{named}"):
        Checkpoint.open(without_weights(tiny_model, tmp_path, config))


@pytest.mark.parametrize(
    ("config", "fitting", "others"),
    [
        (None, ["fp8", "int4"], ["awq", "compressed-tensors"]),
        (FP8, ["fp8"], ["int8", "modelopt"]),
        (AWQ, ["awq", "awq_marlin", "moe_wna16", "int4"], ["gptq", "fp8"]),
        (GPTQ | {"format": "gptq_v2"}, ["gptq", "gptq_marlin"], ["awq", "int8"]),
        (NVFP4, ["modelopt", "modelopt_fp4"], ["mxfp4", "fp8"]),
        (compressed({"type": "float"}), ["compressed-tensors", "fp8"], ["modelopt"]),
        ({"quant_method": "mxfp4"}, ["mxfp4"], ["int4"]),
    ],
)
def test_the_flag_may_name_what_the_checkpoint_is(tiny_model, tmp_path, config, fitting, others):
    folder = without_weights(tiny_model, tmp_path, config)
    for name in fitting:
        opened(folder, quantization=name)
    stored = config["quant_method"] if config else "not quantised"
    for name in others:
        with pytest.raises(StartupError, match=f"--quantization {name}: .* is {stored}"):
            opened(folder, quantization=name)


@pytest.mark.parametrize(
    "config",
    [
        FP8 | {"modules_to_not_convert": ["mlp.gate", "model.layers.1"]},
        NVFP4 | {"ignore": ["lm_head", "model.layers.1.*"]},
        GPTQ | {"dynamic": {r"-:.*\.1\.": {}}},
        compressed({}, ignore=["lm_head", r"re:model\.layers\.1\."]),
    ],
)
def test_the_layers_that_a_config_leaves_unquantised_are_known(tiny_model, tmp_path, config):
    expected = Checkpoint.open(without_weights(tiny_model, tmp_path, config)).quantization.expected
    left = "lm_head", "model.embed_tokens", "model.layers.0.mlp.gate", "model.layers.1.mlp.up_proj"
    assert not any(map(expected, left))
    assert expected("model.layers.0.mlp.gate_proj") and expected("model.layers.10.mlp.up_proj")


def test_ranks_that_cannot_split_its_groups_are_refused_before_any_weights(tiny_model, tmp_path):
    folder = without_weights(tiny_model, tmp_path / "dense", AWQ | {"group_size": 32})
    with pytest.raises(StartupError, match=r"size 2 cannot split 112 inputs of int4 in groups"):
        opened(folder, ranks=2)
    with pytest.raises(StartupError, match=r"size 2 cannot split 112 inputs of int8 in groups"):
        opened(tiny_model, ranks=2, quantization="int8")
    opened(tiny_model, ranks=2, quantization="fp8")

    experts = save_tiny_model(tmp_path / "experts", "mixtral", intermediate_size=256)
    folder = without_weights(experts, tmp_path / "reordered", GPTQ | {"desc_act": True})
    with pytest.raises(StartupError, match="experts whose inputs are reordered"):
        opened(folder, ranks=2)


def test_a_router_reads_it_without_torch(tiny_model, tmp_path):
    folder = without_weights(tiny_model, tmp_path, compressed({"num_bits": 4, "group_size": 32}))
    program = (
        "import sys, pathlib; from batonkv.checkpoint.checkpoint import Checkpoint;"
        "print(Checkpoint.open(pathlib.Path(sys.argv[1])).quantization, 'torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, folder], text=True)
    assert printed == "compressed-tensors (int4 in groups of 32) False\n"
