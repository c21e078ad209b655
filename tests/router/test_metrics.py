from prometheus_client import Histogram

from batonkv.common.metrics import LATENCY_BUCKETS_S
from batonkv.router.metrics import Latencies


def test_latencies_read_as_the_library_s_histogram_would():
    ours = Latencies("wait_seconds", "A wait.", "m")
    theirs = Histogram(
        "wait_seconds", "A wait.", ["model_name"], buckets=LATENCY_BUCKETS_S, registry=None
    )
    for seconds in 0, 0.001, 0.0011, 0.04, 0.04, 1, 2560, 9999:
        ours.observe(seconds)
        theirs.labels("m").observe(seconds)
    [family], [expected] = ours.collect(), theirs.collect()
    assert family.samples == [s for s in expected.samples if not s.name.endswith("_created")]
