"""`batonkv serve`: starting, restarting and stopping a router and its nodes on one machine."""

import asyncio
import logging
import os
import secrets
import signal
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from ...common.errors import StartupError
from ...common.sockets import LOOPBACK, http_url, listen, local_host
from ...protocol.connection import SECRET_VARIABLE
from ..flags import (
    API_KEY_VARIABLE,
    IDLE_TIMEOUT_VARIABLE,
    REDIS_URL_VARIABLE,
    RESPONSE_STORE_VARIABLE,
    ProcessFlags,
    RouterFlags,
)
from ..groups import as_arguments
from ..logs import LogRelay, configure_logging
from ..model_flags import ROUTER_WIDE, only
from .child import Child
from .models import ServeGroups, as_child, plan_models

log = logging.getLogger(__name__)

_BACKOFF_S = 0.25, 30.0
_STABLE_AFTER_S = 60.0
_EXIT_MARGIN_S = 2.0


def launch(
    models: Mapping[str, ServeGroups],
    process: ProcessFlags,
    router: RouterFlags,
    *,
    sample_chat: bool,
) -> None:
    configure_logging("launcher", process.log_level, process.log_format)
    if sample_chat and router.tenants and not router.api_keys:
        raise StartupError("--sample-chat needs an --api-key of its own beside --tenants")
    front = listen(process.host, process.port)
    planned = plan_models(models)
    if sample_chat and not any(model.generates for model in planned):
        raise StartupError("--sample-chat needs a model that generates")

    # Secrets travel in the environment, which other users cannot list as they can arguments.
    private = {
        API_KEY_VARIABLE: router.api_key,
        REDIS_URL_VARIABLE: process.redis_url,
        RESPONSE_STORE_VARIABLE: router.response_store,
    }
    environment = os.environ | {name: value for name, value in private.items() if value}
    environment[SECRET_VARIABLE] = os.environ.get(SECRET_VARIABLE) or secrets.token_hex(32)
    environment.pop(IDLE_TIMEOUT_VARIABLE, None)  # a flag at its default is not passed on

    nodes = []
    for model in planned:
        for arguments in model.nodes:
            # One download is shared. The last node shows it, since it also needs any drafter.
            quiet = {} if arguments is model.nodes[-1] else {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
            nodes.append(Child(arguments[0], arguments, environment | quiet, listen(LOOPBACK, 0)))
    public = replace(router, api_key=None, response_store=None, startup_wait=1e9)
    arguments = [
        "router",
        *as_arguments(*only((as_child(process), public), ROUTER_WIDE)),
        *(f"--model-flags={model.router_flags}" for model in planned),
        *(f"--node={_url(child)}" for child in nodes),
        "--",
        *models,
    ]
    # The router logs a request as it ends, which is before the sample chat has ended its line.
    chat_log = LogRelay() if sample_chat else None
    log_fd = chat_log.sink if chat_log else None
    scheme = "https" if router.ssl_certfile else "http"
    launcher = _Launcher(
        Child("router", arguments, environment, front, log_fd=log_fd), nodes, scheme
    )
    key = next(iter(router.api_keys), None)
    names = [model.name for model in sorted(planned, key=lambda model: not model.generates)]
    asyncio.run(launcher.run(process.shutdown_timeout, chat_log, names, key))


class _Launcher:
    def __init__(self, router: Child, nodes: list[Child], scheme: str) -> None:
        self._router, self._nodes, self._scheme = router, nodes, scheme
        self._ready = False
        self._stop = asyncio.Event()
        self._error: str | None = None

    async def run(
        self, grace_s: float, chat_log: LogRelay | None, names: list[str], api_key: str | None
    ) -> None:
        if chat_log:
            asyncio.get_running_loop().add_reader(chat_log.source, chat_log.pass_on)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # nohup
                asyncio.get_running_loop().add_signal_handler(number, self._interrupt, number)
        keepers = [asyncio.create_task(self._keep(child)) for child in (*self._nodes, self._router)]
        greeter = asyncio.create_task(self._greet(chat_log, names, api_key))
        await self._stop.wait()
        greeter.cancel()
        if self._ready:  # the router first: it needs the nodes to finish its streams
            await _terminate([self._router], grace_s)
            await _terminate(self._nodes, 0)
        self._kill()
        await asyncio.gather(*keepers)
        if self._error:
            raise StartupError(self._error)

    def _interrupt(self, number: int) -> None:
        if not self._stop.is_set():
            log.info("stopping once open requests have finished; Ctrl-C stops at once")
        elif number == signal.SIGINT:
            self._kill()
        self._stop.set()

    def _kill(self) -> None:
        for child in (self._router, *self._nodes):
            child.signal(signal.SIGKILL)

    async def _keep(self, child: Child) -> None:
        shortest_s, longest_s = _BACKOFF_S
        delay_s = shortest_s
        while not self._stop.is_set():
            started = time.monotonic()
            status, problem = await child.run()
            if self._stop.is_set():
                return
            ending = problem or (signal.strsignal(-status) if status < 0 else f"status {status}")
            if not self._ready:
                self._error = problem or f"the {child.name} process exited while starting: {ending}"
                self._stop.set()
                return
            if time.monotonic() - started > _STABLE_AFTER_S:
                delay_s = shortest_s
            log.warning(
                "%s at %s exited (%s); again in %g s", child.name, _url(child), ending, delay_s
            )
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stop.wait(), delay_s)
            delay_s = min(2 * delay_s, longest_s)

    async def _greet(
        self, chat_log: LogRelay | None, names: list[str], api_key: str | None
    ) -> None:
        import httpx  # only now that the children have started: it is slow to load

        from ...common.http import peer_client

        url = _url(self._router, self._scheme)
        # The port is our own, and the certificate names the address that clients use, not this one.
        async with peer_client(timeout_s=60, base_url=url, verify=False) as http:
            while not self._ready:
                await asyncio.sleep(0.02)
                with suppress(httpx.HTTPError):
                    self._ready = (await http.get("/ready")).is_success
            log.info("ready: %s/v1 serves %s", url, ", ".join(names))
            if chat_log:
                from .sample_chat import show_sample_chat

                await show_sample_chat(http, names[0], api_key, chat_log)


async def _terminate(children: list[Child], grace_s: float) -> None:
    for child in children:
        child.signal(signal.SIGTERM)
    with suppress(TimeoutError):
        async with asyncio.timeout(grace_s + _EXIT_MARGIN_S):
            for child in children:
                await child.wait()


def _url(child: Child, scheme: str = "http") -> str:
    return http_url(local_host(child.listener), child.listener.getsockname()[1], scheme)
