"""`batonkv plan`."""

import json
import os
import re
import subprocess
import sys
from itertools import product

import pytest
import torch
import yaml
from safetensors import safe_open
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from batonkv.bench.architectures.tiny import save_tiny_checkpoint
from batonkv.bench.class_sizes import class_sizes
from batonkv.bench.plan import ModelSizes, prompt_flops
from batonkv.checkpoint.checkpoint import Checkpoint
from batonkv.checkpoint.parallelism import Parallelism
from batonkv.checkpoint.reading import ConfigOptions
from batonkv.cli.main import main
from batonkv.cli.plan import model_sizes
from batonkv.kernels.reference import ReferenceBackend
from batonkv.layers.loader import Target
from batonkv.layers.sharding import Shard
from batonkv.models.registry import blueprint_of
from support.families import save_family
from support.k8s.control_plane import CHART, render
from support.k8s.hub import MODEL, TOKEN, Hub
from support.k8s.manifests import flags_of, pod_of
from support.lineages import save_lineage
from support.published import DEEPSEEK_R1, GEMMA3_27B

QWEN_72B = {
    "architectures": ["Qwen2ForCausalLM"],
    "vocab_size": 152064,
    "hidden_size": 8192,
    "intermediate_size": 29568,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "torch_dtype": "bfloat16",
}
QWEN3_32B = {
    "architectures": ["Qwen3ForCausalLM"],
    "vocab_size": 151936,
    "hidden_size": 5120,
    "intermediate_size": 25600,
    "num_hidden_layers": 64,
    "head_dim": 128,
    "max_position_embeddings": 40960,
}
MTP = ["-sc.method=mtp"]

DISTILGPT2 = {"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2", "n_layer": 6}
SMOLLM3_3B = {"architectures": ["SmolLM3ForCausalLM"], "model_type": "smollm3"}


@pytest.fixture
def plan(tmp_path, monkeypatch, capsys):
    """Gives the printed rows by name, or the error line."""

    def run(*flags, config=QWEN_72B, **overrides):
        (tmp_path / "config.json").write_text(json.dumps(config | overrides))
        monkeypatch.setattr(sys, "argv", ["batonkv", "plan", str(tmp_path), *flags])
        with pytest.raises(SystemExit) as ended:
            main()
        out, error = capsys.readouterr()
        return error if ended.value.code else {s[:26].strip(): s[26:] for s in out.splitlines()}

    return run


def test_a_72b_model_is_sized_with_the_defaults(plan):
    rows = plan()
    assert rows["KV a token"] == "327,680 bytes"
    assert rows["Weights"] == "135.4 GiB in bfloat16"  # 72.7 billion parameters
    assert (rows["Tensor-parallel size"], rows["Decode nodes"]) == ("4", "1")
    # 4 * (0.9 * 79 - 4) - 135.4 = 133 GiB, and 8,192 tokens take 2.5 GiB.
    assert rows["Requests that fit a node"] == "53 (53 at size 4, 160 at size 8)"
    assert rows["Hand-off of a request"] == "2.50 GiB, 215 ms at 100 Gbit/s"


def test_quantised_weights_are_sized_as_they_are_held(plan):
    # 70.2 billion weights in the layers, and 2.5 billion in the embedding and the head.
    assert plan("-q", "fp8")["Weights"] == "70.0 GiB in fp8"
    assert plan("-q", "int4")["Weights"] == "39.2 GiB in int4"
    awq = {"quant_method": "awq", "bits": 4, "group_size": 128}
    rows = plan("-q", "awq_marlin", "--concurrency", "4", quantization_config=awq)
    assert rows["Weights"] == "38.9 GiB in awq (int4 in groups of 128)"
    assert rows["Tensor-parallel size"] == "1"
    only_mlps = awq | {"modules_to_not_convert": ["self_attn"]}
    assert plan(quantization_config=only_mlps)["Weights"].startswith("55.5 GiB")
    assert "the checkpoint is awq" in plan("-q", "fp8", quantization_config=awq)
    uneven = {"quantization_config": awq, "intermediate_size": 29600}
    assert "cannot split 29600 inputs" in plan("-tp", "4", **uneven)


def test_windows_make_room_and_shorten_a_hand_off(plan):
    flags = "--context", "32000", "-tp", "2"
    rows, whole = (
        plan(*flags, *more, config=GEMMA3_27B) for more in ([], ["--keep-whole-windows"])
    )
    assert (
        rows["Cache groups"] == "81,920 bytes for every token; 425,984 for each of the last 1,024"
    )
    assert "Cache groups" not in whole
    fits = [each["Requests that fit a node"].split()[0] for each in (whole, rows)]
    assert fits == ["5", "28"]
    assert [each["Hand-off of a request"][:5] for each in (whole, rows)] == ["15.14", "2.86 "]


@pytest.mark.parametrize(
    ("flags", "size", "nodes"),
    [
        (["--gpu=H200"], 2, 1),
        (["--gpu=139"], 2, 1),
        (["--concurrency=53"], 4, 1),
        (["--concurrency=54"], 8, 1),
        (["--context=32768", "--concurrency=100"], 8, 3),
        (["--dtype=float32"], 8, 1),
    ],
)
def test_the_size_follows_the_gpu_and_the_load(plan, flags, size, nodes):
    rows = plan(*flags)
    assert (rows["Tensor-parallel size"], rows["Decode nodes"]) == (str(size), str(nodes))


@pytest.mark.parametrize(
    ("pin", "size", "nodes", "gpus"),
    [([], 4, 3, 12), (["-tp", "8"], 8, 2, 16), (["-tp=2"], 2, 8, 16)],
)
def test_the_fewest_gpus_are_chosen_unless_the_ranks_are_pinned(plan, pin, size, nodes, gpus):
    rows = plan("--concurrency=256", *pin, **QWEN3_32B)
    found = [int(rows[name]) for name in ("Tensor-parallel size", "Decode nodes", "Decode GPUs")]
    assert found == [size, nodes, gpus]


@pytest.mark.parametrize(
    ("flags", "nodes"),
    [
        # 7.5 prompts a second, each of 447 TFLOP in products and 54 in attention, at 494.5 a GPU.
        ([], "8 of size 1, busy 95% of the time"),
        (["--prefill-tensor-parallel-size=4"], "2 of size 4, busy 95% of the time"),
        (["--stream-rate=60"], "16 of size 1, busy 95% of the time"),
        (["--output-tokens=4096"], "2 of size 1, busy 52% of the time"),
        (["--cached-share=0.9"], "1 of size 1, busy 83% of the time"),
        # One such GPU has room for only one prompt.
        (["--gpu=76", "--gpu-tflops=989"], "4 of size 2, busy 95% of the time"),
        (["--gpu=79"], "give --gpu-tflops to size them"),
        (["--dtype=float32"], "give --gpu-tflops to size them"),
    ],
)
def test_prefill_nodes_follow_the_prompts_that_arrive(plan, flags, nodes):
    assert plan("--concurrency=256", *flags, **QWEN3_32B)["Prefill nodes"] == nodes


def test_the_work_of_a_token_is_what_torch_counts(tiny_model):
    layers = AutoModelForCausalLM.from_pretrained(tiny_model, attn_implementation="eager").model
    with FlopCounterMode(display=False) as counter:
        layers(torch.tensor([[1]]))
    flops = prompt_flops(ModelSizes.of(Checkpoint.open(tiny_model).config), 1, cached=0)
    assert flops == pytest.approx(counter.get_total_flops(), abs=64)  # but for the rotary angles


def test_fp8_kv_doubles_the_tokens_of_a_pool_and_halves_a_hand_off(plan):
    rows = plan("-tp=4", "--kv-cache-dtype=fp8")
    assert rows["KV a token"] == "163,840 bytes"
    assert rows["Hand-off of a request"].startswith("1.25 GiB")
    assert int(rows["Requests that fit a node"].split()[0]) // 2 == int(
        plan("-tp=4")["Requests that fit a node"].split()[0]
    )


def test_heads_decide_which_sizes_there_are_and_what_a_hand_off_carries(plan):
    uneven = plan("--concurrency=999", num_attention_heads=28, num_key_value_heads=4, head_dim=128)
    assert uneven["Tensor-parallel size"] == "4"
    # Two KV heads on eight GPUs are stored, and shipped, four times.
    repeated = plan("-tp=8", "--link-gbps=25", num_key_value_heads=2)
    assert repeated["KV a token"] == "81,920 bytes"
    assert repeated["Hand-off of a request"] == "2.50 GiB, 859 ms at 25 Gbit/s"


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--gpu=l4 --nnodes=1", "do not fit in 8 GPUs of 22 GiB"),
        ("--gpu=5", "do not fit in 128 GPUs of 5 GiB"),
        ("-tp=8 --nnodes=3", "--nnodes 3 cannot share 8 ranks"),
        ("--nnodes=17", "cannot be split over 17 whole machines"),
        ("-dp=2", "this model has no experts"),
        ("-tp=2", "do not fit in 2 GPUs"),
        ("--prefill-tensor-parallel-size=1", "more ranks"),
        ("-tp=6", "these can: 1, 2, 4, 8"),
        ("--output-tokens=8192", "leaves no prompt"),
        ("--gpu=tpu", "none of l4"),
        ("--gpu=nan", "none of l4"),
        ("--context=40000", "past the model's 32768"),
        ("--concurrency=0", "--concurrency"),
        ("--link-gbps=nan", "--link-gbps"),
    ],
)
def test_what_cannot_be_planned_gets_one_line(plan, flag, cause):
    (line,) = plan(*flag.split()).splitlines()
    assert cause in line


@pytest.mark.parametrize(
    ("config", "flags", "sizes", "machines"),
    [
        # 16 L4s have 253 GiB for the 135 of weights, and 8 have 126.
        (QWEN_72B, "--gpu=l4", "tensor 8 pipeline 2", 2),
        (QWEN_72B, "--gpus-per-machine=2", "tensor 2 pipeline 2", 2),
        (QWEN_72B, "--concurrency=100000", "tensor 8", 1),
        (QWEN_72B, "--nnodes=3", "tensor 8 pipeline 3", 3),
        (QWEN_72B, "-tp=16", "tensor 16", 2),
        (DEEPSEEK_R1, "--gpu=h200", "tensor 8", 1),
        # Each rank of a tensor-parallel group would hold every request's latents.
        (DEEPSEEK_R1, "--gpu=h200 --concurrency=256", "tensor 1 data 8", 1),
    ],
)
def test_a_node_spans_machines_only_if_it_must(plan, config, flags, sizes, machines):
    printed = plan(*flags.split(), config=config)["Decode flags"]
    assert " ".join(sum(re.findall(r"--(\w+)-parallel-size (\d+)", printed), ())) == sizes
    assert re.findall(r"--nnodes (\d+)", printed) == [str(machines)] * (machines > 1)


def test_the_values_for_deepseek_give_pods_those_flags_and_are_the_charts_example(plan):
    rows = plan("--concurrency=256", config=DEEPSEEK_R1)
    example = yaml.safe_load((CHART / "examples" / "deepseek-r1.yaml").read_text())
    values = [word for role in ("Prefill", "Decode") for word in rows[f"{role} values"].split()]
    planned = render({"model": example["model"]}, *values)
    for objects, role in product((planned, render(example)), ("prefill", "decode")):
        pod = pod_of(objects, role)
        flags, (container,) = flags_of(pod, LWS_LEADER_ADDRESS="leader"), pod["containers"]
        printed = rows[f"{role.title()} flags"].replace("RANK", "0").replace("HOST", "leader")
        container["args"] = [*printed.split(), "model"]
        shape = {k: v for k, v in flags_of(pod).items() if re.search("parallel|nnodes|master", k)}
        assert flags.items() >= shape.items() and shape["nnodes"] == 2


@pytest.mark.parametrize(
    ("save", "name"),
    [(save_family, "qwen3-moe"), (save_family, "llama3"), (save_lineage, "deepseek_v3")],
)
def test_the_weights_of_a_stage_and_a_replica_are_what_its_rank_holds(tmp_path, save, name):
    checkpoint = Checkpoint.open(save(tmp_path, name))
    sizes, backend = model_sizes(checkpoint), ReferenceBackend(torch.device("cpu"))
    data = 2 if sizes.shape.experts else 1
    shape = Parallelism(pipeline=2, data=data, experts=data > 1)
    for stage, layers in enumerate(shape.stages(sizes.shape)):
        target = Target(backend, torch.float32, 128, Shard(stage=stage, node=shape))
        held = blueprint_of(checkpoint).build(target).weight_bytes
        assert sizes.held_bytes("float32", shape, layers) == pytest.approx(held, rel=0.02)


def test_the_weights_are_those_of_a_real_checkpoint(tiny_model):
    with safe_open(tiny_model / "model.safetensors", "pt") as stored:
        tensors = [stored.get_tensor(name) for name in stored.keys()]  # noqa: SIM118
    matrices = sum(tensor.nbytes for tensor in tensors if tensor.ndim == 2)
    assert ModelSizes.of(Checkpoint.open(tiny_model).config).weight_bytes("float32") == matrices


def test_a_tuned_model_whose_config_transformers_reads_is_sized(plan):
    rows = plan(config=SMOLLM3_3B)
    assert rows["Weights"] == "5.7 GiB in bfloat16"  # 3.08 billion parameters
    assert rows["KV a token"] == f"{36 * 2 * 4 * 128 * 2:,} bytes"


def test_a_class_that_cannot_be_split_gets_nodes_of_one_gpu(plan):
    rows = plan("--concurrency=10000", config=DISTILGPT2)
    assert rows["KV a token"] == f"{6 * 2 * 768 * 2:,} bytes"
    assert (rows["Tensor-parallel size"], rows["Decode nodes"]) == ("1", "3")
    assert "no plan for splitting" in plan("-tp=2", config=DISTILGPT2)


def test_a_model_that_would_not_be_served_is_not_sized(plan):
    mamba = {"architectures": ["MambaForCausalLM"], "model_type": "mamba", "num_hidden_layers": 1}
    assert "MambaForCausalLM cannot be served" in plan(config=mamba)


@pytest.mark.parametrize("family", ["llama3", "qwen2", "qwen3-moe"])
def test_a_class_is_counted_as_its_familys_config_is(tmp_path, family):
    folder = save_family(tmp_path, family)
    tuned = ModelSizes.of(config := Checkpoint.open(folder).config)
    general = class_sizes(Checkpoint.open(folder, ConfigOptions("transformers")))
    tied_head = config.vocab_size * config.hidden_size * config.tie_word_embeddings
    assert general.parameters == tuned.parameters + tied_head
    assert prompt_flops(general, 100, cached=10) == prompt_flops(tuned, 100, cached=10)


@pytest.mark.parametrize("model_type", ["gpt2", "gemma3"])  # the second has a tower for images
def test_the_weights_of_a_class_are_what_a_node_holds(tmp_path, model_type):
    save_tiny_checkpoint(model_type, tmp_path)
    checkpoint = Checkpoint.open(tmp_path, ConfigOptions("transformers"))
    target = Target(ReferenceBackend(torch.device("cpu")), torch.float32, 128)
    held = blueprint_of(checkpoint).build(target).weight_bytes
    planned = class_sizes(checkpoint).weight_bytes("float32")
    assert planned == pytest.approx(held, rel=0.02)  # but for norms and biases


def test_only_the_config_is_downloaded(tiny_model, tmp_path):
    with Hub(main=tiny_model) as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN, "HF_HOME": str(tmp_path)}
        env["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
        command = [sys.executable, "-P", "-m", "batonkv.cli", "plan", MODEL]
        result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert "256 bytes" in result.stdout, result.stderr
    assert {os.path.basename(p) for _, p in hub.requests if "/resolve/" in p} == {"config.json"}


def test_a_drafter_takes_its_weights_and_kv_from_decode_nodes(plan, tmp_path):
    def pool_tokens(rows):
        return int(rows["KV pool of a node"].split()[-2].replace(",", ""))

    # DeepSeek gives it 14 billion parameters, with the copies of the embedding and the head.
    without, rows = (plan("--concurrency=256", *more, config=DEEPSEEK_R1) for more in ([], MTP))
    assert rows["Drafter"] == "11.2 GiB, and 1,152 KV bytes a token"
    assert rows["Prefill flags"] == without["Prefill flags"]
    assert "only n-grams can draft" in plan("-pp=2", "-tp=8", *MTP, config=DEEPSEEK_R1)
    assert "no multi-token head for Qwen2ForCausalLM" in plan(*MTP)

    def with_drafter(**config):
        (folder := tmp_path / "drafter").mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(QWEN_72B | config))
        return plan("-tp=4", f"-sc.model={folder}")

    # One rank holds all of a small model: 4.2 GiB, and 4 KiB beside each 80 KiB of its KV.
    rows = with_drafter(num_hidden_layers=1, vocab_size=84000)
    assert rows["Drafter"] == "4.2 GiB, and 4,096 KV bytes a token"
    assert pool_tokens(rows) == pytest.approx((133 / 4 - 4.2) * 2**20 / 84, rel=0.005)
    # Ranks share a head, which has a layer, a product of three states, and two vocabularies.
    rows = with_drafter(num_hidden_layers=1, draft_vocab_size=32000)
    assert rows["Drafter"] == "5.0 GiB, and 4,096 KV bytes a token"
    assert pool_tokens(rows) == pytest.approx((133 - 5) * 2**20 / 324, rel=0.005)
