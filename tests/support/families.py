"""A tiny model of each family, with the options that set its real checkpoints apart."""

import json
import shutil

from .models import save_tiny_model

WINDOW = 20  # ends inside a block
_QWEN3 = {"head_dim": 32, "num_attention_heads": 8, "rope_theta": 1e6}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_STRETCH = {"original_max_position_embeddings": 512, "rope_theta": 5e4}
_YARN = {"rope_type": "yarn", "factor": 4.0, **_STRETCH}
_GRANITE = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.0625,
    "logits_scaling": 8.0,
}
_GEMMA = {
    "head_dim": 32,
    "num_key_value_heads": 1,
    "query_pre_attn_scalar": 24,
    "sliding_window": WINDOW,
    "sliding_window_pattern": 2,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
_MIXTURE = {
    "num_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
    "mlp_only_layers": [0],
    "num_hidden_layers": 3,
}
_LATE_WINDOW = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}

FAMILIES = {
    "llama2": ("llama", {"num_key_value_heads": 4, "attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", {"rope_parameters": _LLAMA3 | _STRETCH, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": WINDOW}),
    "qwen2": ("qwen2", _LATE_WINDOW),
    "qwen2-yarn": ("qwen2", {"rope_parameters": _YARN}),
    "qwen3": ("qwen3", _QWEN3),
    "granite": ("granite", _GRANITE | {"tie_word_embeddings": True}),
    "gemma3": ("gemma3_text", _GEMMA),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "pad_token_id": 0}),
    "mixtral": ("mixtral", {"sliding_window": WINDOW}),
    "qwen3-moe": ("qwen3_moe", _QWEN3 | _MIXTURE | {"norm_topk_prob": True}),
}


def save_family(folder, name, **overrides):
    model_type, settings = FAMILIES[name]
    return save_tiny_model(folder, model_type, **json.loads(json.dumps(settings)) | overrides)


def edited_copy(model, folder, *without, file="config.json", **changes):
    """A copy of a folder, with keys of one JSON file removed or changed."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    kept = {k: v for k, v in json.loads((folder / file).read_text()).items() if k not in without}
    (folder / file).write_text(json.dumps(kept | changes))
    return folder
