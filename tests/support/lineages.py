"""A tiny model of each lineage with sinks, partial rotary, latents, or layers that differ."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from safetensors.torch import load_file, save_file

from batonkv.engine.execution.ranks import RankShard
from batonkv.layers.sharding import Shard

from .models import save_tiny_model

_BASE = {"head_dim": 16, "num_hidden_layers": 4, "intermediate_size": 96, "pad_token_id": 0}
_WINDOWS = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"] * 2}
_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "num_hidden_layers": 2}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
_GEMMA = _WINDOWS | {"global_head_dim": 32, "final_logit_softcapping": 5.0}
_LATENT = {"kv_lora_rank": 32, "q_lora_rank": 48, "qk_nope_head_dim": 24, "qk_rope_head_dim": 8}
_LATENT |= {"v_head_dim": 16, "head_dim": 8, "num_key_value_heads": 4, "num_hidden_layers": 2}
_LATENT |= {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LATENT |= {"n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
_MSCALE = {"rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 1.0}}
_INDEXED = _LATENT | {"index_n_heads": 20, "index_head_dim": 16, "index_topk": 20}
_INDEXED |= {"pad_token_id": None}  # its embedding is zero, so every token would tie for it
_GROWING = _MSCALE["rope_parameters"] | {"llama_4_scaling_beta": 0.3, "factor": 128.0}

LINEAGES = {
    "gpt_oss": (
        "gpt_oss",
        _EXPERTS
        | {
            "sliding_window": 20,
            "swiglu_limit": 2.0,
            "rope_parameters": _YARN | {"truncate": False},
        },
    ),
    "glm4_moe": (
        "glm4_moe",
        {
            "num_hidden_layers": 2,
            "n_routed_experts": 12,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 32,
            "n_group": 4,
            "topk_group": 2,
            "routed_scaling_factor": 2.5,
            "attention_bias": True,
            "use_qk_norm": True,
        },
    ),
    "minimax_m2": ("minimax_m2", _EXPERTS | {"rotary_dim": 8}),
    # As 26B-A4B: keys that are also values, fewer heads without a window, and experts.
    "gemma4": (
        "gemma4_text",
        _GEMMA
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
        | {"num_global_key_value_heads": 1, "enable_moe_block": True}
        | {"num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32},
    ),
    # As E2B: an embedding for each layer, and layers that read another's KV.
    "gemma4_small": (
        "gemma4_text",
        _GEMMA
        | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 259}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "deepseek_v3": ("deepseek_v3", _LATENT | _MSCALE | {"attention_bias": True}),
    # With no narrow queries, halves that turn, and queries that grow every 16 tokens.
    "mistral4": (
        "mistral4",
        _LATENT
        | {"head_dim": 32, "q_lora_rank": None, "rope_interleave": False}
        | {"rope_parameters": _GROWING | {"original_max_position_embeddings": 16}},
    ),
    "deepseek_v32": ("deepseek_v32", _INDEXED | _MSCALE),
    "glm_moe_dsa": (
        "glm_moe_dsa",
        _INDEXED | {"num_hidden_layers": 3, "index_topk_pattern": "FSF"},
    ),
}


def save_lineage(folder, name, **overrides):
    model_type, settings = LINEAGES[name]
    save_tiny_model(folder, model_type, **_BASE | json.loads(json.dumps(settings)) | overrides)
    tensors = load_file(path := folder / "model.safetensors")
    for key, tensor in tensors.items():  # buffers and scales start as constants too
        if tensor.ndim == 1 and "norm" not in key:
            tensors[key] = tensor + 0.2 * torch.randn_like(tensor)
    save_file(tensors, path, {"format": "pt"})
    return folder


@dataclass(frozen=True, kw_only=True)
class _ThreadShard(Shard):
    meeting: threading.Barrier
    offered: list

    def _of_all(self, own):
        self.offered[self.rank] = own
        self.meeting.wait()
        every = list(self.offered)
        self.meeting.wait()
        return every

    embed = RankShard.embed

    def sum(self, partial):
        return sum(self._of_all(partial.clone()))

    def join(self, own, width):
        return torch.cat(self._of_all(own.clone()), dim=1)


def on_ranks(size, work):
    """What `work` returns for each rank's shard. The ranks are threads."""
    shared = {"meeting": threading.Barrier(size, timeout=120), "offered": [None] * size}
    shards = [_ThreadShard(rank, size, False, **shared) for rank in range(size)]
    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(work, shards))
