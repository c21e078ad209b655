"""The definition of sampling: filter, add Gumbel noise, take the best.

The noise is a hash of the row's key and the token, so a draw does not depend on the batch it is in,
on the device, or on any generator's state.
"""

import torch
from torch import Tensor

from .backend import SamplingBatch

_LOW_32 = 0xFFFFFFFF


def sample(logits: Tensor, draws: SamplingBatch) -> Tensor:
    best = logits.argmax(dim=-1)
    if draws.any_random:
        greedy = draws.temperature == 0
        temperature = torch.where(greedy, 1.0, draws.temperature)[:, None]
        scores = (logits - logits.amax(dim=-1, keepdim=True)) / temperature
        if draws.any_filtered:
            scores = scores.masked_fill(scores < _lowest_kept(scores, draws), -torch.inf)
        drawn = (scores + gumbel_noise(draws.keys, logits.shape[-1])).argmax(dim=-1)
        best = torch.where(greedy, best, drawn)
    return best.to(torch.int32)


def _lowest_kept(scores: Tensor, draws: SamplingBatch) -> Tensor:
    """Each row's threshold after top-k, then top-p, then min-p. Tokens that tie with it stay."""
    vocab = scores.shape[-1]
    ranked = scores.sort(dim=-1, descending=True).values
    top_k = torch.where(draws.top_k > 0, draws.top_k.clamp(max=vocab), vocab).long()[:, None]
    kth = ranked.gather(-1, top_k - 1)
    shares = ranked.masked_fill(ranked < kth, -torch.inf).softmax(dim=-1)
    top_p = torch.where(draws.top_p < 1, draws.top_p, torch.inf)[:, None]
    before_nucleus_ends = (shares.cumsum(dim=-1) < top_p).sum(dim=-1, keepdim=True)
    nucleus = ranked.gather(-1, before_nucleus_ends.clamp(max=vocab - 1))
    return kth.maximum(nucleus).maximum(draws.min_p.log()[:, None])


def gumbel_noise(keys: Tensor, vocab: int) -> Tensor:
    tokens = torch.arange(vocab, device=keys.device)
    low, high = (keys & _LOW_32)[:, None], ((keys >> 32) & _LOW_32)[:, None]
    bits = _mix(_mix((tokens * 0x9E3779B1 + low) & _LOW_32) ^ high)
    # Large noise comes from small numbers, where float32 is dense, so rare tokens get their share.
    uniform = (((bits >> 1).float() + 0.5) / 2**31).clamp(max=1 - 2**-24)
    return -torch.log(-torch.log1p(-uniform))


def _mix(bits: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser, on int64 because torch has no uint32 arithmetic."""
    bits = ((bits ^ (bits >> 16)) * 0x85EBCA6B) & _LOW_32
    bits = ((bits ^ (bits >> 13)) * 0xC2B2AE35) & _LOW_32
    return bits ^ (bits >> 16)
