"""Keeping a beam's list of likeliest tokens short, however many tokens would stop it."""

from itertools import groupby

import torch
from torch import Tensor

from ...kernels.device import upload
from ...scheduling.step import SampleRequest


def hide_unlikely_stops(logprobs: Tensor, draws: list[SampleRequest]) -> None:
    """Leave a beam's row only as many stop tokens as fit its list beside `n` that go on."""
    end = 0
    for sampling, beams in groupby(draw.sampling for draw in draws):
        start, end = end, end + len(list(beams))
        surplus = len(sampling.stop_token_ids) + sampling.n - (sampling.logprobs or 0)
        if sampling.beam_search and surplus > 0:
            rows = logprobs[start:end]
            stops = upload(list(sampling.stop_token_ids), torch.int64, logprobs.device)
            unlikely = rows[:, stops].topk(surplus, largest=False, sorted=False).indices
            rows.scatter_(1, stops[unlikely], -torch.inf)
