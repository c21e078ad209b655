"""The device that the GPU kernels' tests run on, and how close a kernel must come."""

import torch

from batonkv.kernels.reference import ReferenceBackend

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
REFERENCE = ReferenceBackend(DEVICE)
UCX_ON_DEVICE = {"UCX_TLS": "cuda_copy,cuda_ipc,sm,self,tcp"} if ON_GPU else {}
_TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def random_tensor(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)


def assert_near(actual, expected, equal_nan=False):
    tolerance = _TOLERANCE[expected.dtype]
    torch.testing.assert_close(
        actual, expected, rtol=tolerance, atol=tolerance, equal_nan=equal_nan
    )
