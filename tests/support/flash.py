"""Stand-ins for each version of flash-attn, with its arguments and its checks."""

import sys
from itertools import pairwise
from types import SimpleNamespace

import torch
from torch.nn import functional

calls = []


def varlen(q, k, v, query_starts, key_starts, max_q, max_k, scale, causal, left):
    """What every version computes, after the checks that version 2 makes."""
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)
    assert q.dim() == 3 and k.shape == v.shape and q.stride(2) == k.stride(2) == v.stride(2) == 1
    assert q.shape[2] == k.shape[2] <= 256 and q.shape[2] % 8 == 0 and q.shape[1] % k.shape[1] == 0
    for starts, longest, tensor in (query_starts, max_q, q), (key_starts, max_k, k):
        assert starts.dtype == torch.int32 and starts.is_contiguous() and starts.device == q.device
        assert 0 < starts.diff().min() <= starts.diff().max() <= longest
        assert starts[0] == 0 and starts[-1] <= len(tensor) and tensor.isfinite().all()
    assert causal
    calls.append(key_starts.diff().tolist())
    out, spans = torch.empty_like(q), (pairwise(s.tolist()) for s in (query_starts, key_starts))
    for (q0, q1), (k0, k1) in zip(*spans, strict=True):
        keys, values = (
            t[k0:k1].float().repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v)
        )
        scores = torch.einsum("qhd,khd->hqk", q[q0:q1].float(), keys) * scale
        diagonal = (k1 - k0) - (q1 - q0)  # the mask is aligned to the bottom right
        seen = torch.ones_like(scores[0], dtype=torch.bool).tril(diagonal)
        seen = seen if left is None else seen.triu(diagonal - left)
        out[q0:q1] = torch.einsum(
            "hqk,khd->qhd", scores.where(seen, -torch.inf).softmax(-1), values
        )
    return out


def paged(q, k, v, page_table, lengths, query_starts, max_q, scale, causal, left):
    """Rows that belong to no sequence are left as they come."""
    assert page_table.dtype == lengths.dtype == torch.int32 and page_table.stride(1) == 1
    assert len(page_table) == len(lengths) == len(query_starts) - 1
    assert k.dim() == 4 and k.stride(3) == 1 and all(stride % 8 == 0 for stride in k.stride()[:3])
    assert lengths.max() <= page_table.shape[1] * k.shape[1]
    assert torch.equal(lengths > 0, query_starts.diff() > 0)
    rows = [
        (row[: -(-n // k.shape[1])], n)
        for row, n in zip(page_table, lengths.tolist(), strict=True)
        if n
    ]
    keys, values = (torch.cat([t[row].flatten(0, 1)[:n] for row, n in rows]) for t in (k, v))
    starts = (
        query_starts[: len(rows) + 1],
        functional.pad(lengths.cumsum(0)[: len(rows)], (1, 0)).int(),
    )
    return varlen(q, keys, values, *starts, max_q, int(lengths.max()), scale, causal, left)


# The arguments are those of flash-attn 2.8.3, of its `hopper` folder, and of 4.0.0b43. Later ones,
# which have defaults, are left out, so passing one fails here.
# fmt: off
def version_2(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0,
              softmax_scale=None, causal=False, window_size=(-1, -1)):
    left = window_size[0] if window_size[0] >= 0 else None
    return varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale,
                  causal, left)


def version_3(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None,
              seqused_k=None, softmax_scale=None, causal=False, qv=None, q_descale=None,
              k_descale=None, v_descale=None, window_size=(-1, -1)):
    return version_2(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, 0.0,
                     softmax_scale, causal, window_size)


def version_3_paged(q, k_cache, v_cache, *, cache_seqlens=None, page_table=None, cu_seqlens_q=None,
                    max_seqlen_q=None, softmax_scale=None, causal=False, window_size=(-1, -1),
                    num_splits=0):
    left = window_size[0] if window_size[0] >= 0 else None
    return paged(q, k_cache, v_cache, page_table, cache_seqlens, cu_seqlens_q, max_seqlen_q,
                 softmax_scale, causal, left)


def version_4(q, k, v, qv=None, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None,
              max_seqlen_k=None, min_seqlen_k=None, seqused_q=None, seqused_k=None,
              gather_kv_indices=None, page_table=None, softmax_scale=None, causal=False,
              window_size=(None, None), learnable_sink=None, softcap=0.0, num_splits=1):
    if page_table is not None:
        assert cu_seqlens_k is None
        return paged(q, k, v, page_table, seqused_k, cu_seqlens_q, max_seqlen_q, softmax_scale,
                     causal, window_size[0]), None
    return varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale,
                  causal, window_size[0]), None
# fmt: on


MODULES = {"flash_attn": version_2, "flash_attn_interface": version_3, "flash_attn.cute": version_4}


def install(monkeypatch, *names):
    calls.clear()
    for name, function in MODULES.items():
        module = SimpleNamespace(flash_attn_varlen_func=function)
        if function is version_3:
            module.flash_attn_with_kvcache = version_3_paged
        monkeypatch.setitem(sys.modules, name, module if name in names else None)
