"""A tiny checkpoint, with random weights, of any model type that transformers has."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, TokenizersBackend

VOCAB = 259
_LAYERS = 4
_MOST_PARAMETERS = 30e6
# Each size under every name that some class gives it. The defaults' other values stay.
_SIZES = {
    "vocab_size vocab_size_per_layer_input unpadded_vocab_size": VOCAB,
    "hidden_size n_embd d_model emb_dim embed_dim word_embed_proj_dim embedding_size": 64,
    "attention_hidden_size lru_width": 64,
    "intermediate_size n_inner ffn_dim d_ff dff decoder_ffn_dim ffn_hidden_size dim_ff": 96,
    "intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size": 96,
    "moe_intermediate_size expert_ffn_hidden_size shared_intermediate_size": 48,
    "shared_expert_intermediate_size moe_shared_expert_intermediate_size": 48,
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers": _LAYERS,
    "num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads": 4,
    "num_key_value_heads kv_n_heads": 2,
    "head_dim kv_channels dim_head": 16,
    "rotary_dim qk_rope_head_dim hidden_size_per_layer_input laurel_rank": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 12,
    "kv_lora_rank q_lora_rank": 32,
    "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num": 8,
    "num_experts_per_tok moe_k moe_topk moe_top_k top_k_experts n_group num_kv_shared_layers": 2,
    "topk_group first_k_dense_replace": 1,
    "max_position_embeddings n_positions max_seq_len max_target_positions": 256,
    "original_max_position_embeddings": 128,
    "sliding_window attention_chunk_size": 20,
    "mamba_n_heads mamba_num_heads linear_num_key_heads linear_num_value_heads": 4,
    "mamba_d_state ssm_state_size mamba_chunk_size linear_key_head_dim linear_value_head_dim": 16,
    "mamba_d_head mamba_head_dim": 32,
    "mamba_d_ssm": 128,
    "n_groups mamba_n_groups": 1,
}
_SIZE_OF = {name: size for names, size in _SIZES.items() for name in names.split()}
_UNSET = "num_experts", "num_experts_per_tok", "n_routed_experts", "head_dim"  # yet needed
# What a type needs besides, to be a working model.
_WINDOWS_BETWEEN = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA4 = _WINDOWS_BETWEEN | {"per_layer_config": {i: {"head_dim": 32} for i in (1, 3)}}
_OWN: dict[str, dict[str, Any]] = {
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 0, "n_recurrent_layers": 2, "n_output_layers": 2},
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": _WINDOWS_BETWEEN,
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "nemotron": {"num_key_value_heads": 2},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "xlnet": {"d_head": 16},
    "zamba": {"tie_word_embeddings": False},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(model_type: str) -> Any:
    kind = CONFIG_MAPPING[model_type]
    return kind.from_dict(_shrunk(kind().to_dict()))


def _shrunk(keys: dict[str, Any]) -> dict[str, Any]:
    depth = keys.get("num_hidden_layers") or keys.get("num_layers")
    small: dict[str, Any] = {}
    for name, value in keys.items():
        if isinstance(value, dict):
            value = _shrunk(value)
        elif isinstance(value, list) and len(value) == depth:  # the ends have most kinds of layer
            value = [_shrunk({name: each})[name] for each in value[: _LAYERS - 1] + value[-1:]]
        elif type(value) is int and str(name).endswith("_token_id"):
            value = value if value < VOCAB else 2
        elif (type(value) is int and value > 0) or (value is None and name in _UNSET):
            value = _SIZE_OF.get(name, value)
        small[name] = value
    if "kv_lora_rank" in keys:  # latent attention, whose heads are not grouped
        small |= {"num_key_value_heads": 4, "head_dim": _SIZE_OF["qk_rope_head_dim"]}
        small.pop("qk_head_dim", None)
    return small | _OWN.get(keys.get("model_type", ""), {})


def save_tiny_checkpoint(model_type: str, folder: Path) -> None:
    config = tiny_config(model_type)
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(config).num_parameters()
    if size > _MOST_PARAMETERS:
        raise ValueError(f"the smallest that was found has {size:,} parameters")
    torch.manual_seed(0)
    network = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    # As they start, they are so small or so even that a wrong context would not show.
    for weight in network.parameters():
        spread = 0.1 if weight.ndim < 2 else weight.shape[-1] ** -0.5
        weight.data += spread * torch.randn_like(weight)
    network.save_pretrained(folder)
    # Byte-level, since some classes rebuild their tokenizer as that from its vocabulary.
    pieces = ["<a>", "<b>", "<c>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges=[]))
    words.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    words.decoder = decoders.ByteLevel()
    TokenizersBackend(tokenizer_object=words).save_pretrained(folder)
