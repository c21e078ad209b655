"""Two ways to the same result, timed on the device that will run one of them."""

import logging
import statistics
from collections.abc import Callable

import torch
from torch import Tensor

from ..device import Mark
from ..selfcheck import compare

log = logging.getLogger(__name__)

_TOLERANCE = 5e-2  # the self-check's, for bfloat16
_PAUSE_CYCLES = 20_000_000  # about 10 ms
MARGIN = 0.95  # so that noise does not decide


def device_seconds(work: Callable[[], object], device: torch.device, repeats: int = 5) -> float:
    """The median. The calls queue up behind a pause, so the time to launch them does not count."""
    work()  # which may compile
    if device.type != "cpu":
        torch.cuda._sleep(_PAUSE_CYCLES)
    marks = [Mark(device)]
    for _ in range(repeats):
        work()
        marks.append(Mark(device))
    marks[-1].wait()
    return statistics.median(map(Mark.seconds_since, marks[1:], marks))


def is_faster(what: str, challenger: Callable[[], Tensor], holder: Callable[[], Tensor]) -> bool:
    """Whether `challenger` computes what `holder` does, and in less time."""
    expected = holder()
    try:
        compare(what, challenger(), expected, _TOLERANCE)
    except Exception as error:  # a library may be built without this case
        log.warning("Doing without %s. %s: %s", what, type(error).__name__, error)
        return False
    new, old = (device_seconds(work, expected.device) for work in (challenger, holder))
    log.info("%s takes %.3f ms, against %.3f without", what, new * 1e3, old * 1e3)
    return new < MARGIN * old
