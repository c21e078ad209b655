"""The garbage collector's settings in a process that serves."""

import gc


def settle_memory() -> None:
    """Call it once everything is loaded, so that tokens seldom wait for a collection."""
    gc.collect()
    gc.freeze()  # or full collections walk every imported module
    # By default a step of many streams sets off several, and every few steps a full one.
    gc.set_threshold(50_000)
