"""The recurrent layers' C++ kernels against the reference, which tests/models compares in turn."""

from dataclasses import replace

import pytest
import torch

from batonkv.kernels.cpu.backend import CpuBackend
from batonkv.kernels.cpu.hybrid import CpuHybridKernels
from batonkv.kernels.cpu.library import runnable_libraries
from support.hybrids import RECURRENCES, assert_trials_agree


@pytest.fixture(params=runnable_libraries())
def backend(request):
    return CpuBackend(request.param, runnable_libraries()[request.param], 3)


@pytest.mark.parametrize("sizes", RECURRENCES, ids=str)
def test_prompts_steps_drafts_and_beams_match(backend, sizes):
    assert_trials_agree(backend, sizes, 2e-5)


@pytest.mark.parametrize(("slot", "problem"), [(6, "past the pool"), (-1, "has no slot")])
def test_a_slot_outside_the_pool_is_refused(backend, monkeypatch, slot, problem):
    scan = CpuHybridKernels.scan

    def misled(*arguments):
        *others, batch = arguments
        return scan(*others, replace(batch, state_writes=torch.full_like(batch.slots, slot)))

    monkeypatch.setattr(CpuHybridKernels, "scan", misled)
    with pytest.raises(RuntimeError, match=problem):
        assert_trials_agree(backend, RECURRENCES[0], 2e-5)
