"""What a pool on a GPU asks of NIXL and of the host tier, through stand-ins for their calls."""

import os
import sys
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from batonkv.common.errors import StartupError
from batonkv.kernels.device import pin_in_place
from batonkv.kvtransfer import choice
from batonkv.kvtransfer.memory import KvMemory
from support.devices import DEVICE, ON_GPU

CACHE = "UCX_CUDA_IPC_CACHE"
OLD, NEW = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"


@pytest.fixture
def opened(monkeypatch):
    """The remote transports of a GPU's pool. NIXL's name says what UCX would have read."""

    def nixl(*arguments):
        return f"nixl, cache {os.environ.get(CACHE)}"

    def open_with(name, **variables):
        others = {k: v for k, v in os.environ.items() if k not in (CACHE, OLD, NEW)}
        memory = SimpleNamespace(pool=SimpleNamespace(is_cuda=True))
        with mock.patch.dict(os.environ, others | variables, clear=True):
            return choice.open_transports(name, memory, None, "boot")[1:]

    monkeypatch.setitem(sys.modules, "batonkv.kvtransfer.nixl", SimpleNamespace(NixlTransport=nixl))
    monkeypatch.setattr(choice, "TcpTransport", lambda *arguments: "tcp")
    return open_with


def test_ucx_keeps_no_peers_pool_mapped_unless_told_to(opened):
    assert opened("auto") == ["nixl, cache n", "tcp"]
    assert opened("nixl", **{CACHE: "y"}) == ["nixl, cache y", "tcp"]


@pytest.mark.parametrize("variable", [OLD, NEW])
def test_expandable_segments_rule_nixl_out(opened, caplog, variable):
    asked = {variable: "max_split_size_mb:512, expandable_segments: True"}
    assert opened("auto", **asked) == ["tcp"] and variable in caplog.text
    with pytest.raises(StartupError, match=f"nixl: .*expandable_segments in {variable}"):
        opened("nixl", **asked)


@pytest.mark.parametrize(
    "variables",
    [
        {NEW: "expandable_segments:True,expandable_segments:False"},
        {OLD: "max_split_size_mb:512", NEW: "expandable_segments:True"},
    ],
)
def test_an_option_that_torch_ignores_does_not(opened, variables):
    assert len(opened("nixl", **variables)) == 2


@pytest.mark.parametrize("error", [0, 2])
def test_memory_stays_pinned_while_its_owner_lives(monkeypatch, caplog, error):
    pinned, host, owner = {}, torch.zeros(3, 100, dtype=torch.int16), threading.Event()

    def register(address, size, flags):
        assert threading.current_thread() is not threading.main_thread()
        pinned.update({} if error else {address: size})
        return error

    calls = SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=pinned.pop)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: calls)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    pin_in_place(host, torch.device("cuda", 0), owner)
    assert pinned == ({} if error else {host.data_ptr(): 600})
    assert ("cannot be pinned (CUDA error 2)" in caplog.text) == bool(error)
    del owner
    assert pinned == {}


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_the_host_tier_is_pinned():
    tier = torch.zeros(3, 2**20, dtype=torch.uint8)
    memory = KvMemory(tier.to(DEVICE), tier)
    assert next(memory.runs([4])).is_pinned()
