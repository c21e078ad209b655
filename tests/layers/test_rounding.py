"""`--quantization`, against transformers with the same rounded weights."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from batonkv.common.errors import StartupError
from batonkv.kernels.quantized import quantize

from ..support.models import ids, save_tiny_model
from ..support.nodes import assert_same_logits, generate, scored_request, small_engine


def rewritten(model, folder, change):
    shutil.copytree(model, folder)
    for path in folder.glob("*.safetensors"):
        save_file({name: change(name, t) for name, t in load_file(path).items()}, path)
    return folder


def rounded_copy(model, folder, layers, vocabulary):
    def change(name, tensor):
        element = vocabulary if "embed" in name or "lm_head" in name else layers
        if tensor.ndim < 2 or name.endswith(".gate.weight") or not element:
            return tensor
        element = "int8" if tensor.shape[1] % 2 else element
        return quantize(tensor, element, torch.float32).dequantize().contiguous()

    return rewritten(model, folder, change)


@pytest.mark.parametrize(
    ("family", "settings", "layers", "vocabulary"),
    [
        ("llama", {"tie_word_embeddings": True}, "int8", "int8"),
        ("llama", {"intermediate_size": 111}, "int4", "int8"),
        ("mixtral", {"num_local_experts": 4}, "int4", "int8"),
        ("qwen2", {}, "fp8", None),
    ],
)
def test_a_rounded_model_computes_with_its_rounded_weights(
    tmp_path, family, settings, layers, vocabulary
):
    model = save_tiny_model(tmp_path / "model", family, **settings)
    twin = rounded_copy(model, tmp_path / "twin", layers, vocabulary)
    engine = small_engine(model, quantization=layers, kernels="reference")
    assert_same_logits(twin, ids(40), generate(engine, scored_request(ids(40))))


def test_each_rounding_has_a_fingerprint_of_its_own(tiny_model):
    plain, *others = (
        small_engine(tiny_model, quantization=rounding, kernels="reference").fingerprint
        for rounding in (None, "int8", "int4")
    )
    assert len({each.digest() for each in (plain, *others)}) == 3
    assert "int8" in plain.differences(others[0])


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_matrix_that_is_not_finite_is_named(tiny_model, tmp_path, value):
    def spoil(name, tensor):
        if name == "model.layers.1.mlp.up_proj.weight":
            tensor[3, 5] = value
        return tensor

    spoilt = rewritten(tiny_model, tmp_path / "spoilt", spoil)
    with pytest.raises(StartupError, match=r"layers\.1\.mlp\.up_proj has a value that is not fin"):
        small_engine(spoilt, quantization="int8", kernels="reference")
