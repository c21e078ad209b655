"""The garbage collector's settings in a process that serves."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager


def collect_seldom() -> None:
    """By default, imports spend a fifth of their time in collections that find nothing.

    A step of many streams would set off several too, and every few steps a full one.
    """
    gc.set_threshold(50_000)


@contextmanager
def lasting() -> Iterator[None]:
    """For a large import. No collection walks what it makes, then or later."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def settle_memory() -> None:
    """Call it once everything is loaded, so that tokens seldom wait for a collection."""
    gc.collect()
    gc.freeze()  # or full collections walk every imported module
    collect_seldom()


def release_freed_memory() -> None:
    """glibc keeps the large blocks that lie between small ones, and torch's seldom fit them."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
