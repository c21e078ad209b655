"""How ranks choose symmetric memory's all-reduce.

They are threads, with real gloo in NCCL's place. What needs CUDA is a stand-in, and its kernel is
called through torch's own schema and makes the checks of torch's source.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as distributed

from batonkv.checkpoint.parallelism import Parallelism
from batonkv.engine.execution import small_sums
from batonkv.engine.execution.ranks import RankShard
from support.nodes import small_engine

PATIENCE = timedelta(seconds=200)


def gloo_group(file, rank):
    (store := distributed.FileStore(str(file), 2)).set_timeout(PATIENCE)
    group = distributed.ProcessGroup(distributed.PrefixStore("pair", store), rank, 2)
    gloo = distributed.ProcessGroupGloo(store, rank, 2, timedelta(seconds=20))
    group._register_backend(torch.device("cpu"), group.BackendType.GLOO, gloo)
    group._set_group_name("pair")
    return group


class Gpus:
    """The second rank alone meets `trouble`, and finds sums of `slow_from` values slower."""

    def __init__(self):
        self.trouble, self.slow_from, self.sizes = None, 2**30, []
        self.own = threading.local()

    def _meets(self, trouble):
        return self.own.group.rank() == 1 and self.trouble == trouble

    def _fail_at(self, trouble):
        if self._meets(trouble):
            raise RuntimeError(f"no {trouble}")

    def nvlinks(self):
        self._fail_at("NVML")
        return [[0, 0, 0], [0, 0, 4], [0, 0 if self._meets("NVLink") else 4, 0]]

    def empty(self, size, dtype, device):
        self._fail_at("memory")
        return torch.empty(size, dtype=dtype)

    def rendezvous(self, buffer, group):
        self._fail_at("handle")
        (store := group.get_group_store()).set(f"handle {group.rank()}", "")
        store.get(f"handle {1 - group.rank()}")

    def kernel(self, shared, own, op, group_name):
        assert (op, group_name, shared.shape, shared.dtype) == ("sum", "pair", own.shape, own.dtype)
        assert all(each.is_contiguous() and each.data_ptr() % 16 == 0 for each in (shared, own))
        self.sizes.append(own.numel())
        distributed.all_reduce(total := shared.copy_(own).clone(), group=self.own.group)
        return total + self._meets("sum")

    def seconds(self, path, device, repeats):
        is_slow = self.own.group.rank() and len(path.args[0]) >= self.slow_from
        return 2 if path.func is distributed.all_reduce else 3 if is_slow else 1

    def record(self, step):
        first = step()
        self._fail_at("capture")
        return lambda: (step(), first)[self._meets("replay")]


@pytest.fixture
def gpus(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(small_sums, "symmetric", gpus := Gpus())
    monkeypatch.setattr(small_sums, "_nvlinks", gpus.nvlinks)
    monkeypatch.setattr(small_sums, "device_seconds", gpus.seconds)
    monkeypatch.setattr(small_sums, "CudaRecorder", lambda device: gpus.record)
    monkeypatch.setattr(small_sums, "_SIZES", [64, 128, 256])
    with torch.library._scoped_library("symm_mem", "IMPL") as library:
        library.impl("one_shot_all_reduce_copy", gpus.kernel, "CPU")
        yield gpus


def on_both(gpus, folder, work=lambda shard: shard.small_sums):
    def rank(number):
        gpus.own.group = group = gloo_group(folder / "store", number)
        device = torch.device("cpu", 1 + number)
        sums = small_sums.faster_small_sums(group, device, torch.bfloat16, in_graphs=True)
        assert group.get_group_store().timeout == PATIENCE
        return work(RankShard(number, 2, device=device, splitters=group, small_sums=sums))

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(rank, range(2)))


@pytest.mark.parametrize(
    ("trouble", "said"),
    [
        ("NVLink", "NVLink does not join"),
        *((each, f"no {each}") for each in ("NVML", "memory", "handle", "capture")),
        ("sum", "64 values is not NCCL's"),
        ("replay", "256 values is not NCCL's"),
        (None, "up to 0 values"),
    ],
)
def test_one_ranks_trouble_keeps_both_on_nccl(gpus, tmp_path, monkeypatch, caplog, trouble, said):
    gpus.trouble, gpus.slow_from = trouble, 2**30 if trouble else 0
    if trouble == "handle":  # the first waits for it in vain
        monkeypatch.setattr(small_sums, "_MEETING", timedelta(milliseconds=10))
    caplog.set_level("INFO", small_sums.__name__)
    assert on_both(gpus, tmp_path) == [None, None]
    assert said in caplog.text


def test_both_take_it_for_the_sizes_at_which_both_find_it_faster(gpus, tmp_path):
    def work(shard):
        def rows():
            return (shard.rank + 1) * torch.arange(17 * 8).remainder(9).view(17, 8).bfloat16()

        # The ranks' terms may lie differently in memory.
        shifted = torch.cat([rows().new_zeros(shard.rank), rows()[0]])[shard.rank :]
        strided = rows()[:2].T.contiguous().T if shard.rank else rows()[:2]
        refused = rows(), rows()[:1].float(), rows()[0, :7], rows()[:0]
        terms = rows()[:16], shifted, strided, *refused
        expected = [3 * term / (shard.rank + 1) for term in terms]
        with torch.inference_mode():
            assert all(map(torch.equal, map(shard.sum, terms), expected))

    gpus.slow_from = 256
    on_both(gpus, tmp_path, work)
    assert sorted(gpus.sizes[-6:]) == [8, 8, 16, 16, 128, 128]


@pytest.mark.parametrize(
    ("node", "device", "dtype", "is_tried"),
    [
        (Parallelism(tensor=2), "cuda", torch.bfloat16, True),
        (Parallelism(tensor=4, pipeline=2, machines=2), "cuda", torch.float32, True),
        (Parallelism(tensor=4, pipeline=3, machines=2), "cuda", torch.bfloat16, False),
        (Parallelism(tensor=2, machines=2), "cuda", torch.bfloat16, False),
        (Parallelism(pipeline=2), "cuda", torch.bfloat16, False),
        (Parallelism(tensor=2), "cuda", torch.float16, False),
        (Parallelism(tensor=2), "cpu", torch.bfloat16, False),
    ],
)
def test_it_is_tried_only_among_the_gpus_of_one_machine(monkeypatch, node, device, dtype, is_tried):
    monkeypatch.setattr(small_sums, "faster_small_sums", lambda *arguments: arguments)
    shard = RankShard(0, node.tensor, node=node, device=torch.device(device), splitters="group")
    expected = ("group", shard.device, dtype, True) if is_tried else None
    assert shard.with_faster_sums(dtype, capture=True).small_sums == expected


@pytest.mark.parametrize("disabled", [False, True])
def test_the_model_gets_the_faster_sums_unless_the_flag_says_no(tiny_model, monkeypatch, disabled):
    faster = RankShard(device=torch.device("cpu"))
    monkeypatch.setattr("batonkv.layers.sharding.Shard.with_faster_sums", lambda *_: faster)
    monkeypatch.setattr(RankShard, "smallest", lambda _, value: value)
    engine = small_engine(tiny_model, disable_custom_all_reduce=disabled, enforce_eager=True)
    assert (engine.runner._model.shard is faster) != disabled


def test_torch_has_the_call_that_finds_nvlinks():
    try:
        links = small_sums._nvlinks()
    except RuntimeError as error:  # not a TypeError, so it has understood the arguments
        assert not torch.cuda.is_available(), error
        assert "cuda" in str(error).lower()
    else:
        assert len(links) == torch.cuda.device_count()
