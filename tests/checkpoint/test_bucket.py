"""Models in a real S3 server on loopback."""

import json
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from batonkv.checkpoint import bucket
from batonkv.checkpoint.files import ModelFiles
from batonkv.checkpoint.opening import ModelSettings, open_model, pinned
from batonkv.common.errors import StartupError
from support.fleet import serve, token_ids
from support.k8s.forwarder import Forwarder
from support.models import assert_greedy, ids
from support.s3 import OPEN, SECRET, s3_server

real = pytest.mark.real
NO_ACCOUNT = {"disable_oauth": True, "client_email": "", "private_key": "", "private_key_id": ""}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(server, monkeypatch):
    for name in list(os.environ):
        if name.startswith("AWS_") or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    return server


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def downloads(caplog):
    return [record.args[1] for record in caplog.records if record.msg.startswith("downloading")]


@real
def test_a_split_fleet_serves_a_model_from_a_bucket(s3, tiny_model, tmp_path):
    s3.upload(tiny_model, "served")
    flags = "--prefill=1", "--decode=1", "--disaggregate=always", f"--download-dir={tmp_path}"
    with serve("s3://models/served/", *flags) as front:
        assert_greedy(tiny_model, ids(40), token_ids(front.complete(ids(40))))
        assert front.log().count("served/model.safetensors") == 1


@real
def test_a_public_bucket_needs_no_key(s3, tmp_path, monkeypatch):
    s3.put("public/weights", b"free", OPEN)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    folder = ModelFiles("s3://open/public", download_dir=str(tmp_path)).fetch("weights")
    assert (folder / "weights").read_bytes() == b"free"


@real
def test_a_gs_folder_is_listed_and_read_by_the_xml_api(s3, tiny_model, tmp_path, monkeypatch):
    """Which Google's shares with S3. With no signing, nothing asks a metadata service."""
    s3.upload(tiny_model, "tiny", OPEN)
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GOOGLE_BASE_URL", s3.url)
    monkeypatch.setenv("GOOGLE_SKIP_SIGNATURE", "true")
    monkeypatch.setenv(
        "GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(NO_ACCOUNT | {"gcs_base_url": s3.url})
    )
    settings = ModelSettings(download_dir=str(tmp_path))
    folder = open_model("gs://open/tiny", settings, "weights").folder
    assert all((folder / p.name).read_bytes() == p.read_bytes() for p in tiny_model.iterdir())


@real
def test_only_what_is_needed_and_has_changed_is_downloaded(s3, tiny_model, tmp_path, caplog):
    caplog.set_level("INFO", bucket.log.name)
    url, settings = "s3://models/acme/tiny v2", ModelSettings(download_dir=str(tmp_path))
    s3.upload(tiny_model, "acme/tiny v2")
    s3.put("acme/tiny v2/checkpoint-5/config.json", b"{}")
    s3.put("acme/tiny v2/optimizer.pt", b"large")
    s3.put("acme/tiny v2-old/vocab.json", b"{}")
    for_router = open_model(url, settings, "tokenizer")
    assert names_in(for_router.folder) == names_in(Path(tiny_model)) - {"model.safetensors"}
    assert open_model(url, settings, "weights").folder == for_router.folder

    caplog.clear()
    s3.put("acme/tiny v2/generation_config.json", b'{"temperature": 0.25}')
    assert open_model(url, pinned(settings, for_router), "weights").folder == for_router.folder
    assert open_model(url, settings, "weights").generation_config["temperature"] == 0.25
    assert downloads(caplog) == ["generation_config.json"]


@real
def test_a_large_file_comes_whole_and_once_to_nodes_that_share_a_cache(s3, tmp_path, caplog):
    caplog.set_level("INFO", bucket.log.name)
    s3.put("large/weights", data := random.Random(0).randbytes(40 << 20 | 1))
    s3.put("large/empty", b"")

    def fetch(_):
        return ModelFiles("s3://models/large", download_dir=str(tmp_path)).fetch("*")

    with ThreadPoolExecutor(3) as threads:
        (folder,) = set(threads.map(fetch, range(3)))
    assert (folder / "weights").read_bytes() == data and (folder / "empty").read_bytes() == b""
    assert sorted(downloads(caplog)) == ["empty", "weights"]


@real
def test_a_file_that_is_replaced_after_the_listing_is_never_taken(s3, tmp_path):
    s3.put("moving/weights", b"first")
    files = ModelFiles("s3://models/moving", download_dir=str(tmp_path))
    s3.put("moving/weights", b"other")
    with pytest.raises(StartupError, match="moving/weights: it was replaced"):
        files.fetch("weights")
    folder = ModelFiles("s3://models/moving", download_dir=str(tmp_path)).fetch("weights")
    assert (folder / "weights").read_bytes() == b"other"


@real
def test_the_cache_serves_while_the_bucket_is_down(s3, tmp_path, monkeypatch, caplog):
    def fetch(name):
        return ModelFiles("s3://models/kept", download_dir=str(tmp_path)).fetch(name) / name

    s3.put("kept/weights", b"large")
    with Forwarder(lambda: ("127.0.0.1", int(s3.url.rpartition(":")[2]))) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{proxy.port}")
        for version in b"1", b"2", b"1":
            s3.put("kept/config", version)
            assert fetch("config").read_bytes() == version
        proxy.down = True
        assert fetch("config").read_bytes() == b"1" and "cached copy" in caplog.text
        with pytest.raises(StartupError, match="cannot download s3://models/kept/weights"):
            fetch("weights")


@real
@pytest.mark.parametrize(
    ("url", "secret", "problem"),
    [
        ("s3://models/nothing", SECRET, "s3://models/nothing holds no files"),
        ("s3://models/notes", SECRET, "config.json"),
        ("s3://elsewhere/tiny", SECRET, "NoSuchBucket"),
        ("s3://models/notes", "mistyped", "cannot list s3://models/notes: .*SignatureDoesNotMatch"),
        ("s3://", SECRET, "cannot open s3:"),
        ("s3://models/../up", SECRET, "holds no files"),
    ],
)
def test_a_mistake_gets_one_line_with_its_cause(s3, tmp_path, monkeypatch, url, secret, problem):
    s3.put("notes/README.md", b"Soon")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret)
    with pytest.raises(StartupError, match=problem) as error:
        open_model(url, ModelSettings(download_dir=str(tmp_path)), "config")
    assert "\n" not in str(error.value) and secret not in str(error.value)


@pytest.mark.parametrize("url", ["s3://models/tiny", "gs://models/tiny"])
def test_without_the_library_the_extra_is_named(url, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    with pytest.raises(StartupError, match=r"batonkv\[buckets\]"):
        ModelFiles(url)
