"""Command lines that were written for vLLM."""

import json
import re
import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.main import get_command

from batonkv.checkpoint.speculation import read_speculation
from batonkv.cli.compat.rewriting import rewritten
from batonkv.cli.compat.table import ANY, TABLE
from batonkv.cli.compat.translations import TRANSLATIONS
from batonkv.cli.main import app
from batonkv.common.errors import StartupError

COMMANDS = get_command(app).commands
NIXL = """--kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}'"""


def meaning(line):
    """The values that the command would run with."""
    name, *arguments = rewritten(shlex.split(line), COMMANDS)
    return COMMANDS[name].make_context(name, arguments).params


def refusal(line):
    with pytest.raises(StartupError) as error:
        meaning(line)
    return str(error.value)


def changes(line):
    plain = meaning(f"{line.split()[0]} m")
    return {name: value for name, value in meaning(line).items() if value != plain[name]}


@pytest.mark.parametrize(
    "flags",
    [
        "--enable-auto-tool-choice --enable-chunked-prefill --enable-lora --max-cpu-loras 64",
        "--disable-log-requests --no-enable-log-requests --uvicorn-log-level=warning",
        "--kv_cache_dtype auto -pp 1 -dp 1 --no-enable-expert-parallel --async-scheduling",
        "--skip-mm-profiling --limit-mm-per-prompt.video 0 --max-model-len -1",
        "--max-model-len 8k --max-model-len auto --kv-cache-dtype fp8 --kv-cache-dtype auto",
    ],
)
def test_what_is_done_anyway_changes_nothing(flags):
    assert changes(f"serve m {flags}") == changes(f"serve {flags} m") == {}


@pytest.mark.parametrize(
    ("flags", "meant"),
    [
        ("--max-model-len 8k", {"max_model_len": 8000}),
        ("--max-model-len=8K", {"max_model_len": 8192}),
        ("--max-num-batched-tokens 2.01k", {"max_num_batched_tokens": 2010}),
        ("--dtype half --log-level DEBUG", {"dtype": "float16", "log_level": "debug"}),
        ("--load_format safetensors", {"load_format": "safetensors"}),
        ("--api-key old --api-key a 'b c'", {"api_key": "a\nb c"}),
        ("--disable-hybrid-kv-cache-manager", {"keep_whole_windows": True}),
        ("--disable-prefix-caching --swap-space 16", {"enable_prefix_caching": False}),
        ("--max-num-seq 9 --tensor_parallel=2", {"max_num_seqs": 9, "tensor_parallel_size": 2}),
        (
            "--no-enable-prefix --trust-remote",
            {"enable_prefix_caching": False, "trust_remote_code": True},
        ),
        ("--enable-chunked-prefill true --enforce-eager=True", {"enforce_eager": True}),
        ("--enable-prefix-caching False --no-overlap=false", {"enable_prefix_caching": False}),
        (
            "--default-chat-template-kwargs.enable_thinking False",
            {"default_chat_template_kwargs": {"enable_thinking": False}},
        ),
        ("--task embed", {"convert": "embed"}),
        (
            "--task score --override-pooler-config.normalize false",
            {"runner": "pooling", "pooler_config": {"normalize": False}},
        ),
        ("-dp 4 -tp 2", {"decode": 4, "tensor_parallel_size": 2}),
        ("-dp 4 -ep", {"data_parallel_size": 4, "enable_expert_parallel": True}),
        (
            "-pp 2 --nnodes 2 --node-rank 1 --headless",
            {"pipeline_parallel_size": 2, "nnodes": 2, "node_rank": 1, "headless": True},
        ),
        ("--no-async-scheduling -O0", {"overlap": False, "enforce_eager": True}),
        ("--disable-custom-all-reduce", {"disable_custom_all_reduce": True}),
        ("-cc.cudagraph_mode=NONE", {"enforce_eager": True}),
        ("--attention-backend FLASH_ATTN", {"kernels": "flash-attn"}),
        ("--num-gpu-blocks-override 99", {"num_blocks": 99}),
        ("--kv-offloading-size 2.5", {"host_cache_gib": 2.5}),
        ("-sc.method ngram -sc.num_speculative_tokens 4", {"speculative_tokens": 4}),
        (
            """-sc '{"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 4}'""",
            {"speculative_tokens": 5},
        ),
        ("-sc.method deepseek_mtp", {"speculative_config": {"method": "deepseek_mtp"}}),
        ("--structured-outputs-config.reasoning_parser qwen3", {"reasoning_parser": "qwen3"}),
        (f"--prefill 1 {NIXL}", {"prefill": 1, "kv_transport": "nixl"}),
        (
            "--kv-transfer-config.kv_connector OffloadingConnector "
            "--kv-transfer-config.kv_connector_extra_config.cpu_bytes_to_use 3G",
            {"host_cache_gib": 3},
        ),
        (
            """--lora-modules a=/x '{"name": "b", "path": "/y z", "base_model_name": "m"}'""",
            {"lora_modules": ("a=/x", "b=/y z")},
        ),
        ("--enable-lora --max-loras 4 --max-lora-rank 64", {"max_loras": 4, "max_lora_rank": 64}),
        (
            """--rope-scaling '{"factor": 4}' --hf-overrides '{"a": {"b_c": [1]}}' """
            "--hf_overrides.a.b_c+ x,y --hf-overrides.d=1.5",
            {
                "hf_overrides": {
                    "a": {"b_c": [1, "x", "y"]},
                    "d": 1.5,
                    "rope_scaling": {"factor": 4},
                }
            },
        ),
    ],
)
def test_a_flag_means_what_it_does_in_vllm(flags, meant):
    found = changes(f"serve m {flags}")
    assert {k: tuple(v) if isinstance(v, list) else v for k, v in found.items()} == meant


@pytest.mark.parametrize(
    "line",
    [
        "m --served-model-name a b --port 1",
        "m --served-model-name=a b",
        "m --served-model-name a --served-model-name b",
        "--served-model-name a b m",
        "--served-model-name a m --served-model-name b",
        "--served-model-name a b --model m",
        "--model=m --served-model-name a b",
        "--served-model-name a b -- m",
    ],
)
def test_the_model_is_found_beside_a_row_of_values(line):
    found = meaning(f"serve {line}")
    assert (found["model"], list(found["served_model_name"])) == ("m", ["a", "b"])


@pytest.mark.parametrize("spelling", ["fp8", "fp8_e4m3"])
def test_fp8_kv_has_both_of_its_names(spelling):
    assert meaning(f"serve m --kv-cache-dtype {spelling}")["kv_cache_dtype"] == "fp8"


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("command", ["serve", "decode"])
def test_neither_flag_for_ngrams_replaces_the_other(command, order):
    flags = ["-sc.method ngram", "--speculative-tokens 7"][::order]
    found = meaning(f"{command} m {' '.join(flags)}")
    with pytest.raises(StartupError, match="give only one of the two"):
        read_speculation(found["speculative_config"], found["speculative_tokens"])


def test_every_flag_that_cannot_be_honoured_is_in_one_message_with_advice():
    message = refusal("serve m --cpu-offload-gb 8 --enable-lora -dcp 2 --port 1 --enable-eplb")
    assert message.startswith("3 flags")
    for flag in ("--cpu-offload-gb 8", "--decode-context-parallel-size 2", "--enable-eplb"):
        assert f"{flag}: {TABLE[flag[2:].split()[0]].advice}." in message


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("serve m --no-enable-chunked-prefill", "--no-enable-chunked-prefill: prompts are always"),
        ("serve m --enable-lora=maybe", "takes no value"),
        ("serve m --enable-chunked-prefill False", "--no-enable-chunked-prefill: prompts are"),
        ("serve m --max-num 4", "--max-num: batonkv has no such flag"),
        ("serve m --load-format gguf", "--load-format gguf: weights"),
        ("serve m -sc.method medusa -sc.model h", "none of ngram, draft_model, eagle3, mtp"),
        ("serve m -sc.method eagle3", 'needs a "model"'),
        ("serve m -sc.method ngram -sc.num_speculative_tokens 1 -sc.more 2", "field `more`"),
        ("serve m -cc.mode=3", "never compiled"),
        ("serve m --limit-mm-per-prompt.video 1", "only text and images"),
        ("serve m --kv-transfer-config.kv_connector LMCacheConnectorV1", "--host-cache-gib"),
        ("serve m --compilation-config {", "not JSON"),
        (f"serve m {NIXL}", "behind `batonkv router`"),
        ("serve m --ssl-ca-certs ca.pem", "TLS"),
        ("serve m --max-model-length 9", "did you mean --max-model-len"),
        ("serve m -x", "-x: batonkv has no such flag"),
        ("serve m --port", "--port needs a value"),
        ("serve m --api-key.a 1", "takes no JSON"),
        ("serve --api-key a b --served-model-name c m", "put MODEL before"),
        ("decode m --tool-call-parser hermes", "give it to `batonkv serve` or `batonkv router`"),
        ("decode m -dp 2", "run more nodes"),
        ("prefill m -dp 2", "add --enable-expert-parallel"),
    ],
)
def test_a_value_that_asks_for_something_else_is_refused(line, said):
    assert said in refusal(line)


def test_a_refusal_repeats_no_secret(tmp_path):
    assert "hunter" not in refusal("decode m --hf-token hunter --api-key hunter --apikey=hunter")
    (path := tmp_path / "a.yaml").write_text("port: 1\napi-key: hunter: 2\n")
    assert "hunter" not in refusal(f"serve m --config {path}")
    assert "line 2" in refusal(f"serve m --config {path}")


def test_a_blank_key_among_several_does_not_go_unnoticed():
    with pytest.raises(Exception, match="blank"):
        meaning("serve m --api-key a ''")


def test_vllms_variable_for_the_key_guards_the_api_too(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    assert meaning("router m")["api_key"] == "theirs"
    monkeypatch.setenv("BATONKV_API_KEY", "ours")
    assert meaning("router m")["api_key"] == "ours"


CONFIG = """
model: from/file
port: 1234
max_model_len: 4K
revision: 0123
served-model-name: [no, b]
api-key: 007
no-enable-prefix-caching: true
overlap: "false"
enable-expert-parallel: false
tokenizer:

hf-overrides:
  text_config: {rope_theta: 5, use_cache: true}
"""


def test_a_config_file_gives_flags_and_the_command_line_wins(tmp_path):
    (path := tmp_path / "my config.yaml").write_text(CONFIG, encoding="utf-8-sig", newline="\r\n")
    expected = {"model": "from/file", "port": 1234, "max_model_len": 4096, "revision": "0123"}
    expected |= {"api_key": "007", "enable_prefix_caching": False, "overlap": False}
    expected["hf_overrides"] = {"text_config": {"rope_theta": 5, "use_cache": True}}
    found = changes(f"serve --config '{path}'")
    assert list(found.pop("served_model_name")) == ["no", "b"]
    assert found == expected
    found = meaning(f"serve m --port 1 --served-model-name c --async-scheduling --config='{path}'")
    assert (found["model"], found["port"], found["overlap"]) == ("m", 1, True)
    assert list(found["served_model_name"]) == ["c"]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (None, "No such file"),
        (b"- a list", "mapping"),
        (b"\xff\x00\x01", "--config"),
        (b"config: other.yaml", "another"),
        (b"hf-overrides: &a {b: *a}", "--config"),
        (b"kv-cache-dtype: fp8_e5m2\nstream-interval: 20", "2 flags"),
    ],
)
def test_a_bad_config_file_is_named(tmp_path, content, said):
    if content:
        (tmp_path / "a.yaml").write_bytes(content)
    assert said in refusal(f"serve m --config {tmp_path / 'a.yaml'}")


def test_only_flags_that_do_something_are_in_the_help():
    own = {name for c in COMMANDS.values() for option in c.params for name in option.opts}
    assert not own & {f"--{name}" for name in TABLE}
    assert rewritten(["serve", "--kv-cache-dtype=fp8_e5m2", "-h"], COMMANDS) == ["serve", "--help"]


def test_the_docs_name_each_flag_that_is_taken_and_no_other():
    docs = Path(__file__).parents[2] / "docs"
    page = (docs / "from-vllm.md").read_text().partition("## Ways to write")[2]
    named = set(re.findall(r"--(?:\[no-]|no-)?([a-z][a-z-]+)", page.replace("_", "-")))
    own = {option.opts[0][2:] for option in COMMANDS["serve"].params}
    always = {name for name, row in TABLE.items() if row.accepted is ANY or True in row.accepted}
    assert always | (TRANSLATIONS.keys() - own) <= named
    assert named <= {*own, *TABLE, *TRANSLATIONS, "model", "config", "help"}


JSON = st.recursive(
    st.none() | st.integers() | st.sampled_from(["ngram", "NONE", "OffloadingConnector"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["method", "mode", "backend", "kv_connector", "name", "path"]), inner
        )
    ),
    max_leaves=4,
)
FLAGS = st.tuples(
    st.sampled_from(["--", "--no-"]),
    st.sampled_from([*TRANSLATIONS, "hf-overrides", "enable-lora", "max-loras", "model", "port"]),
    st.sampled_from(["", "", ".a", ".a+", "=", ".a.b=1"]),
).map("".join)


@given(st.lists(FLAGS | JSON.map(json.dumps) | st.text(max_size=3), max_size=5))
def test_any_line_is_refused_clearly_or_rewritten_for_good(words):
    """The launcher's children read their rewritten flags again."""
    try:
        once = rewritten(["serve", "m", *words], COMMANDS)
    except StartupError:
        return
    assert rewritten(once, COMMANDS) == once
