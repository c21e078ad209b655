from unittest.mock import Mock

import pytest
import torch

from batonkv.engine.sampling.sampler import Sampler
from batonkv.protocol.generation import Sampling
from batonkv.scheduling.beams import Beam, BeamSearch
from batonkv.scheduling.step import SampleRequest

VOCAB = 2048


def search(sampling, *, whole_lists=False):
    """Its results on random logits, and the length of the longest list that a beam was given."""
    beams, longest = [Beam()], 0
    searching, random = BeamSearch(sampling, sampling.max_tokens), torch.Generator().manual_seed(0)
    backend = Mock(device=torch.device("cpu"), sample=lambda logits, _: logits.argmax(-1))
    while beams:
        logits = 3 * torch.randn(len(beams), VOCAB, generator=random)
        if whole_lists:
            scores, tokens = logits.log_softmax(-1).topk(VOCAB)
            rows = zip(tokens.tolist(), scores.tolist(), strict=True)
            lists = [list(zip(*row, strict=True)) for row in rows]
        else:
            draws = dict.fromkeys(range(len(beams)), SampleRequest(searching.draw_settings, 0, 0))
            lists = [s.logprobs.top for s in Sampler(backend, None).sample(logits, draws).read()]
        for source, (beam, likeliest) in enumerate(zip(beams, lists, strict=True)):
            searching.propose(beam, source, likeliest)
            longest = max(longest, len(likeliest))
        beams = searching.end_round()
    return searching.results(), longest


def beams_with(stops, **settings):
    stops = frozenset(range(stops))
    return Sampling(max_tokens=4, seed=0, beam_search=True, stop_token_ids=stops, **settings)


@pytest.mark.parametrize("stops", [1, 1024, 2000])
@pytest.mark.parametrize(("n", "logprobs", "min_tokens"), [(1, 20, 0), (8, None, 2), (24, 3, 0)])
def test_short_lists_find_what_the_whole_vocabulary_would(stops, n, logprobs, min_tokens):
    sampling = beams_with(stops, n=n, logprobs=logprobs, min_tokens=min_tokens)
    assert search(sampling)[0] == search(sampling, whole_lists=True)[0]


def test_many_stop_tokens_do_not_multiply_a_rounds_work(monkeypatch):
    monkeypatch.setattr("batonkv.scheduling.beams.Beam", made := Mock(wraps=Beam))
    _, longest = search(beams_with(1024, n=128))
    assert longest == 2 * 128 and made.call_count < 4 * 4 * 128
