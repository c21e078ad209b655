"""Names that clients choose, in a folder that others fill."""

import json
import os

import pytest

from batonkv.checkpoint import adapter_folder
from batonkv.checkpoint.adapter import Adapter
from batonkv.checkpoint.adapter_folder import AdapterFolder
from batonkv.common.errors import StartupError

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def write(folder, weights=b"first", **config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CONFIG).write_text(json.dumps({"r": 1, "lora_alpha": 1} | config))
    (folder / WEIGHTS).write_bytes(weights)
    return folder


@pytest.fixture
def root(tmp_path):
    """Its parent, itself and a neighbour whose name starts alike all look like adapters."""
    root = write(write(tmp_path) / "adapters")
    write(root / "good")
    write(tmp_path / "adapters-private")
    return root


def test_no_name_reaches_outside(root):
    outside = root.parent / "adapters-private"
    write(root / "good" / "nested")
    (root / "link").symlink_to(outside)
    (root / "up").symlink_to("..")
    (root / "itself").symlink_to(".")
    (root / "loop").symlink_to("loop")
    for file in CONFIG, WEIGHTS:
        (write(root / file.upper()) / file).unlink()
        (root / file.upper() / file).symlink_to(outside / file)
    (write(root / "pipe") / WEIGHTS).unlink()
    os.mkfifo(root / "pipe" / WEIGHTS)
    folder = AdapterFolder(root)
    for name in [
        *("", ".", "..", "../adapters-private", "good/../../adapters-private", str(outside)),
        *(str(root / "good"), "good/", "good/nested", "..\\adapters-private", "~", "s3://bucket/a"),
        *("good\0", "good\n", "\ud800", "x" * 5000, "link", "up", "itself", "loop", "pipe"),
        *(CONFIG, CONFIG.upper(), WEIGHTS.upper()),
    ]:
        assert folder.place(name) is None and folder.digest(name) is None, repr(name)
    assert folder.names() == ["good"]


def test_odd_names_and_links_within_the_folder_work(root, tmp_path):
    write(root / "règlement 2: [a]*")
    (root / "current").symlink_to(write(root / ".versions" / "2", b"second"))
    (tmp_path / "mount").symlink_to(root)
    folder = AdapterFolder(tmp_path / "mount")
    assert folder.names() == ["current", "good", "règlement 2: [a]*"]
    assert folder.digest("current") == Adapter.open(root / ".versions" / "2").digest
    assert folder.digest("règlement 2: [a]*") == folder.digest("good") != folder.digest("current")


@pytest.mark.parametrize("settled", [False, True])
def test_a_digest_follows_the_files(root, monkeypatch, settled):
    monkeypatch.setattr(adapter_folder, "_SETTLED_NS", -(2**62) if settled else 2**62)
    folder = AdapterFolder(root)
    first = folder.digest("good")
    os.replace(write(root / ".new", b"other") / WEIGHTS, root / "good" / WEIGHTS)
    second = folder.digest("good")
    write(root / "good", b"other", lora_alpha=22)
    assert len({first, second, third := folder.digest("good")}) == 3
    if settled:  # the weights are not read again
        monkeypatch.setattr(Adapter, "open", None)
    assert folder.digest("good") == third


def test_errors_name_their_cause_but_not_the_folder(root):
    write(root / "dora", use_dora=True)
    folder = AdapterFolder(root)
    with pytest.raises(StartupError) as caught:
        folder.digest("dora")
    message = folder.explain("dora", caught.value)
    assert f"dora/{CONFIG}" in message and "use_dora" in message and str(root) not in message
    with pytest.raises(StartupError, match=r"^--lora-dir .*absent does not exist"):
        AdapterFolder(root / "absent")
