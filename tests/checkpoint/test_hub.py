"""What is downloaded, and when. The hub's client reads its address once, hence the processes."""

import json
import os
import shutil
from pathlib import Path

import pytest

from batonkv.bench.processes import free_port
from support.adapters import save_adapter
from support.families import edited_copy
from support.fleet import serve
from support.forks import start_python
from support.k8s.hub import MODEL, TOKEN, Hub
from support.models import save_tiny_model

OPEN = """
import json, sys
from batonkv.checkpoint.opening import ModelSettings
from batonkv.engine.opening import open_for_engine
from batonkv.engine.settings import EngineSettings
model, source, engine = json.loads(sys.argv[1])
checkpoint = open_for_engine(model, ModelSettings(**source), EngineSettings(**engine))
print("", checkpoint.folder, checkpoint.tokenizer_folder, sep="\\n")
"""


def environment(url, home, token=TOKEN):
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    return env | {"HF_ENDPOINT": url, "HF_HOME": str(home), "HF_TOKEN": token, "no_proxy": "*"}


@pytest.fixture
def opened(tmp_path):
    def run(url, token=TOKEN, engine=None, **source):
        """The model's folder and the tokenizer's."""
        arguments, log = [json.dumps([MODEL, source, engine or {}])], tmp_path / "log"
        env = environment(url, tmp_path / "home", token)
        if start_python(OPEN, arguments, env, log, imports="import torch").wait():
            raise RuntimeError(log.read_text().splitlines()[-1])
        return [Path(line) for line in log.read_text().splitlines()[-2:]]

    return run


def names(folder):
    return {path.name for path in folder.iterdir()}


def with_files(model, folder, *added, without=()):
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns(*without))
    for name in added:
        (folder / name).write_text(name)
    return folder


def nowhere():
    return f"http://127.0.0.1:{free_port()}"


def test_a_model_that_will_be_refused_costs_no_download_of_weights(tiny_model, tmp_path, opened):
    wrong = edited_copy(tiny_model, tmp_path / "wrong", num_hidden_layers="two")
    with Hub(main=tiny_model, wrong=wrong) as hub:
        with pytest.raises(RuntimeError, match="num_hidden_layers"):
            opened(hub.url, revision="wrong")
        with pytest.raises(RuntimeError, match="--max-model-len"):
            opened(hub.url, engine={"max_model_len": 10**9})
        assert not hub.weight_downloads()
        opened(hub.url)
        assert len(hub.weight_downloads()) == 1


def test_only_what_will_be_used_is_downloaded(tiny_model, tmp_path, opened):
    spare = "pytorch_model.bin", "own.py", "spiece.model", "consolidated.safetensors"
    both = with_files(tiny_model, tmp_path / "both", *spare)
    old = with_files(both, tmp_path / "old", without=["model.safetensors", "tokenizer.json"])
    with Hub(main=both, old=old) as hub:
        assert names(opened(hub.url)[0]) == names(tiny_model)
        assert names(opened(hub.url, trust_remote_code=True)[0]) == names(tiny_model) | {"own.py"}
        expected = names(old) - {"own.py", "consolidated.safetensors"}
        with pytest.raises(RuntimeError, match="--load-format safetensors"):
            opened(hub.url, revision="old", engine={"load_format": "safetensors"})
        assert not any(path.endswith(".bin") for _, path in hub.requests)
        assert names(opened(hub.url, revision="old")[0]) == expected


@pytest.mark.parametrize("keeps_list_of_files", [True, False])
def test_a_half_full_cache_is_completed_and_a_full_one_needs_no_network(
    tmp_path, opened, keeps_list_of_files
):
    model = save_tiny_model(tmp_path / "model", max_shard_size="100KB")
    with Hub(main=model) as hub:
        folder, _ = opened(hub.url)
        for path in (folder / "generation_config.json", max(folder.glob("*.safetensors"))):
            path.resolve().unlink()
            path.unlink()
        if keeps_list_of_files:
            with pytest.raises(RuntimeError, match=r"incomplete.*generation_config\.json"):
                opened(nowhere())
        else:  # as transformers fills a cache
            shutil.rmtree(folder.parents[1] / "trees")
        assert names(opened(hub.url)[0]) == names(model)
        hub.requests.clear()
        opened(hub.url)
        assert not hub.requests
    shutil.rmtree(folder.parents[1] / "trees")
    assert opened(nowhere())[0] == folder


def test_a_gated_model_asks_for_a_token(tiny_model, opened):
    with Hub(main=tiny_model) as hub, pytest.raises(RuntimeError, match=r"is gated.*HF_TOKEN"):
        opened(hub.url, token="")


def test_a_tokenizer_of_another_revision_goes_to_the_download_dir(tiny_model, tmp_path, opened):
    bare = with_files(tiny_model, tmp_path / "bare", without=["tokenizer*"])
    place = tmp_path / "my downloads"
    with Hub(main=bare, full=tiny_model) as hub:
        model, tokenizer = opened(hub.url, tokenizer_revision="full", download_dir=str(place))
    assert model.is_relative_to(place) and tokenizer.is_relative_to(place)
    assert "model.safetensors" in names(model) - names(tokenizer)
    assert "tokenizer.json" in names(tokenizer) - names(model)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_is_served_by_its_name_on_the_hub(tiny_model, tmp_path):
    local = save_adapter(tiny_model, tmp_path / "local")
    published = with_files(local, tmp_path / "published", "adapter_model.bin", "optimizer.pt")
    flags = "--served-model-name=base", "--lora-modules", f"hub={MODEL}", f"local={local}"
    flags += (f"--download-dir={tmp_path / 'downloads'}",)
    with Hub(main=published) as hub:
        env = environment(hub.url, tmp_path / "home") | {"HF_HUB_OFFLINE": "0"}
        with serve(tiny_model, *flags, env=env) as up:
            replies = [up.complete("hello", 8, model=name) for name in ("hub", "local", "base")]
        fetched = {Path(path).name for _, path in hub.requests if "/resolve/" in path}
    texts = [reply.json()["choices"][0]["text"] for reply in replies]
    assert texts[0] == texts[1] != texts[2]
    assert fetched == {"adapter_config.json", "adapter_model.safetensors"}
    assert [path.relative_to(tmp_path).parts[0] for path in tmp_path.glob("**/models--*/refs")] == [
        "downloads"
    ]


def test_every_process_of_a_fleet_opens_the_model_alike(tiny_model, tmp_path):
    """It is served only if the router, both nodes and their ranks get all three flags."""
    broken = edited_copy(tiny_model, tmp_path / "broken", num_hidden_layers="two")
    bare = with_files(broken, tmp_path / "bare", without=["tokenizer*"])
    flags = "--revision=bare", "--tokenizer", tiny_model, '--hf-overrides={"num_hidden_layers": 2}'
    with Hub(bare=bare) as hub:
        env = environment(hub.url, tmp_path / "home") | {"HF_HUB_OFFLINE": "0"}
        env["HF_HUB_CACHE"] = str(tmp_path / "cache")
        with serve(MODEL, "--prefill=1", "-tp", 2, "--disaggregate=always", *flags, env=env) as up:
            reply = up.complete(
                "hello", 4, ignore_eos=False, structured_outputs={"regex": "[0-9]+"}
            )
        assert reply.json()["choices"][0]["text"].isdigit()
        assert reply.headers["x-batonkv-prefill-node"]
        assert len(hub.weight_downloads()) == 1
