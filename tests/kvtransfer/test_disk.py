import asyncio
import fcntl
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from batonkv.common.errors import StartupError
from batonkv.kvtransfer.disk.file import DiskFile, Layout
from batonkv.kvtransfer.disk.folder import claim_folder, paths_of
from batonkv.kvtransfer.disk.keeper import saved_blocks, whole_blocks
from batonkv.kvtransfer.disk.memory import DiskMemory
from batonkv.protocol.ranks import Label
from support.fleet import eventually

A, B = b"a" * 32, b"b" * 32


@pytest.fixture
def layout(tmp_path):
    return Layout(claim_folder(tmp_path, 2), "model", rank=0, ranks=1, units=4, unit_bytes=8)


def put(layout, units, label):
    file = DiskFile(layout)
    for unit in units:
        file.write(unit, memoryview(label.name[:8]))
    file.label(units, [label] * len(units))
    return file


def found(*ranks):
    return saved_blocks([whole_blocks(layout, heads=2) for layout in ranks])


def test_blocks_come_back_newest_first_and_only_for_their_own_model(layout):
    put(layout, [0, 1], Label(A, 0, saved_at=1))
    put(layout, [2, 3], Label(B, 5, saved_at=2))
    assert found(layout) == [(1, B, 5), (0, A, 0)]
    assert DiskFile(layout).read([2, 0]) == B[:8] + A[:8]
    assert found(replace(layout, fingerprint="other")) == []
    DiskFile(replace(layout, units=2))
    assert [path.stat().st_size for path in paths_of(layout.folder, 0)] == [128, 16]
    assert found(layout) == [(0, A, 0)]


def test_a_block_that_one_rank_had_replaced_before_a_crash_is_left_out(layout):
    first, second = (replace(layout, rank=rank, ranks=2) for rank in range(2))
    for each in first, second:
        put(each, [0, 1], Label(A, 0, 1))
    assert found(first, second) == [(0, A, 0)]
    put(second, [0, 1], Label(B, 0, 2))
    assert found(first, second) == []


def test_no_flipped_bit_or_cut_in_either_file_gives_a_block(layout):
    put(layout, [0], Label(A, 0, 1))
    for path in paths_of(layout.folder, 0):
        good = path.read_bytes()
        for at in range(len(good)):
            for bad in good[:at], good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]:
                path.write_bytes(bad)
                with pytest.raises(OSError, match="damaged"):
                    DiskFile(layout).read([0])
        path.write_bytes(good)


def test_a_write_that_the_disk_lost_does_not_bring_back_the_block_before(layout):
    put(layout, [0], Label(A, 0, 1))
    before = {path: path.read_bytes() for path in paths_of(layout.folder, 0)}
    file = put(layout, [0], Label(B, 0, 2))
    for path, data in before.items():
        path.write_bytes(data)
    with pytest.raises(OSError, match="damaged"):
        file.read([0])


def test_a_hung_read_is_a_miss_that_never_reaches_the_pool(layout, monkeypatch):
    pool, freed, reads, preadv = torch.zeros(1, 8).byte(), threading.Event(), [], os.preadv
    memory = DiskMemory(pool, None, put(layout, [0], Label(A, 0, 1)))
    memory.patience_s = 0.5
    monkeypatch.setattr(os, "preadv", lambda *a: (reads.append(a), freed.wait(30), preadv(*a)))

    async def run():
        for _ in range(3):
            with pytest.raises(TimeoutError):
                await memory.copy([1], [0])
        freed.set()
        await asyncio.wrap_future(memory._overdue)
        assert len(reads) == 1 and not pool.any()
        memory.patience_s = 60
        await memory.copy([1], [0])
        assert pool.numpy().tobytes() == A[:8]

    asyncio.run(run())


def test_nodes_that_share_a_directory_get_private_folders(tmp_path):
    folders = [claim_folder(tmp_path / "new" / "kv", 1) for _ in range(2)]
    assert [folder.name for folder in folders] == ["0", "1"]
    assert not any(path.stat().st_mode & 0o077 for path in (tmp_path / "new/kv").rglob("*"))
    with pytest.raises(StartupError, match="lock: File exists"):
        claim_folder(folders[0] / "lock", 1)


def test_a_node_waits_for_the_blocks_of_one_that_is_leaving_but_not_for_ever(tmp_path, caplog):
    caplog.set_level("INFO")
    assert [claim_folder(tmp_path, 1, wait_s=600).name for _ in range(2)] == ["0", "1"]
    assert not caplog.records  # nothing was worth the wait
    (warm := tmp_path / "5").mkdir()
    paths_of(warm, 0)[0].write_bytes(bytes(64))
    with ThreadPoolExecutor(1) as threads:
        with (warm / "lock").open("w") as leaving:
            fcntl.flock(leaving, fcntl.LOCK_EX)
            assert claim_folder(tmp_path, 1, wait_s=0.2).name == "2"
            heir = threads.submit(claim_folder, tmp_path, 1, wait_s=60)
            eventually(lambda: "up to 60 s" in caplog.text)
        assert heir.result() == warm
