from unittest.mock import Mock

from prometheus_client import CollectorRegistry, Histogram

from batonkv.common.metrics import LATENCY_BUCKETS_S
from batonkv.node.metrics import NodeMetrics
from batonkv.router.metrics import Latencies, RouterMetrics


def test_latencies_read_as_the_library_s_histogram_would():
    ours = Latencies("wait_seconds", "A wait.", "m", LATENCY_BUCKETS_S)
    theirs = Histogram(
        "wait_seconds", "A wait.", ["model_name"], buckets=LATENCY_BUCKETS_S, registry=None
    )
    for seconds in 0, 0.001, 0.0011, 0.04, 0.04, 1, 2560, 9999:
        ours.observe(seconds)
        theirs.labels("m").observe(seconds)
    [family], [expected] = ours.collect(), theirs.collect()
    assert family.samples == [s for s in expected.samples if not s.name.endswith("_created")]


VLLMS_BOUNDS = {
    "time_to_first_token": "0.001 0.005 0.01 0.02 0.04 0.06 0.08 0.1 0.25 0.5 0.75 1.0 2.5 5.0 7.5 "
    "10.0 20.0 40.0 80.0 160.0 640.0 2560.0",
    "inter_token_latency": "0.01 0.025 0.05 0.075 0.1 0.15 0.2 0.3 0.4 0.5 0.75 1.0 2.5 5.0 7.5 "
    "10.0 20.0 40.0 80.0",
    "e2e_request_latency": "0.3 0.5 0.8 1.0 1.5 2.0 2.5 5.0 10.0 15.0 20.0 30.0 40.0 50.0 60.0 "
    "120.0 240.0 480.0 960.0 1920.0 7680.0",
}
VLLMS_BOUNDS["request_queue_time"] = VLLMS_BOUNDS["e2e_request_latency"]


def test_a_histogram_with_vllms_name_has_vllms_buckets():
    RouterMetrics("m", registry := CollectorRegistry())
    node = NodeMetrics(Mock())
    served = {family.name: family for family in (*registry.collect(), *node._queue_time.collect())}
    ours = {
        name: {sample.labels.get("le") for sample in family.samples}
        for name, family in served.items()
        if name.startswith("vllm:") and family.type == "histogram"
    }
    assert len(ours) == len(VLLMS_BOUNDS)
    for name, bounds in VLLMS_BOUNDS.items():
        assert ours[f"vllm:{name}_seconds"] >= set(bounds.split())
