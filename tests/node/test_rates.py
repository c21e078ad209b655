import pytest

from batonkv.node.rates import RateMeter
from batonkv.protocol.cluster import Rates
from batonkv.scheduling.step import Chunk, Step


def rate_after(tokens, seconds):
    meter = RateMeter(Rates(20_000, 150_000, 0.025))
    meter.record_step(Step([Chunk(0, 0, [0] * tokens, [])], num_tokens=tokens), seconds)
    return meter.rates().compute_tokens_per_s


def test_a_step_that_only_reads_weights_does_not_lower_the_compute_rate():
    assert rate_after(50, 0.025) == 20_000
    assert rate_after(1000, 0.025) == pytest.approx(40_000)
    assert rate_after(1000, 0.1) == pytest.approx(10_000)
