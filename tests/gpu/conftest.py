"""With a GPU these tests run on it. Without one, the kernels run in Triton's interpreter."""

import os
import traceback

import pytest
import torch

from support.devices import DEVICE, ON_GPU


@pytest.fixture(autouse=True)
def _leave_a_spoilt_gpu():
    """After a stray access every CUDA call fails. xdist starts a new worker for the other tests."""
    yield
    if ON_GPU and "PYTEST_XDIST_WORKER" in os.environ:
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            traceback.print_exc()
            os._exit(1)


@pytest.fixture(scope="session")
def backend():
    pytest.importorskip("triton", reason="Triton is built for Linux only")
    from batonkv.kernels.gpu.backend import H100, TritonBackend

    return TritonBackend(DEVICE, None if ON_GPU else H100)


# The interpreter's bfloat16 products are wrong.
@pytest.fixture(params=["float32", "float16", *["bfloat16"] * ON_GPU])
def dtype(request):
    return getattr(torch, request.param)
