"""Wiring a router."""

import asyncio
import os
import socket
import sys
from typing import Any

from ..checkpoint.adapter import open_adapters
from ..checkpoint.fingerprint import tokenizer_digest
from ..checkpoint.opening import open_model
from ..cluster.budgets import Budgets, MemoryBudgets
from ..cluster.discovery import Discovery
from ..common.errors import StartupError
from ..common.garbage import settle_memory
from ..protocol.connection import SECRET_VARIABLE
from ..router.fleet import LiveFleet
from ..router.settings import FleetSettings
from ..router.tenancy.file import TenantFile
from ..router.tenancy.metrics import TenantMetrics
from ..router.tenancy.tenancy import Tenancy
from .certificates import cluster_tls, front_tls
from .extras import import_extra
from .flags import ModelFlags, ProcessFlags, RouterFlags
from .process import HttpServer, first_of, new_registry, run_process


def run_router(
    model: str, source: ModelFlags, discovery: Discovery, process: ProcessFlags, router: RouterFlags
) -> None:
    # transformers loads torch wherever it finds it, which would triple the router's memory.
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # one text a call: no pool to wake
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")

    async def main(listener: socket.socket, stop: asyncio.Event) -> None:
        from ..router.app import ApiSettings, create_app, parse_origins
        from ..text.tokenizer import Tokenizer

        if router.rebalance and router.disaggregate == "never":
            raise StartupError(
                "--rebalance would make prefill nodes that --disaggregate never leaves idle"
            )
        https, tls = front_tls(router), cluster_tls(process)
        redis = None
        if process.redis_url:
            import_extra("redis", "--redis-url")
            from ..cluster.redis_index import RedisIndex

            redis = RedisIndex(process.redis_url)

        if router.response_store:
            _check_response_store(router.response_store, process.redis_url)

        export = None
        if router.otlp_traces_endpoint:
            import_extra("opentelemetry.exporter.otlp.proto.grpc", "--otlp-traces-endpoint", "otel")
            from ..router.tracing.export import Export

            export = Export(router.otlp_traces_endpoint)

        tenants = TenantFile(router.tenants, router.api_keys) if router.tenants else None
        stopping = asyncio.create_task(stop.wait())
        finding = asyncio.create_task(asyncio.to_thread(open_model, model, source, "tokenizer"))
        await first_of(finding, stopping)
        if stop.is_set():
            return

        checkpoint = finding.result()
        names, registry = tuple(process.served_model_name or [model]), new_registry()
        adapters = open_adapters(process.lora_modules or [], names, source.download_dir)
        settings = FleetSettings(
            model_name=names[0],
            tokenizer_digest=tokenizer_digest(checkpoint.tokenizer_folder),
            max_model_len=checkpoint.resolve_max_model_len(process.max_model_len),
            secret=os.environ.get(SECRET_VARIABLE, "").strip(),
            tls=tls,
            adapters={name: adapter.digest for name, adapter in adapters.items()},
            disaggregate=router.disaggregate,
            silence_s=router.node_timeout,
            node_wait_s=router.node_wait,
            queue_timeout_s=router.queue_timeout,
            startup_wait_s=router.startup_wait,
        )
        fleet = LiveFleet(settings, registry, redis)
        tokenizer = Tokenizer.load(
            checkpoint.tokenizer_folder,
            router.chat_template,
            router.tool_call_parser,
            reasoning_parser=router.reasoning_parser,
            trust_remote_code=source.trust_remote_code,
            template_defaults=router.default_chat_template_kwargs,
        )
        api = ApiSettings(
            names,
            router.api_keys,
            parse_origins(router.allowed_origins or []),
            root_path=router.root_path,
            node_headers=router.node_headers,
            seed=router.seed,
        )
        tenancy = None
        if tenants:
            waiting = fleet.queue.admission.shares.waiting_of
            metrics = TenantMetrics(names[0], registry, tenants, waiting)
            tenancy = Tenancy(tenants, _budgets(process.redis_url), metrics)
        tracer = export.tracer if export else None
        store = None
        if url := router.response_store:
            from ..router.stored.responses import StoreSettings

            store = StoreSettings(url, router.response_expiry, names[0], settings.tokenizer_digest)
        app = create_app(api, checkpoint, tokenizer, fleet, registry, tenancy, tracer, store)
        settle_memory()

        upkeep = [asyncio.create_task(fleet.nodes.run(discovery))]
        upkeep += [asyncio.create_task(tenancy.run())] if tenancy else []
        upkeep += [asyncio.create_task(fleet.rebalance())] if router.rebalance else []
        upkeep += [asyncio.create_task(app.state.stored.background.run())] if store else []
        front: Any = app
        if router.as_vllm:
            from .compat.one_server import WithNodeMetrics, until

            front = WithNodeMetrics(app, registry, lambda: fleet.nodes.urls)
            await first_of(asyncio.create_task(until(lambda: fleet.ready)), *upkeep, stopping)
        server = HttpServer(front, process.shutdown_timeout, router.idle_timeout, https)
        http = asyncio.create_task(server.serve([listener]))
        await first_of(http, *upkeep, stopping)
        fleet.leaving = server.should_exit = True
        await first_of(http, *upkeep)
        if store:
            await app.state.stored.background.hand_over()
        if tenancy:
            await tenancy.settle()
        if export:
            await export.finish()

    run_process("router", process, main)


def _check_response_store(url: str, index_url: str | None) -> None:
    import_extra("redis", "--response-store")
    from ..cluster.redis_client import Client

    where = Client(url, "stored responses", "--response-store").where
    if index_url and where == Client(index_url, "the index").where:
        raise StartupError(
            "--response-store needs a Redis of its own: that of --redis-url is meant to evict"
        )


def _budgets(redis_url: str | None) -> Budgets:
    if not redis_url:
        return MemoryBudgets()
    from ..cluster.redis_budgets import RedisBudgets

    return RedisBudgets(redis_url)
