"""`--quantization`, against transformers with the same rounded weights."""

import pytest
import torch

from batonkv.checkpoint.checkpoint import Checkpoint
from batonkv.checkpoint.reading import ConfigOptions
from batonkv.common.errors import StartupError
from batonkv.kernels.quantized import quantize
from support.models import ids, save_tiny_model
from support.nodes import assert_same_logits, generate, scored_request, small_engine
from support.quantised import rewritten
from support.ranks import assert_ranks_compute_the_whole

GENERAL = ConfigOptions("transformers")


def rounded_copy(model, folder, layers, head, embedding):
    def change(tensors):
        for name, tensor in tensors.items():
            element = head if "lm_head" in name else layers if "proj" in name else embedding
            element = layers if "experts" in name or "c_" in name else element
            if tensor.ndim == 2 and element and not name.endswith(".gate.weight"):
                matrix = tensor.T if "c_" in name else tensor  # GPT-2's are transposed
                element = "int8" if matrix.shape[1] % 2 else element
                matrix.copy_(quantize(matrix, element, torch.float32).dequantize())

    return rewritten(model, folder, change)


@pytest.mark.parametrize(
    ("family", "settings", "options", "elements"),
    [
        ("llama", {"tie_word_embeddings": True}, None, ("int8", "int8", "int8")),
        ("llama", {"intermediate_size": 111}, None, ("int4", "int8", "int8")),
        ("mixtral", {"num_local_experts": 4}, None, ("int4", "int8", "int8")),
        ("qwen2", {}, None, ("fp8", None, None)),
        ("mixtral", {"num_local_experts": 4}, GENERAL, ("int4", "int8", None)),
        ("gpt2", {}, None, ("fp8", None, None)),
    ],
)
def test_a_rounded_model_computes_with_its_rounded_weights(
    tmp_path, family, settings, options, elements
):
    model = save_tiny_model(tmp_path / "model", family, **settings)
    twin = rounded_copy(model, tmp_path / "twin", *elements)
    engine = small_engine(model, options=options, quantization=elements[0])
    assert_same_logits(twin, ids(40), generate(engine, scored_request(ids(40))))


@pytest.mark.parametrize("rounding", ["fp8", "int4"])
def test_ranks_hold_the_same_values_as_one(tmp_path, monkeypatch, rounding):
    checkpoint = Checkpoint.open(save_tiny_model(tmp_path, intermediate_size=192))
    assert_ranks_compute_the_whole(checkpoint, monkeypatch, 0.4, rounding)


def test_each_rounding_has_a_fingerprint_of_its_own(tiny_model):
    plain, *others = (
        small_engine(tiny_model, quantization=rounding).fingerprint
        for rounding in (None, "int8", "int4")
    )
    assert len({each.digest() for each in (plain, *others)}) == 3
    assert "int8" in plain.differences(others[0])


@pytest.mark.parametrize(
    ("value", "options"), [(torch.nan, None), (torch.inf, GENERAL), (1e9, None)]
)
def test_a_matrix_that_is_not_finite_is_named(tiny_model, tmp_path, value, options):
    def spoil(tensors):
        tensors["model.layers.1.mlp.up_proj.weight"][3, 5] = value

    spoilt = rewritten(tiny_model, tmp_path / "spoilt", spoil)
    with pytest.raises(StartupError, match=r"layers\.1\.mlp\.up_proj has a value that is not fin"):
        small_engine(spoilt, options=options, quantization="int8")
