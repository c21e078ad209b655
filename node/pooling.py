"""A node whose model gives vectors. It has no KV, so its role does not matter."""

import asyncio
import logging
import socket
from concurrent.futures import ThreadPoolExecutor

from prometheus_client import CollectorRegistry, Counter, Gauge

from ..common.errors import ProtocolError
from ..engine.pooling import PoolingEngine
from ..protocol.bundle import WantBundle
from ..protocol.cluster import NodeInfo
from ..protocol.connection import HANDSHAKE_TIMEOUT_S, Connection
from ..protocol.messages import ToNode, Watch
from ..protocol.pooling import FEATURE, count_tokens
from .links import RouterLinks
from .pooling_core import PoolingCore
from .settings import NodeSettings
from .teaching import teach

log = logging.getLogger(__name__)

_TICK_S = 0.25
_FAREWELL_S = 0.1  # for its last report to go out, or its exit would look like a death


class PoolingNode:
    def __init__(
        self,
        engine: PoolingEngine,
        settings: NodeSettings,
        listener: socket.socket,
        registry: CollectorRegistry,
    ) -> None:
        self._engine, self._settings, self._listener = engine, settings, listener
        self.info = NodeInfo(
            boot_id=settings.boot_id,
            role=settings.role,
            peer_port=listener.getsockname()[1],
            fingerprint=engine.fingerprint,
            num_blocks=engine.room.tokens,  # of one token each: what a step holds
            context_tokens=engine.context_tokens,
            max_num_seqs=engine.room.texts,
            max_queued=settings.max_queued,
            kernels=engine.kernels,
            tier=engine.tier,
            features=[FEATURE],
            tls=settings.tls is not None,
            card=settings.card,
        )
        self.core = PoolingCore(self.info, engine.vocab_size, engine.warm_tokens_per_s)
        self._links, self._woken = RouterLinks(self.core, self._handle), asyncio.Event()
        self._totals = self._add_metrics(registry)

    async def run(self) -> None:
        """Serve until cancelled. Raises if a step fails or hangs: the process must then exit."""
        context = self._settings.tls.listening if self._settings.tls else None
        server = await asyncio.start_server(self._greet, sock=self._listener, ssl=context)
        try:
            await asyncio.gather(self._run_steps(), self._beat())
        finally:
            server.close()

    async def drain(self) -> None:
        """Take no more work, and finish the few steps' worth that it has."""
        self.core.leaving = True
        self._links.report()
        for _ in range(max(round(self._settings.grace_s / _FAREWELL_S), 1)):
            was_idle = self.core.idle
            await asyncio.sleep(_FAREWELL_S)
            if was_idle:
                return
        log.warning("the grace period is over, with work left")

    def _handle(self, message: ToNode) -> None:
        self.core.handle(message)
        self._woken.set()

    async def _run_steps(self) -> None:
        loop, thread = asyncio.get_running_loop(), ThreadPoolExecutor(1, "steps")
        while True:
            self._woken.clear()
            if not (texts := self.core.plan()):
                self._links.report()
                await self._woken.wait()
                continue
            began, step = loop.time(), loop.run_in_executor(thread, self._engine.run, texts)
            self._links.report()  # the last step's vectors travel while this one runs
            # A text is never split, so a long one gets the time of all the steps that it replaces.
            steps_worth = max(count_tokens(texts) / self._engine.room.tokens, 1)
            patience_s = self._settings.step_timeout_s * steps_worth
            # Counted in ticks, so that time spent suspended is not taken for a hung step.
            for _ in range(round(patience_s / _TICK_S)):
                if (await asyncio.wait([step], timeout=_TICK_S))[0]:
                    break
            else:
                raise TimeoutError(f"a step has run for over {patience_s:g} s")
            self.core.complete(step.result(), loop.time() - began)
            for total, more in zip(self._totals, (count_tokens(texts), len(texts), 1), strict=True):
                total.inc(more)

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            self._links.report(heartbeat=True)

    async def _greet(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = Connection(reader, writer)
        try:
            await connection.accept(self.info.boot_id, self._settings.secret)
            greeting = connection.receive(Watch | WantBundle)
            if isinstance(first := await asyncio.wait_for(greeting, HANDSHAKE_TIMEOUT_S), Watch):
                await self._links.serve(connection, first)
            else:
                await teach(connection, self._settings.pack, self._settings.secret)
        except OSError as error:
            if isinstance(error, ProtocolError):  # else the router has hung up
                log.warning("closed a connection from %s: %s", connection.peer_host, error)
        finally:
            connection.close()

    def _add_metrics(self, registry: CollectorRegistry) -> list[Counter]:
        """Those of a generating node's that mean the same here, so that it scales alike."""
        core, model, engine = self.core, self._settings.model_name, self._engine

        def gauge(name: str, meaning: str, **facts: str) -> Gauge:
            family = Gauge(name, meaning, ["model_name", *facts], registry=registry)
            return family.labels(model, *facts.values())

        for name, meaning, value in (
            ("vllm:num_requests_running", "Jobs in this step.", lambda: len(core.running)),
            ("vllm:num_requests_waiting", "Jobs waiting for a step.", lambda: len(core.waiting)),
            ("batonkv_queued_prompt_tokens", "Prompt tokens to compute.", lambda: core.tokens),
            ("batonkv_kernel_fallback", "1 if a self-check failed.", lambda: engine.fell_back),
        ):
            gauge(name, meaning).set_function(value)
        about = {"role": self.info.role, "kernels": engine.kernels, "tier": engine.tier}
        gauge("batonkv_node_info", "The node's role, kernels and model tier.", **about).set(1)
        return [
            Counter(name, meaning, ["model_name"], registry=registry).labels(model)
            for name, meaning in (
                ("vllm:prompt_tokens", "Prompt tokens of requests."),
                ("batonkv_pooled_texts", "Texts embedded, scored or classified."),
                ("batonkv_pooling_steps", "Steps that those texts shared."),
            )
        ]
