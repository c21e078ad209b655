"""A class whose logits would be wrong on the paged cache is refused at start-up."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from batonkv.bench.architectures.tiny import save_tiny_checkpoint
from batonkv.checkpoint.checkpoint import Checkpoint
from batonkv.checkpoint.reading import ConfigOptions
from batonkv.common.errors import StartupError
from batonkv.models.general.attention import PagedStep
from batonkv.models.general.modules import GatedMlp, Product, RmsNorm, RotaryAttention
from batonkv.models.registry import blueprint_of
from support.families import edited_copy
from support.models import ids
from support.nodes import assert_same_logits, generate, scored_request, small_engine

TRUSTED, FORCED = ConfigOptions(trust_remote_code=True), ConfigOptions("transformers")
OWN_CODE = """
import torch
from pathlib import Path
from transformers import LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP, LlamaRMSNorm

Path({mark!r}).touch()

class Mlp(LlamaMLP):
    def forward(self, x):
        return {mlp}

class Norm(LlamaRMSNorm):
    def forward(self, x):
        return {norm}

class Attention(LlamaAttention):
    def forward(self, hidden_states, lateness, **more):
        return super().forward({attended}, **more)

class Down(torch.nn.Linear):
    def forward(self, x):
        return {down}

def tell_lateness(layer, arguments, keywords):
    return arguments, keywords | dict(lateness={lateness})

class OwnForCausalLM(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp.__class__, layer.input_layernorm.__class__ = Mlp, Norm
            layer.self_attn.__class__, layer.mlp.down_proj.__class__ = Attention, Down
            layer.register_forward_pre_hook(tell_lateness, with_kwargs=True)
"""
AS_LLAMA = dict.fromkeys(["mlp", "norm", "down"], "super().forward(x)")
AS_LLAMA |= {"attended": "hidden_states", "lateness": "0"}


@pytest.fixture
def own_code(tiny_model, tmp_path, monkeypatch):
    """A Llama whose folder has a class of its own, with these expressions in its modules."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "hf"))

    def save(**expressions):
        classes = {"AutoModelForCausalLM": "own.OwnForCausalLM"}
        folder = tmp_path / tmp_path.name  # the folder names the module
        edited_copy(tiny_model, folder, architectures=["OwnForCausalLM"], auto_map=classes)
        (folder / "own.py").write_text(
            OWN_CODE.format(mark=str(tmp_path / "ran"), **AS_LLAMA | expressions)
        )
        return folder

    return save


def own_logprobs(folder, prompt, output):
    network = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    with torch.inference_mode():
        logits = network(torch.tensor([prompt + output[:-1]])).logits
    return logits[0, len(prompt) - 1 :].log_softmax(-1)


def test_a_checkpoints_code_runs_only_when_it_is_trusted(own_code, tmp_path):
    folder = own_code()
    with pytest.raises(StartupError, match="--trust-remote-code"):
        small_engine(folder)
    Checkpoint.open(folder, TRUSTED)  # as a router does
    assert not (tmp_path / "ran").exists()
    before = small_engine(folder, options=TRUSTED).fingerprint
    assert (tmp_path / "ran").exists()
    assert small_engine(own_code(mlp="-super().forward(x)"), options=TRUSTED).fingerprint != before


def test_own_modules_that_do_what_ours_do_become_ours(own_code):
    network = small_engine(own_code(), options=TRUSTED).runner._model._network
    for layer in network.model.layers:
        kinds = map(type, [layer.input_layernorm, layer.self_attn, layer.mlp])
        assert list(kinds) == [RmsNorm, RotaryAttention, GatedMlp]


@pytest.mark.parametrize(
    "change",
    [
        {"mlp": "super().forward(x * 2)"},
        {"mlp": "self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).clamp(max=1))"},
        {"mlp": "self.down_proj(self.act_fn(self.up_proj(x)) * self.gate_proj(x))"},
        {"mlp": "super().forward(x) + x[..., :1]"},
        {"norm": "super().forward(x - x.mean(-1, keepdim=True))"},
        {"norm": "super().forward(x) * 1.5"},
        {"mlp": "super().forward(x) + x"},
        {"mlp": "super().forward(x.to(self.up_proj.weight.dtype))"},
        {"mlp": "self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x.mul_(2)))"},
        {"mlp": "super().forward(x) + super().forward(x[:, :0]).sum()"},  # as an idle expert is
        {"norm": "super().forward(x).clamp(-2.5, 2.5)"},
        {"down": "super().forward(x).clamp(max=0.5)"},
        {"down": "x @ self.weight.sign().T"},
        {"attended": "torch.nn.functional.rms_norm(hidden_states, hidden_states.shape[-1:])"},
        {
            "attended": "hidden_states * (1 + lateness)",
            "lateness": "keywords['position_ids'][..., None] > 41",
        },
    ],
)
def test_a_module_that_only_looks_like_one_of_ours_keeps_its_own_maths(own_code, change):
    folder = own_code(**change)
    tokens = generate(small_engine(folder, options=TRUSTED), scored_request(ids(45)))
    assert_same_logits(folder, ids(45), tokens, own_logprobs)


@pytest.mark.parametrize(
    ("mlp", "cause"),
    [
        ("super().forward(x + x.roll(1, 1))", "depend on more than their positions"),
        ("super().forward(x - x.mean(1, keepdim=True))", "depend on more than their positions"),
        ("super().forward(x) * torch.arange(x.shape[1])[:, None]", "a prompt in chunks is off"),
        ("x.no_such_thing", "running its class raised AttributeError"),
    ],
)
def test_a_class_that_mixes_tokens_outside_attention_fails_its_proof(own_code, mlp, cause):
    with pytest.raises(StartupError, match=f"OwnForCausalLM cannot be served: .*{cause}"):
        blueprint_of(Checkpoint.open(own_code(mlp=mlp), TRUSTED))


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [
        ("bert", "not causal"),
        ("bart", "positions"),
        ("lfm2", "conv layers need more than keys, values and a window"),
        ("mamba", "layers need more|does not attend through"),
        ("gpt_oss", "sinks"),
        ("bloom", "does not attend through transformers' attention interface"),
    ],
)
def test_what_the_cache_cannot_hold_is_refused_from_the_config_alone(tmp_path, model_type, cause):
    save_tiny_checkpoint(model_type, tmp_path)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(StartupError, match=cause):
        blueprint_of(Checkpoint.open(tmp_path, FORCED))


def test_a_fault_in_what_was_swapped_in_fails_the_second_proof(tiny_model, monkeypatch):
    right = Product.of_rows
    monkeypatch.setattr(Product, "of_rows", lambda *arguments: right(*arguments) * 1.01)
    with pytest.raises(StartupError, match=r"in torch.float32 its logits are off by"):
        small_engine(tiny_model, options=FORCED)


def test_a_fault_at_far_positions_alone_fails_the_second_proof(tiny_model, monkeypatch):
    right = PagedStep.rotate_and_attend

    def wrong_when_far(step, *arguments):
        return right(step, *arguments) * (step._batch.positions < 1000)[:, None]

    monkeypatch.setattr(PagedStep, "rotate_and_attend", wrong_when_far)
    with pytest.raises(StartupError, match="its logits are off by"):
        small_engine(tiny_model, options=FORCED)


@pytest.mark.parametrize(
    ("norm", "cause"),
    [
        (None, "lacks the tensor model.norm.weight"),
        (torch.ones(3), r"has shape \[3\]"),
        # Some tools keep their settings out of config.json, and the scales would go unread.
        (torch.ones(64).to(torch.float8_e4m3fn), "float8_e4m3fn; quantised weights"),
        (torch.ones(64, dtype=torch.int8), "int8; quantised weights"),
    ],
)
def test_a_tensor_is_never_made_up(tiny_model, tmp_path, norm, cause):
    path = edited_copy(tiny_model, tmp_path) / "model.safetensors"
    tensors = load_file(path) | {"model.norm.weight": norm}
    save_file({name: each for name, each in tensors.items() if each is not None}, path)
    with pytest.raises(StartupError, match=cause):
        small_engine(tmp_path, options=FORCED)
