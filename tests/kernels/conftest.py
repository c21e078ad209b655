import pytest
import torch

from batonkv.kernels.choice import choose_backend
from batonkv.kernels.cpu.library import runnable_libraries
from support.devices import DEVICE


@pytest.fixture(
    scope="module", params=[*(f"cpu-{name}" for name in runnable_libraries()), "triton"]
)
def backend(request):
    if request.param != "triton":
        return choose_backend(request.param, torch.device("cpu"), 2)
    pytest.importorskip("triton", reason="Triton is built for Linux only")
    return choose_backend("triton", DEVICE, 1)
