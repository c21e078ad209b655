"""Which GPU a node takes, and how large its pool is."""

import pytest
import torch

from batonkv.common.errors import StartupError
from batonkv.engine.execution.gpu import MemoryBudget, choose_device
from batonkv.engine.settings import EngineSettings

GIB, BLOCK = 2**30, 2**21


def pretend_gpus(monkeypatch, count):
    current = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    return current


@pytest.mark.parametrize(
    ("gpus", "device", "expected"),
    [
        (8, "auto", [(0, 0.9), (1, 0.9), (2, 0.9)]),
        (1, "cuda", [(0, 0.45), (0, 0.45)]),
        (2, "auto", [(0, 0.45), (1, 0.9), (0, 0.45)]),
        (4, "cuda:2", [(2, 0.45), (2, 0.45)]),
    ],
)
def test_nodes_get_a_gpu_each_or_split_one(monkeypatch, gpus, device, expected):
    current = pretend_gpus(monkeypatch, gpus)
    for index, (gpu, fraction) in enumerate(expected):
        settings = EngineSettings(device=device, node_index=index, node_count=len(expected))
        assert choose_device(settings) == (torch.device("cuda", gpu), fraction)
        assert current[-1].index == gpu


@pytest.mark.parametrize(("gpus", "device"), [(0, "auto"), (2, "cpu")])
def test_the_cpu_is_taken_when_asked_for_or_alone(monkeypatch, gpus, device):
    pretend_gpus(monkeypatch, gpus)
    assert choose_device(EngineSettings(device=device))[0].type == "cpu"


@pytest.mark.parametrize(
    ("gpus", "device"), [(0, "cuda"), (2, "cuda:2"), (2, "mps"), (2, "cuda:-1")]
)
def test_a_device_that_is_not_there_is_named(monkeypatch, gpus, device):
    pretend_gpus(monkeypatch, gpus)
    with pytest.raises(StartupError, match=f"--device {device}"):
        choose_device(EngineSettings(device=device))


def test_a_gpu_that_torch_cannot_start_is_not_passed_over(monkeypatch):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old\n(found version 12020).")

    pretend_gpus(monkeypatch, 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    for device in "auto", "cuda":
        with pytest.raises(StartupError, match=r"--device cpu .* too old \(found version 12020"):
            choose_device(EngineSettings(device=device))
    assert choose_device(EngineSettings(device="cpu"))[0].type == "cpu"


def test_the_pool_gets_what_weights_and_steps_leave_of_the_share(caplog):
    budget = MemoryBudget(80 * GIB, 64 * GIB, 0.5, weights=15 * GIB, working=2 * GIB)
    assert budget.num_blocks(BLOCK) * BLOCK == (40 - 15 - 2 - 1) * GIB
    assert "other processes" not in caplog.text


def test_the_pool_shrinks_to_what_other_processes_leave(caplog):
    budget = MemoryBudget(80 * GIB, 10 * GIB, 0.9, weights=15 * GIB, working=2 * GIB)
    assert budget.num_blocks(BLOCK) * BLOCK == (10 - 2 - 1) * GIB
    assert "other processes" in caplog.text


def test_a_model_that_leaves_no_room_gets_the_numbers():
    budget = MemoryBudget(80 * GIB, 9 * GIB, 0.9, weights=70 * GIB, working=2 * GIB)
    with pytest.raises(StartupError, match=r"90% of the GPU's 80.0 GiB.*70.0.*3.0.*9.0 are free"):
        budget.num_blocks(BLOCK)
