"""A tiny model of each type that has recurrent layers."""

import copy

import torch
from safetensors.torch import load_file, save_file

from batonkv.checkpoint.hybrid import Recurrence
from batonkv.kernels.hybrid_choice import hybrid_trials
from batonkv.kernels.reference import ReferenceBackend
from batonkv.kernels.selfcheck import compare

from .models import save_tiny_model

# Odd sizes, then the heads of Qwen3.5 and of Nemotron 3.
RECURRENCES = [
    Recurrence(True, 2, 4, 12, 20, 4),
    Recurrence(False, 1, 2, 5, 37, 3),
    Recurrence(True, 2, 4, 128, 128, 4),
    Recurrence(False, 2, 16, 128, 64, 4),
]
DELTA_RULE = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 16,
}
_QWEN = DELTA_RULE | {
    "head_dim": 32,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
}
_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
}
_NEMOTRON = {
    "head_dim": 16,
    "num_hidden_layers": 6,
    "hybrid_override_pattern": "M-*EME",
    "n_groups": 2,
    "mamba_num_heads": 6,
    "mamba_head_dim": 16,
    "ssm_state_size": 12,
    "chunk_size": 16,
    "use_bias": True,
    "n_routed_experts": 6,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 48,
    "moe_latent_size": 32,
    "routed_scaling_factor": 2.5,
}
HYBRIDS = {
    "qwen3_5_text": _QWEN | {"tie_word_embeddings": True, "attention_bias": True},
    "qwen3_5_moe_text": _QWEN | _EXPERTS,
    "qwen3_next": _QWEN | _EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": False},
    "nemotron_h": _NEMOTRON,
}


def save_hybrid(folder, model_type, **overrides):
    save_tiny_model(folder, model_type, **copy.deepcopy(HYBRIDS[model_type]) | overrides)
    return with_long_memory(folder)


def with_long_memory(folder):
    """As initialised, most heads forget within a token or two, which would hide a wrong state."""
    tensors = load_file(path := folder / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith("A_log"):
            tensor.copy_(torch.linspace(-6, 1, len(tensor)))
        elif name.endswith((".D", "dt_bias", "correction_bias")):
            tensor.normal_(std=0.5)
    save_file(tensors, path, {"format": "pt"})
    return folder


def assert_trials_agree(backend, sizes, tolerance):
    def trials(ops):
        generator = torch.Generator().manual_seed(0)

        def floats(*shape):
            return torch.randn(shape, generator=generator).to(ops.device)

        return hybrid_trials(ops, sizes, floats, floats)

    both = trials(backend), trials(ReferenceBackend(torch.device("cpu")))
    for (name, ours), (_, theirs) in zip(*both, strict=True):
        compare(name, ours, theirs, tolerance)
