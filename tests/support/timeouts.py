"""A hook with which pytest-timeout also ends a test that hangs in an event loop."""

import signal

import pytest


class TimedOut(pytest.fail.Exception, SystemExit):
    """A loop logs any other exception from a callback, and goes on. uvloop runs signals in one."""


@pytest.hookimpl(wrapper=True)
def pytest_timeout_set_timer():
    is_set = yield
    fail = signal.getsignal(signal.SIGALRM)

    def leave(number, frame):
        __tracebackhide__ = True
        try:
            fail(number, frame)
        except pytest.fail.Exception as failure:
            raise TimedOut(failure.msg) from None

    if callable(fail):  # else a thread keeps the time
        signal.signal(signal.SIGALRM, leave)
    return is_set
