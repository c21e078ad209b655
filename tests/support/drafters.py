"""Tiny heads as they are published, and plain implementations of them on transformers' states."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from .hybrids import save_hybrid
from .lineages import save_lineage
from .models import TINY_VOCAB, reference_model, save_tiny_model

HIDDEN, EPS = 64, 1e-6


def _normed(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * weight


def _random(generator, *shape):
    values = 0.2 * torch.randn(shape, generator=generator)
    return values + 1 if len(shape) == 1 else values


@dataclass
class PlainHead:
    """A row pairs a token's state with the next token. It attends over all the rows so far."""

    model: Path
    config: dict[str, Any]  # for --speculative-config
    tensors: dict[str, torch.Tensor]

    @torch.inference_mode()
    def drafts(self, tokens, count, bias, skipped=0):
        """The logits for each greedy draft after `tokens`, without the first `skipped` rows."""
        served = reference_model(self.model)
        inputs = torch.tensor([tokens[:-1]])
        states = self.read(served.model(inputs, output_hidden_states=True, use_cache=False))
        states, following, found = states[skipped:], tokens[1 + skipped :], []
        for _ in range(count):
            after, logits = self.layer(served, states, torch.tensor(following))
            found.append(logits[-1])
            states = torch.cat([states, after[-1:]])
            following = [*following, int((logits[-1] + bias).argmax())]
        return torch.stack(found)


@dataclass
class PlainMtp(PlainHead):
    """DeepSeek-V3's report, equations 21 to 23, with the embedding first as the weights have it."""

    block: Path  # a model of that one layer, whose last norm is the head's
    offset: int

    def read(self, output):
        return output.last_hidden_state[0]

    def layer(self, served, states, tokens):
        w, embedded = self.tensors, served.get_input_embeddings()(tokens)
        both = (
            _normed(embedded, w["token"] + self.offset),
            _normed(states, w["state"] + self.offset),
        )
        fused = torch.cat(both, dim=1) @ w["fuse"].T
        trunk = reference_model(self.block).model
        after = trunk(inputs_embeds=fused[None], use_cache=False).last_hidden_state[0]
        return after, served.lm_head(after)


_AFTER_LAST = "model.layers.2", "eh_proj", "enorm", "hnorm", "shared_head.norm"
_QWEN = "mtp", "fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"

# As in GLM-5.2, the last layer has no indexer, and the head has one.
_TWO_LAYERS = {"glm_moe_dsa": {"num_hidden_layers": 2, "index_topk_pattern": "FS"}}
_ONE_LAYER = {"glm_moe_dsa": {"index_topk_pattern": "F", "mlp_layer_types": ["sparse"]}}


def save_with_mtp(folder, family):
    one = {"num_hidden_layers": 1, "seed": 1, "rms_norm_eps": EPS}
    if is_qwen := family.startswith("qwen"):
        model = save_hybrid(folder / "model", family)
        block = save_hybrid(folder / "block", family, **one, layer_types=["full_attention"])
    else:
        model = save_lineage(
            folder / "model", family, rms_norm_eps=EPS, **_TWO_LAYERS.get(family, {})
        )
        one |= {"first_k_dense_replace": 0} | _ONE_LAYER.get(family, {})
        block = save_lineage(folder / "block", family, **one)
    prefix, fuse, token, state, last = _QWEN if is_qwen else _AFTER_LAST
    generator, theirs = torch.Generator().manual_seed(2), load_file(block / "model.safetensors")
    own = {"fuse": _random(generator, HIDDEN, 2 * HIDDEN)}
    own |= {name: _random(generator, HIDDEN) for name in ("token", "state")}
    head = {fuse: own["fuse"], token: own["token"], state: own["state"]}
    head[last] = theirs["model.norm.weight"]
    tensors = load_file(path := model / "model.safetensors")
    if not is_qwen:
        head["embed_tokens"] = tensors["model.embed_tokens.weight"].clone()
        head["shared_head.head"] = tensors["lm_head.weight"].clone()
    tensors |= {f"{prefix}.{name}.weight": tensor for name, tensor in head.items()}
    layer = "mtp.layers.0" if is_qwen else prefix
    tensors |= {n.replace("model.layers.0", layer): t for n, t in theirs.items() if "layers" in n}
    reference_model(model)  # before it has tensors that transformers would warn of
    save_file(tensors, path.with_suffix(".new"), {"format": "pt"})
    path.with_suffix(".new").replace(path)
    return PlainMtp(model, {"method": "mtp"}, own, block, offset=int(is_qwen))


@dataclass
class PlainEagle3(PlainHead):
    """The EAGLE-3 paper's section 3.1."""

    taps: list[int]
    options: dict[str, bool]

    def read(self, output):
        w, taps = self.tensors, [output.hidden_states[layer][0] for layer in self.taps]
        if self.options.get("fc_norm"):
            taps = [_normed(tap, w[f"fc_norm.{i}"]) for i, tap in enumerate(taps)]
        joined = torch.cat(taps, dim=1)
        if self.options.get("norm_before_fc"):
            joined = _normed(joined, w["input_norm"])
        return joined @ w["fc"].T

    def layer(self, served, states, tokens):
        w = self.tensors
        table = w.get("embed_tokens", served.get_input_embeddings().weight)
        normed = _normed(states, w["L.hidden_norm"])
        x = torch.cat([_normed(table[tokens], w["L.input_layernorm"]), normed], dim=1)
        q, k, v = (
            (x @ w[f"L.self_attn.{name}_proj"].T).unflatten(1, (-1, 8)).transpose(0, 1)
            for name in "qkv"
        )
        if "L.self_attn.q_norm" in w:
            q, k = _normed(q, w["L.self_attn.q_norm"]), _normed(k, w["L.self_attn.k_norm"])
        attended = functional.scaled_dot_product_attention(
            _turned(q), _turned(k), v, is_causal=True, enable_gqa=True
        )
        x = normed if self.options.get("norm_before_residual") else states
        x = x + attended.transpose(0, 1).flatten(1) @ w["L.self_attn.o_proj"].T
        y = _normed(x, w["L.post_attention_layernorm"])
        gated = functional.silu(y @ w["L.mlp.gate_proj"].T) * (y @ w["L.mlp.up_proj"].T)
        x = x + gated @ w["L.mlp.down_proj"].T
        last = _normed(x, w["norm"])
        logits = torch.full((len(x), TINY_VOCAB), -1e4)
        logits[:, SCORED] = last @ w["lm_head"].T
        return last if self.options.get("norm_output") else x, logits


def _turned(heads):
    angles = torch.outer(torch.arange(heads.shape[1]), 500.0 ** -(torch.arange(4) / 4))
    turned = torch.complex(*heads.chunk(2, dim=-1)) * torch.polar(torch.ones(1), angles)
    return torch.cat([turned.real, turned.imag], dim=-1)


SCORED = [token for token in range(TINY_VOCAB) if token % 7]
_LAYER = {
    "vocab_size": TINY_VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 16,
    "rms_norm_eps": EPS,
    "rope_theta": 500.0,
    "model_type": "llama",
}
_SHAPES = {
    "fc": (HIDDEN, 3 * HIDDEN),
    "norm": (HIDDEN,),
    "lm_head": (len(SCORED), HIDDEN),
    **{f"L.{n}": (HIDDEN,) for n in ("hidden_norm", "input_layernorm", "post_attention_layernorm")},
    **{f"L.self_attn.{n}_proj": (32 if n == "q" else 16, 2 * HIDDEN) for n in "qkv"},
    "L.self_attn.o_proj": (HIDDEN, 32),
    **{f"L.mlp.{name}_proj": (96, HIDDEN) for name in ("gate", "up")},
    "L.mlp.down_proj": (HIDDEN, 96),
}
EAGLE3_FORMS = "authors", "eagle_config", "speculators", "speculators_qwen3"
_TAPS = "eagle_aux_hidden_state_layer_ids"


def save_eagle3(folder, form, model=None):
    model = model or save_tiny_model(folder / "model", num_hidden_layers=8)
    shapes, options, taps, layer = dict(_SHAPES), {}, [2, 4, 5], "midlayer"
    config = _LAYER | {"architectures": ["LlamaForCausalLM"]}
    if form == "eagle_config":
        taps, options = [1, 2, 3], {"norm_before_fc": True}
        shapes["input_norm"] = (3 * HIDDEN,)
        config["eagle_config"] = {_TAPS: [0, 1, 2]} | options
    if form.startswith("speculators"):
        layer, options = "layers.0", {"norm_before_residual": True}
        shapes["embed_tokens"] = TINY_VOCAB, HIDDEN
        config = {"speculators_model_type": "eagle3", "transformer_layer_config": _LAYER}
        config |= {"architectures": ["Eagle3Speculator"], "target_hidden_size": None}
    if form == "speculators_qwen3":
        taps, options = [0, 3, 7], {"fc_norm": True, "norm_output": True}
        shapes |= {f"fc_norm.{tap}": (HIDDEN,) for tap in range(3)}
        shapes |= {f"L.self_attn.{name}_norm": (8,) for name in "qk"}
        config |= options | {_TAPS: taps, "norm_before_residual": False}
    generator = torch.Generator().manual_seed(3)
    tensors = {name: _random(generator, *shape) for name, shape in shapes.items()}
    stored = {f"{name.replace('L.', f'{layer}.')}.weight": t for name, t in tensors.items()}
    stored["d2t"] = torch.tensor(SCORED) - torch.arange(len(SCORED))
    stored["t2d"] = torch.arange(TINY_VOCAB) % 7 > 0
    (head := folder / "head").mkdir()
    (head / "config.json").write_text(json.dumps(config | {"draft_vocab_size": len(SCORED)}))
    if form == "authors":
        torch.save(stored, head / "pytorch_model.bin")
    else:
        save_file(stored, head / "model.safetensors")
    return PlainEagle3(model, {"model": str(head)}, tensors, taps, options)
