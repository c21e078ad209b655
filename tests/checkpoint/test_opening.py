import shutil
from dataclasses import replace
from types import SimpleNamespace

from batonkv.checkpoint.checkpoint import Checkpoint
from batonkv.checkpoint.opening import folder_if_complete
from support.models import save_tiny_model


def test_a_folder_stands_for_a_name_only_if_no_weight_is_left_to_download(tmp_path):
    folder = save_tiny_model(tmp_path / "model", max_shard_size="100KB")
    checkpoint = Checkpoint.open(folder)
    assert folder_if_complete("some/name", checkpoint) == str(folder)

    with_dense_layer = replace(checkpoint, pooling=SimpleNamespace(dense=["2_Dense"]))
    assert folder_if_complete("some/name", with_dense_layer) == "some/name"
    shutil.move(max(folder.glob("*.safetensors")), folder / "pytorch_model.bin")
    assert folder_if_complete("some/name", checkpoint) == "some/name"
    (folder / "model.safetensors.index.json").unlink()
    assert folder_if_complete("some/name", checkpoint) == "some/name"
