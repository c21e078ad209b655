"""The encoders' C++ kernels against PyTorch."""

import pytest
import torch

from batonkv.kernels.cpu.backend import CpuBackend
from batonkv.kernels.cpu.library import runnable_libraries
from batonkv.kernels.encoder import Spans, check_encoder_kernels, encoder_kernels


@pytest.fixture(scope="module", params=list(runnable_libraries()))
def backend(request):
    return CpuBackend(request.param, runnable_libraries()[request.param], threads=3)


@pytest.mark.parametrize(("heads", "dim"), [(1, 3), (3, 26), (12, 32), (2, 64), (2, 80)])
def test_they_match_pytorch_at_any_head_size(backend, heads, dim):
    check_encoder_kernels(backend, heads, dim, torch.float32)


def test_gelu_is_the_exact_one_far_into_both_tails(backend):
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e30, 1e30])])[None]
    expected = torch.nn.functional.gelu(x.double()).float()
    torch.testing.assert_close(encoder_kernels(backend).gelu(x), expected, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("lengths", [[3, 3], [5, 0], [6, -1]])
def test_texts_that_do_not_fill_the_rows_are_refused(backend, lengths):
    with pytest.raises(RuntimeError, match="text"):
        encoder_kernels(backend).attend(torch.ones(5, 12), Spans.of(lengths, backend.device), 2)
