"""A tiny checkpoint in each format that weights are published in, by its kind and its writer."""

from functools import partial

from .models import save_tiny_model
from .quantised import (
    awq,
    by_compressed_tensors,
    by_transformers,
    fp8_by_channel,
    fp8_by_tensor,
    gptq,
    modelopt_nvfp4,
    quantised_pair,
)

WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
MODELS = {
    "dense": ("qwen2", WIDE),  # with biases
    "ragged": ("llama", WIDE | {"intermediate_size": 208, "tie_word_embeddings": True}),
    "experts": ("mixtral", WIDE | {"intermediate_size": 128, "num_local_experts": 3}),
}
INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
NO_ROUTER = "lm_head", "re:.*gate$"


def library(kind, ignore=NO_ROUTER):
    return partial(by_compressed_tensors, groups=[(kind, ["Linear"])], ignore=ignore)


def by_hand(write, method, **config):
    return partial(quantised_pair, write=write, config={"quant_method": method} | config)


def as_gptq(**settings):
    settings = {"bits": 4, "group_size": 32} | settings
    return by_hand(partial(gptq, **settings), "gptq", **settings)


def gptq_by_rules(module, weight):
    """An order for each matrix, so that those with one input do not stack."""
    if module.endswith("v_proj"):
        return None
    return gptq(module, weight, 8 if "up" in module else 4, desc_act=True, seed=len(module))


def modelopt_mixed(module, weight):
    return (fp8_by_tensor if "attn" in module else modelopt_nvfp4)(module, weight)


MIXED_LAYERS = {
    "model.layers.0.self_attn": {"quant_algo": "FP8"},
    "model.layers.0.block_sparse_moe.experts": {"quant_algo": "NVFP4", "group_size": 16},
}
SEVERAL_GROUPS = [
    ("FP8_DYNAMIC", ["re:.*self_attn.*"]),
    ("W8A16", ["model.layers.0.self_attn.k_proj", "Embedding"]),
    (INT4, ["Linear"]),
]
CASES = {
    "fp8 blocks": ("dense", partial(by_transformers, weight_block_size=(32, 64))),
    "fp8 experts": ("experts", partial(by_transformers, weight_block_size=(64, 128))),
    "fp8 ue8m0": ("experts", partial(by_transformers, skipped=["_proj"], scale_fmt="ue8m0")),
    "fp8 but for k": (
        "dense",
        partial(by_transformers, skipped=["k_proj"], weight_block_size=(64, 128)),
    ),
    "fp8 tensors": ("dense", partial(by_transformers, weight_block_size=None)),
    "fp8 static": ("experts", by_hand(fp8_by_tensor, "fp8", activation_scheme="static")),
    "fp8 channels": ("ragged", by_hand(fp8_by_channel, "fp8")),
    "FP8": ("dense", library("FP8")),
    "FP8_DYNAMIC": ("experts", library("FP8_DYNAMIC")),
    "FP8_BLOCK": ("ragged", library("FP8_BLOCK")),
    "MXFP8": ("dense", library("MXFP8A16")),
    "W8A8": ("dense", library("W8A8")),
    "W8A16": ("experts", library("W8A16", ignore=())),  # also its router and its head
    "W4A16": ("experts", library("W4A16")),
    "W4A16_ASYM": ("dense", library(INT4 | {"symmetric": False})),
    "W4A8": ("dense", library("W4A8")),
    "NVFP4": ("experts", library("NVFP4")),
    "MXFP4": ("experts", library("MXFP4A16")),
    "several groups": ("dense", partial(by_compressed_tensors, groups=SEVERAL_GROUPS, ignore=())),
    "one expert left": ("experts", library(INT4, ignore=(*NO_ROUTER, r"re:.*experts\.1\.w1"))),
    "modelopt fp8": ("dense", by_hand(fp8_by_tensor, "modelopt", quant_algo="FP8")),
    "modelopt nvfp4": ("ragged", by_hand(modelopt_nvfp4, "modelopt", quant_algo="NVFP4")),
    "modelopt mixed": (
        "experts",
        by_hand(
            modelopt_mixed, "modelopt", quant_algo="MIXED_PRECISION", quantized_layers=MIXED_LAYERS
        ),
    ),
    "awq": ("experts", by_hand(awq, "awq", bits=4, group_size=32, version="GEMM")),
    "gptq": ("ragged", as_gptq()),
    "gptq v2": ("dense", as_gptq(bits=8, group_size=-1, sym=False, format="gptq_v2")),
    "gptq reordered": ("dense", as_gptq(sym=False, desc_act=True)),
    "gptq reordered experts": ("experts", as_gptq(desc_act=True)),
    "gptq rules": (
        "dense",
        by_hand(
            gptq_by_rules,
            "gptq",
            bits=4,
            group_size=32,
            desc_act=True,
            dynamic={"-:.*v_proj": {}, r"+:.*\.up_proj": {"bits": 8}},
        ),
    ),
}


def save_plain(folder, kind):
    family, sizes = MODELS[kind]
    return save_tiny_model(folder, family, initializer_range=0.1, **sizes)
