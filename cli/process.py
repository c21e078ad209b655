"""What every serving process does: listen, log, hear signals, and exit without delay."""

import asyncio
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import uvicorn
import uvloop
from prometheus_client import CollectorRegistry, ProcessCollector, disable_created_metrics

from ..common.errors import RankLostError, StartupError
from ..common.sockets import allow_many_sockets, listen
from ..common.tls import Tls
from .connection import HttpConnection
from .flags import IDLE_TIMEOUT_S, ProcessFlags
from .logs import configure_logging, print_error

log = logging.getLogger(__name__)

Main = Callable[[socket.socket, asyncio.Event], Coroutine[Any, Any, None]]


def run_process(name: str, flags: ProcessFlags, main: Main) -> NoReturn:
    """Run `main` with the HTTP socket, and an event that asks it to stop."""
    allow_many_sockets()
    lifeline = None if flags.lifeline_fd is None else socket.socket(fileno=flags.lifeline_fd)
    if lifeline:
        threading.Thread(target=_die_with_launcher, args=[lifeline], daemon=True).start()

    async def run() -> NoReturn:
        try:
            inherited = flags.listen_fd
            listener = (
                socket.socket(fileno=inherited) if inherited else listen(flags.host, flags.port)
            )
            configure_logging(
                f"{name}:{listener.getsockname()[1]}", flags.log_level, flags.log_format
            )
            await main(listener, _stop_on_signal())
        except StartupError as error:
            if lifeline:  # the launcher prints it once, however many of us fail alike
                lifeline.sendall(str(error).encode(errors="replace"))
            else:
                print_error(str(error))
            _exit(2)
        except RankLostError as error:
            log.error("exiting: %s", error)
            _exit(1)
        except Exception:
            log.exception("exiting after a failure")
            _exit(1)
        _exit(0)

    uvloop.run(run())
    raise AssertionError


def new_registry() -> CollectorRegistry:
    disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    return registry


class HttpServer(uvicorn.Server):
    def __init__(
        self, app: Any, grace_s: float, idle_s: int = IDLE_TIMEOUT_S, tls: Tls | None = None
    ) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                http=HttpConnection,
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,
                server_header=False,
                timeout_keep_alive=idle_s,
                timeout_graceful_shutdown=round(grace_s),
            )
        )
        if tls:  # uvicorn's own context would never see a renewal
            self.config.load()
            self.config.ssl = tls.listening

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `run_process` has them


async def first_of(*work: Any) -> None:
    """Wait until one is done, and raise its error. The others go on."""
    done, _ = await asyncio.wait(work, return_when=asyncio.FIRST_COMPLETED)
    for task in done:
        task.result()


def _stop_on_signal() -> asyncio.Event:
    stop = asyncio.Event()

    def interrupt() -> None:
        if stop.is_set():
            _exit(130)
        stop.set()

    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, interrupt)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    return stop


def _die_with_launcher(lifeline: socket.socket) -> None:
    try:
        lifeline.recv(1)
    finally:
        _exit(1)


def _exit(status: int) -> NoReturn:
    """Without waiting for a download, a step or a transfer that another thread is stuck in."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)
