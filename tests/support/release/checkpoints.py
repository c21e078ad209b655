"""A tiny checkpoint of each released family, with bytes that no library's version can change.

The records hold their digests, so add to this file, but change nothing that it writes.
"""

import json
from hashlib import shake_128

import numpy as np
from safetensors.numpy import save_file

VOCAB, HIDDEN, INNER, LAYERS, HEADS, KV_HEADS, HEAD_DIM, EXPERTS = 259, 64, 96, 2, 4, 2, 16, 4

_SHARED = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_DIM,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "eos_token_id": 2,
}
_STRETCH = {"factor": 4.0, "original_max_position_embeddings": 512}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_STRETCH}
_GEMMA = {
    "query_pre_attn_scalar": 24,
    "sliding_window": 20,
    "sliding_window_pattern": 2,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "tie_word_embeddings": True,
}
_GRANITE = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.0625,
    "logits_scaling": 8.0,
}
_QWEN3_MOE = {
    "num_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": INNER,
    "norm_topk_prob": True,
    "mlp_only_layers": [1],
}
_LATE_WINDOW = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}

CHECKPOINTS = {  # the architecture, the model type, and what config.json adds
    "llama": ("LlamaForCausalLM", "llama", {}),
    "llama-biased": ("LlamaForCausalLM", "llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("LlamaForCausalLM", "llama", {"rope_scaling": _LLAMA3, "tie_word_embeddings": True}),
    "mistral": ("MistralForCausalLM", "mistral", {"sliding_window": 20}),
    "qwen2": ("Qwen2ForCausalLM", "qwen2", _LATE_WINDOW),
    "qwen2-yarn": ("Qwen2ForCausalLM", "qwen2", {"rope_scaling": {"type": "yarn", **_STRETCH}}),
    "qwen3": ("Qwen3ForCausalLM", "qwen3", {"rope_theta": 1000000}),
    "granite": ("GraniteForCausalLM", "granite", _GRANITE),
    "gemma3": ("Gemma3ForCausalLM", "gemma3_text", _GEMMA),
    "gemma3-vision": ("Gemma3ForConditionalGeneration", "gemma3", _GEMMA),
    "mixtral": ("MixtralForCausalLM", "mixtral", {"num_local_experts": EXPERTS}),
    "qwen3-moe": ("Qwen3MoeForCausalLM", "qwen3_moe", _QWEN3_MOE),
}
ADAPTERS = {
    "plain": {},
    "patterned": {"use_rslora": True, "alpha_pattern": {"q_proj": 3}, "rank_pattern": {"x": 2}},
}


def save_checkpoint(folder, name):
    architecture, model_type, own = CHECKPOINTS[name]
    config, shapes = _SHARED | own, dict(_shapes(model_type, own))
    if model_type == "gemma3":
        config = {"text_config": config | {"model_type": "gemma3_text"}}
        shapes = {f"language_model.{tensor}": shape for tensor, shape in shapes.items()}
        shapes["vision_tower.vision_model.post_layernorm.weight"] = (HIDDEN,)
    config |= {"architectures": [architecture], "model_type": model_type}
    _save(folder, "model.safetensors", shapes, {"config.json": config, **_tokenizer_files()})
    return folder


def save_adapter(folder, name):
    """It fits every checkpoint here."""
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["q_proj"]}
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    shapes = {f"{module}.lora_A.weight": (4, HIDDEN), f"{module}.lora_B.weight": (HIDDEN, 4)}
    folder.mkdir(parents=True)
    (folder / "adapter_config.json").write_text(json.dumps(config | ADAPTERS[name]))
    # The digest covers this file's header too, so it is not left to the library.
    header, data = {}, b""
    for tensor, shape in shapes.items():
        start, data = len(data), data + _values(tensor, shape).tobytes()
        header[tensor] = {"dtype": "F32", "shape": shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode().ljust(512)
    (folder / "adapter_model.safetensors").write_bytes(
        len(text).to_bytes(8, "little") + text + data
    )
    return folder


def _save(folder, file, shapes, documents):
    folder.mkdir(parents=True)
    save_file({tensor: _values(tensor, shape) for tensor, shape in shapes.items()}, folder / file)
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document))


def _values(tensor, shape):
    """Multiples of 1/512, which every dtype holds exactly."""
    noise = shake_128(tensor.encode()).digest(int(np.prod(shape)))
    values = np.frombuffer(noise, np.int8).astype("<f4").reshape(shape) / 512
    return 4 * values if "norm" in tensor else values


def _shapes(model_type, own):
    yield "model.embed_tokens.weight", (VOCAB, HIDDEN)
    yield "model.norm.weight", (HIDDEN,)
    if not own.get("tie_word_embeddings"):
        yield "lm_head.weight", (VOCAB, HIDDEN)
    for layer in range(LAYERS):
        for module, shape, biased in _layer(model_type, own, layer):
            yield f"model.layers.{layer}.{module}.weight", shape
            if biased:
                yield f"model.layers.{layer}.{module}.bias", shape[:1]


def _layer(model_type, own, layer):
    """Each module, the shape of its weight, and whether it has a bias."""
    gemma, biased = model_type.startswith("gemma"), own.get("attention_bias")
    norms = "input", "post_attention", *(("pre_feedforward", "post_feedforward") if gemma else ())
    yield from ((f"{norm}_layernorm", (HIDDEN,), False) for norm in norms)
    for part, heads in ("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS):
        yield f"self_attn.{part}_proj", (heads * HEAD_DIM, HIDDEN), biased or model_type == "qwen2"
        if part != "v" and (gemma or model_type.startswith("qwen3")):
            yield f"self_attn.{part}_norm", (HEAD_DIM,), False
    yield "self_attn.o_proj", (HIDDEN, HEADS * HEAD_DIM), biased

    block, names = "mlp", ("gate_proj", "up_proj", "down_proj")
    if model_type == "mixtral":
        block, names = "block_sparse_moe", ("w1", "w3", "w2")
    mlps = [block]
    if model_type in ("mixtral", "qwen3_moe") and layer not in own.get("mlp_only_layers", []):
        yield f"{block}.gate", (EXPERTS, HIDDEN), False
        mlps = [f"{block}.experts.{expert}" for expert in range(EXPERTS)]
    for mlp in mlps:
        for name, shape in zip(names, [(INNER, HIDDEN)] * 2 + [(HIDDEN, INNER)], strict=True):
            yield f"{mlp}.{name}", shape, own.get("mlp_bias")


def _tokenizer_files():
    """One token for each byte, in the alphabet of byte-level BPE."""
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    alphabet = map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)])
    vocab = {piece: i for i, piece in enumerate([*specials, *alphabet])}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    template = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
    return {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [
                {"id": vocab[s], "content": s, "special": True} | flags for s in specials
            ],
            "pre_tokenizer": as_bytes,
            "decoder": as_bytes,
            "model": {"type": "BPE", "vocab": vocab, "merges": []},
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": "<|im_end|>",
            "chat_template": template,
        },
    }
