"""The recurrent layers' Triton kernels against the reference."""

from dataclasses import replace

import pytest

from batonkv.kernels import hybrid_choice
from batonkv.kernels.scattered import scattered_batch
from support.devices import assert_near, random_tensor
from support.hybrids import RECURRENCES, assert_trials_agree


@pytest.mark.parametrize("sizes", RECURRENCES[:2], ids=str)
def test_prompts_steps_drafts_and_beams_match(backend, sizes):
    assert_trials_agree(backend, sizes, 1e-4)


def test_a_captured_steps_spare_rows_and_sequences_touch_nothing(backend):
    r, device = RECURRENCES[0], backend.device
    layer = hybrid_choice.trial_layer(r, random_tensor, device)
    batch, _ = scattered_batch([(2, 2), (2, 2)], device=device)
    ints = batch.slots.new_tensor
    slots = {"state_reads": ints([0, 2**30]), "state_writes": ints([-1, 1, -1, -1])}
    batch = replace(batch, query_starts=ints([0, 2, 2]), **slots)
    x = random_tensor(4, r.heads * (sum(r.widths) + r.widths[2]))

    def run(ops):
        states, tails = (random_tensor(3, r.heads, *shape) for shape in r.cache().shapes)
        scanned = ops.scan(ops.convolve(x, layer, tails, batch), x, layer, states, batch)
        assert scanned.isfinite().all()
        return scanned[:2], states, tails

    kernels = hybrid_choice.hybrid_kernels(backend), hybrid_choice.HybridKernels()
    for ours, theirs in zip(*map(run, kernels), strict=True):
        assert_near(ours, theirs)
