"""What the metrics of routers and nodes have in common."""

LATENCY_BUCKETS_S = (
    *(0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.04, 0.06, 0.1, 0.15, 0.25, 0.5, 0.75),
    *(1, 1.5, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)


def _with(*bounds_s: float) -> tuple[float, ...]:
    return tuple(sorted({*LATENCY_BUCKETS_S, *bounds_s}))


# A histogram that has vLLM's name has vLLM's bounds too, so that the two can be added up.
FIRST_TOKEN_BUCKETS_S = _with(0.02, 0.08)
INTER_TOKEN_BUCKETS_S = _with(0.05, 0.075, 0.2, 0.3, 0.4)
REQUEST_BUCKETS_S = _with(0.3, 0.8, 2, 15, 30, 50, 60, 120, 240, 480, 960, 1920, 7680)
