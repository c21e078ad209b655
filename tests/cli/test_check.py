"""`batonkv check`."""

import sys

import pytest

from batonkv.bench.architectures.tiny import save_tiny_checkpoint
from batonkv.cli.main import main
from support.families import edited_copy
from support.pooling import save_pooling_model
from support.vision import save_vision_model


@pytest.fixture
def check(monkeypatch, capsys):
    """Gives the exit status, and the printed rows by name. The folder loses its weights first."""

    def run(folder, *flags):
        for weights in folder.glob("*.safetensors"):
            weights.unlink()
        monkeypatch.setattr(sys, "argv", ["batonkv", "check", str(folder), *flags])
        with pytest.raises(SystemExit) as ended:
            main()
        lines = capsys.readouterr().out.splitlines()
        return ended.value.code or 0, {line[:14].strip(): line[14:] for line in lines}

    return run


def test_a_tuned_model_is_described(check, tiny_model, tmp_path):
    assert check(edited_copy(tiny_model, tmp_path)) == (
        0,
        {
            "Served": "yes",
            "Architecture": "LlamaForCausalLM",
            "Tier": "tuned",
            "Context": "2,048 tokens",
            "KV a token": "256 bytes in bfloat16",
            "Tool calls": "hermes",
            "Reasoning": "none",
        },
    )


def test_a_drafter_is_described_or_refused(check, tiny_model, tmp_path):
    _, rows = check(model := edited_copy(tiny_model, tmp_path), f"-sc.model={tiny_model}")
    assert rows["Drafter"] == "a small model, LlamaForCausalLM; 256 KV bytes a token"
    assert "only n-grams" in check(model, f"-sc.model={tiny_model}", "-pp=2")[1]["Because"]
    assert check(model, "-sc.method=ngram") == check(model)
    status, rows = check(model, "-sc.method=mtp")
    assert status == 1 and "no multi-token head for LlamaForCausalLM" in rows["Because"]


def test_a_shape_is_checked_and_its_stages_are_shown(check, tiny_model, tmp_path):
    model = edited_copy(tiny_model, tmp_path)
    assert check(model, "--pipeline-parallel-size=2")[1]["Stages"] == "1, 1 layers"
    for flag, cause in (
        ("--enable-expert-parallel", "no experts"),
        ("--pipeline-layers=a", "commas"),
    ):
        status, rows = check(model, flag)
        assert status == 1 and cause in rows["Because"]


def test_a_vision_model_says_whether_it_takes_images(check, tmp_path):
    assert check(save_vision_model(tmp_path, "gemma3"))[1]["Images"] == "yes"
    (tmp_path / "preprocessor_config.json").unlink()
    assert check(tmp_path)[1]["Images"] == "no; only its text is served"


def test_an_embedder_is_described_and_cannot_be_split(check, tmp_path):
    save_pooling_model(tmp_path)
    assert check(tmp_path) == (
        0,
        {
            "Served": "yes",
            "Architecture": "BertModel",
            "Tier": "tuned",
            "Context": "130 tokens",
            "Can": "embed",
            "Vector": "48 values (mean, normalize)",
        },
    )
    assert "one device" in check(tmp_path, "-tp", "2")[1]["Because"]


def test_a_general_model_says_why_it_is_not_tuned(check, tmp_path):
    save_tiny_checkpoint("gpt2", tmp_path)
    status, rows = check(tmp_path)
    assert (status, rows["Served"]) == (0, "yes")
    assert rows["Tier"] == "general (batonkv has no code of its own for GPT2LMHeadModel)"
    assert "--chat-template" in rows["Chat"]
    for flags, cause in (["-tp=2"], "no plan for splitting"), (["--model-impl=vllm"], "no code of"):
        status, rows = check(tmp_path, *flags)
        assert (status, rows["Served"]) == (1, "no") and cause in rows["Because"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["New\nForCausalLM"]}, "has no architecture New\\x0aForCausalLM"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Own"}}, "--trust-remote-code"),
        ({"architectures": ["GPT2LMHeadModel"], "text_config": 3}, "text_config must be an object"),
    ],
)
def test_a_refusal_has_its_reason_on_one_line(check, tiny_model, tmp_path, changes, cause):
    status, rows = check(edited_copy(tiny_model, tmp_path, **changes))
    assert (status, list(rows)) == (1, ["Served", "Because"]) and cause in rows["Because"]


@pytest.mark.parametrize(
    ("changes", "cause"), [({"is_causal": False}, "causal"), ({"no_rope_layers": [1]}, "Index")]
)
def test_a_family_that_transformers_reads_is_not_taken_on_trust(check, tmp_path, changes, cause):
    save_tiny_checkpoint("smollm3", tmp_path / "whole")
    status, rows = check(edited_copy(tmp_path / "whole", tmp_path / "edited", **changes))
    assert status == 1 and cause in rows["Because"]


def test_a_folder_without_a_model_is_an_error_and_no_answer(check, tmp_path):
    assert check(tmp_path) == (2, {})


def test_a_quantised_model_says_how(check, tiny_model, tmp_path):
    assert check(edited_copy(tiny_model, tmp_path), "-q", "int4")[1]["Weights"] == "rounded to int4"
    awq = {"quant_method": "awq", "bits": 4, "group_size": 64}
    folder = edited_copy(tiny_model, tmp_path, quantization_config=awq)
    assert check(folder, "-q", "awq_marlin")[1]["Weights"] == "awq (int4 in groups of 64)"
    status, rows = check(edited_copy(tiny_model, tmp_path, quantization_config=awq | {"bits": 3}))
    assert status == 1 and "awq: bits 3 is not supported" in rows["Because"]
