"""The shapes and configs of published models, for sums that need no weights."""

GEMMA3_27B = {
    "architectures": ["Gemma3ForCausalLM"],
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_hidden_layers": 62,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "sliding_window": 1024,
    "sliding_window_pattern": 6,
}


def _every(period, usual, layers):
    return ([usual] * (period - 1) + ["full_attention"]) * (layers // period)


def _sizes(layers, hidden, heads, kv_heads, head_dim, vocab):
    names = "num_hidden_layers hidden_size num_attention_heads num_key_value_heads head_dim"
    sizes = layers, hidden, heads, kv_heads, head_dim
    return dict(zip(names.split(), sizes, strict=True)) | {"vocab_size": vocab}


def _own_code(module, name):
    return {"architectures": [name], "auto_map": {"AutoModelForCausalLM": f"{module}.{name}"}}


def _gemma4(**text):
    text |= {"model_type": "gemma4_text", "final_logit_softcapping": 30.0, "global_head_dim": 512}
    wrapper = {"architectures": ["Gemma4ForConditionalGeneration"], "model_type": "gemma4"}
    return wrapper | {"text_config": text}


# In their makers' own spellings, which are not those that transformers writes today.
GPT_OSS_120B = _sizes(36, 2880, 64, 8, 64, 201088) | {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "intermediate_size": 2880,
    "num_local_experts": 128,
    "rope_theta": 150000,
    "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "truncate": False}
    | {"original_max_position_embeddings": 4096},
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router"],
    },
}
GLM_4_7 = _sizes(92, 5120, 96, 8, 128, 151552) | {
    "architectures": ["Glm4MoeForCausalLM"],
    "model_type": "glm4_moe",
    "intermediate_size": 12288,
    "moe_intermediate_size": 1536,
    "n_routed_experts": 160,
    "first_k_dense_replace": 3,
    "partial_rotary_factor": 0.5,
    "rope_theta": 1000000,
    "rope_scaling": None,
    "num_nextn_predict_layers": 1,
}
MINIMAX_M2 = _sizes(62, 3072, 48, 8, 128, 200064) | {
    **_own_code("modeling_minimax_m2", "MiniMaxM2ForCausalLM"),
    "model_type": "minimax_m2",
    "intermediate_size": 1536,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
    "rotary_dim": 64,
    "rope_theta": 5000000,
    "sliding_window": None,
}
DEEPSEEK_R1 = _sizes(61, 7168, 128, 128, 64, 129280) | {
    **_own_code("modeling_deepseek", "DeepseekV3ForCausalLM"),
    "model_type": "deepseek_v3",
    "n_routed_experts": 256,
    "max_position_embeddings": 163840,
    "torch_dtype": "bfloat16",
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
GEMMA4_31B = _gemma4(
    **_sizes(60, 5376, 32, 16, 256, 262144),
    intermediate_size=21504,
    hidden_size_per_layer_input=0,
    attention_k_eq_v=True,
    num_global_key_value_heads=4,
    sliding_window=1024,
)
GEMMA4_26B = _gemma4(
    **GEMMA4_31B["text_config"]
    | _sizes(30, 2816, 16, 8, 256, 262144)
    | {"intermediate_size": 2112, "num_global_key_value_heads": 2, "enable_moe_block": True}
    | {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
)
GEMMA4_E2B = _gemma4(
    **_sizes(35, 1536, 8, 1, 256, 262144),
    intermediate_size=6144,
    layer_types=_every(5, "sliding_attention", 35),
    num_global_key_value_heads=None,
    num_kv_shared_layers=20,
    use_double_wide_mlp=True,
)
QWEN3_5_397B = {
    "architectures": ["Qwen3_5MoeForConditionalGeneration"],
    "model_type": "qwen3_5_moe",
    "text_config": _sizes(60, 4096, 32, 2, 256, 248320)
    | {"model_type": "qwen3_5_moe_text", "layer_types": _every(4, "linear_attention", 60)}
    | {"num_experts": 512, "num_experts_per_tok": 10, "linear_num_value_heads": 64}
    | {"moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024},
}
NEMOTRON_3_NANO = _sizes(52, 2688, 32, 2, 128, 131072) | {
    **_own_code("modeling_nemotron_h", "NemotronHForCausalLM"),
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    "mamba_num_heads": 64,
    "intermediate_size": 1856,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "max_position_embeddings": 262144,
    "partial_rotary_factor": 1.0,
    "rope_theta": 10000,
    "time_step_limit": [0.0, float("inf")],
}


def _latent(heads, q_rank, experts, dense_layers, **keys):
    keys |= {"num_attention_heads": heads, "num_key_value_heads": heads, "q_lora_rank": q_rank}
    keys |= {"n_routed_experts": experts, "first_k_dense_replace": dense_layers}
    return keys | {"moe_layer_freq": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}


def _yarn(factor, original, **keys):
    keys |= {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32, "beta_slow": 1}
    return keys | {"factor": factor, "original_max_position_embeddings": original}


_DEEPSEEK = _latent(128, 1536, 256, 3, max_position_embeddings=163840, rope_theta=10000) | {
    "num_nextn_predict_layers": 1,
    "rope_scaling": _yarn(40, 4096),
    "quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0"}
    | {"activation_scheme": "dynamic", "weight_block_size": [128, 128]},
}
DEEPSEEK_V3_1 = _DEEPSEEK | {
    **_own_code("modeling_deepseek", "DeepseekV3ForCausalLM"),
    "model_type": "deepseek_v3",
}
DEEPSEEK_V3_2 = _DEEPSEEK | {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
}
_INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": True}
KIMI_K2 = _latent(64, 1536, 384, 1, n_group=1, topk_group=1, vocab_size=163840) | {
    **_own_code("modeling_deepseek", "DeepseekV3ForCausalLM"),
    "model_type": "kimi_k2",
    "max_position_embeddings": 262144,
    "num_nextn_predict_layers": 0,
    "rope_scaling": _yarn(64.0, 4096),
    "rope_theta": 50000.0,
    "quantization_config": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4}},
        "ignore": [
            *("lm_head", "re:.*self_attn.*", "re:.*shared_experts.*"),
            r"re:.*mlp\.(gate|up|gate_up|down)_proj.*",
        ],
    },
}
KIMI_K2_5 = _own_code("modeling_kimi_k25", "KimiK25ForConditionalGeneration") | {
    "model_type": "kimi_k25",
    "text_config": KIMI_K2,
    "tie_word_embeddings": False,
    "vision_config": {"_attn_implementation": "flash_attention_2", "vt_hidden_size": 1152},
}
GLM_5_2 = _latent(64, 2048, 256, 3, num_experts=256, head_dim=192, qk_head_dim=256) | {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "index_topk_pattern": None,
    "indexer_rope_interleave": True,
    "indexer_types": ["full"] * 2 + ["full", "shared", "shared", "shared"] * 19,
    "layer_types": ["deepseek_sparse_attention"] * 78,
    "num_nextn_predict_layers": 1,
    "rope_parameters": {"rope_theta": 8000000, "rope_type": "default"},
}
MISTRAL_SMALL_4 = {
    "architectures": ["Mistral3ForConditionalGeneration"],
    "model_type": "mistral3",
    "tie_word_embeddings": False,
    "text_config": {
        "model_type": "mistral4",
        "sliding_window": None,
        "rope_parameters": _yarn(128.0, 8192, rope_theta=10000.0, llama_4_scaling_beta=0.1),
    },
    "quantization_config": {"quant_method": "fp8", "weight_block_size": None}
    | {"activation_scheme": "static", "modules_to_not_convert": ["lm_head"]},
}
