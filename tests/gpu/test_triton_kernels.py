import mmap
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.nn import functional

from batonkv.kernels import sampling
from batonkv.kernels.backend import KvScales, SamplingBatch
from batonkv.kernels.scattered import scattered_batch
from support.batches import scattered_kv
from support.devices import DEVICE, ON_GPU, REFERENCE, assert_near, random_tensor

HEAD_SIZES = [64, 80, 96, 128, 256]
# (context, new tokens): a cached prefix, lone tokens, a whole prompt.
MIXED = [(83, 21), (1, 1), (17, 17), (140, 1)]


def assert_attention(
    backend, lengths, dtype, heads=4, kv_heads=2, dim=64, block_size=16, **options
):
    batch, kv = scattered_kv(REFERENCE, lengths, block_size, kv_heads, dim, dtype)
    # Large enough for a few keys to dominate, so that one wrong key shows.
    queries = 2 * random_tensor(len(batch.slots), heads * dim, dtype=dtype)
    arguments = queries, kv, batch, dim**-0.5
    assert_near(
        backend.attention(*arguments, **options), REFERENCE.attention(*arguments, **options)
    )


@pytest.mark.parametrize("dim", HEAD_SIZES)
def test_attention_over_a_mixed_batch(backend, dtype, dim):
    assert_attention(backend, MIXED, dtype, heads=2, kv_heads=1, dim=dim)


@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 2), (9, 3), (7, 1), (20, 1)])
def test_attention_with_any_number_of_queries_to_a_kv_head(backend, heads, kv_heads):
    assert_attention(backend, [(50, 45), (20, 1), (2, 2)], torch.float16, heads, kv_heads)


@pytest.mark.parametrize("window", [1, 16, 70, 200])
def test_attention_keeps_to_its_window(backend, window):
    assert_attention(backend, [(260, 150), (300, 1), (9, 1)], torch.float16, 2, 1, window=window)


@pytest.mark.parametrize("softcap", [1.5, 50.0])
def test_attention_caps_its_scores(backend, softcap):
    lengths = [(90, 50), (200, 1), (9, 1)]
    assert_attention(backend, lengths, torch.float16, 2, 1, window=70, softcap=softcap)


@pytest.mark.parametrize("block_size", [1, 24, 256])
def test_attention_with_other_block_sizes(backend, block_size):
    assert_attention(backend, MIXED, torch.float16, 2, 1, block_size=block_size)


def test_decode_merges_the_spans_of_long_contexts(backend, dtype):
    assert_attention(backend, [(1300, 1), (128, 1), (129, 1)], dtype, heads=2, kv_heads=1)


@pytest.mark.parametrize(
    ("lengths", "window", "with_sinks", "splits"),
    [
        ([(9, 1), (400, 3), (5, 2)], None, True, 4),
        ([(258, 6)], 130, False, 2),  # some rows see nothing of the last span
    ],
)
def test_a_short_chunk_shares_its_prefix_among_programs(
    backend, lengths, window, with_sinks, splits
):
    from batonkv.kernels.gpu import prefill

    sinks = random_tensor(2) + 4 if with_sinks else None
    options = {"window": window, "sinks": sinks, "kv_scales": KvScales(0.9, 1.3)}
    with mock.patch.object(prefill, "merge", wraps=prefill.merge) as merge:
        assert_attention(backend, lengths, torch.float16, 2, 1, **options)
    assert merge.call_args.args[1].shape[2] == splits


def test_decode_lengthens_its_spans_when_the_chip_is_full(backend):
    small_chip = type(backend)(DEVICE, backend.chip._replace(processors=1))
    assert_attention(small_chip, [(2400, 1), *[(3, 1)] * 3], torch.float16, heads=2, kv_heads=1)


@pytest.mark.parametrize("lengths", [[(40, 1), (9, 1)], [(40, 1), (70, 35), (9, 1)]])
def test_spare_rows_and_sequences_change_no_real_row(backend, lengths):
    batch, kv = scattered_kv(REFERENCE, lengths, 16, 1, 64, torch.float16)
    rows = len(batch.slots)
    queries = 2 * random_tensor(rows + 3, 2 * 64, dtype=torch.float16)
    padded = replace(
        batch,
        query_starts=functional.pad(batch.query_starts, (0, 3), value=rows),
        context_lens=functional.pad(batch.context_lens, (0, 3), value=30),  # an older step's
        table_starts=functional.pad(batch.table_starts, (0, 3)),
    )
    expected = REFERENCE.attention(queries[:rows], kv, batch, 0.125)
    assert_near(backend.attention(queries, kv, padded, 0.125)[:rows], expected)


def test_equal_chunks_need_no_decode_launch(backend):
    assert_attention(backend, [(40, 5), (5, 5)], torch.float16)


@pytest.mark.skipif(not ON_GPU, reason="too slow for the interpreter")
def test_attention_at_production_sizes(backend):
    lengths = [(6000, 2048), *[(30 + 17 * i, 1) for i in range(60)], (1500, 1500), (33000, 1)]
    assert_attention(backend, lengths, torch.bfloat16, heads=32, kv_heads=8, dim=128)


@pytest.mark.parametrize("dim", HEAD_SIZES)
def test_rotary_stores_each_token_in_its_slot_and_nothing_else(backend, dtype, dim):
    batch, num_blocks = scattered_batch([(19, 4), (1, 1)], device=DEVICE)
    batch.slots[1] = -1
    qkv, cos_sin = random_tensor(5, (15 + 2 * 3) * dim, dtype=dtype), random_tensor(19, dim)
    pools = [random_tensor(num_blocks, 3, 2, 2, 16, dim, dtype=dtype) for _ in range(2)]
    assert_near(
        backend.rotate_and_store(qkv, cos_sin, pools[0][:, :, 1], batch),
        REFERENCE.rotate_and_store(qkv, cos_sin, pools[1][:, :, 1], batch),
    )
    assert_near(*pools)


def test_blocks_past_two_to_the_31_values_are_stored_read_and_copied(backend):
    shape, dtype = (2**16 + 8, 1, 16, 2, 16, 64), torch.float16
    if ON_GPU:
        pool = torch.zeros(shape, dtype=dtype, device=DEVICE)
    else:  # only the pages that are touched cost memory
        pages = mmap.mmap(-1, torch.Size(shape).numel() * 2, flags=mmap.MAP_PRIVATE)
        pool = torch.frombuffer(pages, dtype=dtype).view(shape)
    low, _ = scattered_batch([(20, 20), (1, 1)], device=DEVICE)
    high = replace(low, slots=low.slots + 2**16 * 16, block_table=low.block_table + 2**16)
    assert pool[2**16].storage_offset() >= 2**31
    qkv, cos_sin, kv = random_tensor(21, 4 * 64, dtype=dtype), random_tensor(20, 64), pool[:, :, 5]

    queries = REFERENCE.rotate_and_store(qkv, cos_sin, kv, low)
    backend.rotate_and_store(qkv, cos_sin, kv, high)
    assert_near(pool[-8:], pool[:8])
    assert_near(
        backend.attention(queries, kv, high, 0.1), REFERENCE.attention(queries, kv, low, 0.1)
    )
    backend.copy_blocks(pool, high.block_table[:1], torch.tensor([2**16 + 7], device=DEVICE))
    assert pool[-1].any() and torch.equal(pool[-1], pool[int(high.block_table[0])])


def test_copying_blocks_leaves_the_others(backend):
    pool = random_tensor(6, 3, 2, 2, 16, 40, dtype=torch.bfloat16)
    expected = pool[[0, 4, 2, 0, 4, 4]]
    # Columns of one tensor of pairs, so they are not contiguous.
    backend.copy_blocks(pool, *torch.tensor([(4, 1), (0, 3), (4, 5)], device=DEVICE).unbind(1))
    assert torch.equal(pool, expected)


@pytest.mark.parametrize("width", [64, 576, 4096])
@pytest.mark.parametrize("adds", [False, True])
def test_norm_adds_to_the_residual_in_place(backend, dtype, width, adds):
    ours, theirs = (300 * random_tensor(3, width, dtype=dtype) for _ in range(2))
    add = random_tensor(3, width, dtype=dtype, seed=1) * 100 if adds else None
    weight = random_tensor(width, seed=2)
    assert_near(
        backend.rms_norm(ours, weight, 1e-5, add), REFERENCE.rms_norm(theirs, weight, 1e-5, add)
    )
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_gated_activation(backend, dtype, activation):
    x = 2 * random_tensor(3, 2 * 1100, dtype=dtype)
    assert_near(backend.gated_activation(x, activation), REFERENCE.gated_activation(x, activation))


def draws_of(settings):
    temperature, top_k, top_p, min_p = (
        torch.tensor(settings).to(DEVICE, torch.float32).T.contiguous()
    )
    keys = torch.randint(2**63 - 1, (len(settings),), generator=torch.Generator().manual_seed(0))
    return SamplingBatch(temperature, top_k.int(), top_p, min_p, keys.to(DEVICE), True, True)


@pytest.mark.parametrize(("vocab", "repeats"), [(259, 2), (4500, 1)])
def test_sampling_draws_the_tokens_that_the_definition_does(backend, vocab, repeats):
    settings = repeats * [
        (0, 0, 1, 0),
        (1, 0, 1, 0),
        (3, 0, 1, 0),
        (5, 4, 1, 0),
        (2, 0, 0.2, 0),
        (2, 30, 0.3, 0),
        (2, 0, 1, 0.5),
        (1, vocab, 1e-9, 0),
    ]
    # Rounded as a 16-bit model's are, so that tokens tie, and some ruled out as by a grammar.
    logits = (2 * random_tensor(len(settings), vocab)).bfloat16().float()
    logits[:, ::3] = -torch.inf
    draws = draws_of(settings)
    assert backend.sample(logits, draws).tolist() == sampling.sample(logits, draws).tolist()


@pytest.mark.parametrize(("top_k", "top_p"), [(3, 1), (0, 0.35)])
def test_sampling_keeps_exactly_the_tokens_within_the_limit(backend, top_k, top_p):
    logits = -1e-6 * torch.arange(8.0, device=DEVICE).repeat(12, 1)
    tokens = backend.sample(logits, draws_of([(1, top_k, top_p, 0)] * 12))
    assert set(tokens.tolist()) == {0, 1, 2}


@pytest.mark.parametrize(("best", "searches"), [([5, 4101, 9], 0), ([5, 4101, 8197], 1)])
def test_top_k_searches_the_row_only_if_three_of_its_tokens_share_a_lane(
    backend, monkeypatch, best, searches
):
    from batonkv.kernels.gpu import sampling as kernels

    search = mock.Mock(wraps=kernels._gap_in_whole_row)
    if not ON_GPU:  # a compiled kernel cannot be watched
        monkeypatch.setattr(kernels, "_gap_in_whole_row", search)
    logits, draws = torch.full((1, 8200), -1.0, device=DEVICE), draws_of([(1, 3, 1, 0)])
    # The fourth best would win by its noise, if top-k let it in.
    fourth = int(sampling.gumbel_noise(draws.keys, 8200).argmax())
    logits[0, [*best, fourth]] = -1e-3 * torch.arange(4.0, device=DEVICE)
    (token,) = backend.sample(logits, draws).tolist()
    assert token in best and [token] == sampling.sample(logits, draws).tolist()
    assert ON_GPU or search.call_count == searches


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_broken_logits_still_give_a_token_of_the_vocabulary(backend):
    logits = torch.full((2, 100), torch.nan, device=DEVICE)
    tokens = backend.sample(logits, draws_of([(0, 0, 1, 0), (1, 5, 0.5, 0)]))
    assert all(0 <= token < 100 for token in tokens.tolist())
