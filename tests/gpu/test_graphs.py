"""Padding a step up to its bucket. On a GPU the recordings are real CUDA graphs."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from batonkv.engine.execution.capture import checked_capture
from batonkv.engine.execution.inputs import InputBuffers
from batonkv.kernels.gpu.graphs import BucketedSteps, buckets
from batonkv.kernels.scattered import scattered_batch
from batonkv.layers.sharding import Shard
from batonkv.scheduling.settings import SchedulerSettings
from support.batches import blank_batch, staged
from support.devices import DEVICE, ON_GPU, REFERENCE, random_tensor
from support.nodes import built_model


@pytest.mark.parametrize("max_sequences", [1, 2, 3, 16, 100, 256, 4096])
def test_buckets_reach_the_largest_batch_and_waste_under_half(max_sequences):
    sizes = [each.rows for each in buckets(8192, max_sequences) if not each.prompts]
    assert sizes == sorted(set(sizes)) and sizes[-1] == min(max_sequences, 512)
    for rows in range(1, sizes[-1] + 1):
        assert min(size for size in sizes if size >= rows) < 2 * rows


@pytest.mark.parametrize(("max_rows", "max_sequences"), [(2, 1), (20, 20), (100, 3), (8192, 256)])
def test_every_small_step_with_a_prompt_has_a_bucket(max_rows, max_sequences):
    mixed = [each for each in buckets(max_rows, max_sequences) if each.prompts]
    assert all(each.rows <= max_rows and each.sequences <= max_sequences for each in mixed)
    for rows in range(2, min(max_rows, 512) + 1):
        sequences = min(rows - 1, max_sequences)
        assert any(rows <= each.rows < rows + 64 and sequences <= each.sequences for each in mixed)


def test_small_steps_are_replayed_from_the_next_bucket_up():
    largest, ran = blank_batch(600, 6, 64, 600, DEVICE), []

    def forward(batch):
        ran.append(("eager", len(batch.token_ids)))
        return batch.token_ids

    def record(step):
        out = step()
        return lambda: ran.append(("replay", len(out))) or out

    captured = BucketedSteps(forward, largest, record)
    assert ran[0] == ("eager", 512) and ran[-4:] == [("eager", size) for size in (6, 4, 2, 1)]
    ran.clear()
    for lengths in [(9, 1)], [(9, 1)] * 3, [(9, 1)] * 5, [(9, 1), (9, 2)], [(513, 513)]:
        batch = staged(scattered_batch(lengths, device=DEVICE)[0], largest)
        assert torch.equal(captured(batch), batch.token_ids)
    assert ran == [("replay", 1), ("replay", 4), ("replay", 6), ("replay", 16), ("eager", 513)]


def test_padding_rows_change_neither_the_pool_nor_the_real_rows(tiny_model, backend):
    ops = backend if ON_GPU else REFERENCE  # the interpreter would take ten times as long
    model = built_model(tiny_model, ops, torch.float32, 64)
    ours, theirs = (random_tensor(*model.kv_shape(24, 16)) for _ in range(2))
    largest = blank_batch(64, 8, 32, 64, DEVICE)
    captured = backend.capture(partial(model.forward, pool=ours), largest)
    assert torch.equal(ours, theirs)

    # Each step leaves live slots in the rows that the next one pads.
    steps = [
        [(20, 20), (30, 9)],
        [(21, 1)] * 7,
        [(40, 1)] * 5,
        [(5, 1), (33, 1), (17, 1)],
        [(2, 1)],
        [(9, 1), (40, 17), (3, 1)],
        [(7, 3)],
    ]
    for seed, lengths in enumerate(steps):
        batch, _ = scattered_batch(lengths, seed=seed, device=DEVICE)
        hidden = captured(staged(batch, largest))
        torch.testing.assert_close(hidden, model.forward(batch, theirs), rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("rounding", "replay_error", "complaint"),
    [
        (0.3, 0, None),
        (0.3, 0.15, "a replayed step"),
        (0, 0.15, "a replayed step"),
        (1, 0, "padded"),
    ],
)
def test_rounding_by_shape_is_no_fault_of_a_replay(caplog, rounding, replay_error, complaint):
    table = random_tensor(259, 8)

    def forward(batch):  # as a deep model whose products take another path for padded rows
        return table[batch.token_ids] * (1 + rounding * (len(batch.token_ids) > 3))

    def capture(forward, largest):
        return BucketedSteps(forward, largest, lambda step: lambda: step() * (1 + replay_error))

    model = SimpleNamespace(
        backend=SimpleNamespace(capture=capture),
        kv_dtype=torch.bfloat16,
        shape=SimpleNamespace(vocab_size=259),
        shard=Shard(),
    )
    limits = SchedulerSettings(8, 16, max_model_len=32, max_num_seqs=4, max_num_batched_tokens=4)
    captured = checked_capture(model, forward, InputBuffers(limits, DEVICE), limits)
    assert (captured is None) == bool(complaint) and (complaint or "") in caplog.text
