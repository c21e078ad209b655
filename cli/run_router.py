"""Wiring a router."""

import asyncio
import os
import socket
import sys
from typing import Any

from ..cluster.budgets import Budgets, MemoryBudgets
from ..cluster.discovery import Discovery
from ..common.errors import StartupError
from ..common.garbage import settle_memory
from ..router.fleet import LiveFleet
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
        from ..router.api.settings import ApiSettings, parse_origins
        from ..router.app import create_app
        from ..router.catalog import Catalog
        from .served_model import Shared, open_served_model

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

        def waiting(tenant: str) -> int:
            return fleet.queue.admission.shares.waiting_of(tenant)

        registry, tenancy = new_registry(), None
        if router.tenants:
            tenants = TenantFile(router.tenants, router.api_keys)
            name = (process.served_model_name or [model])[0]
            metrics = TenantMetrics(name, registry, tenants, waiting)
            tenancy = Tenancy(tenants, _budgets(process.redis_url), metrics)
        shared = Shared(tls, redis)
        stopping = asyncio.create_task(stop.wait())
        opening = asyncio.create_task(
            asyncio.to_thread(open_served_model, model, source, process, router, shared)
        )
        await first_of(opening, stopping)
        if stop.is_set():
            return

        served = opening.result()
        fleet = served.fleet
        assert isinstance(fleet, LiveFleet)
        api = ApiSettings(
            router.api_keys,
            parse_origins(router.allowed_origins or []),
            root_path=router.root_path,
            node_headers=router.node_headers,
        )
        tracer = export.tracer if export else None
        stored = None
        if url := router.response_store:
            from ..router.stored.responses import StoredResponses, StoreSettings

            stored = StoredResponses(StoreSettings(url, router.response_expiry), tenancy)
            background = stored.add(served, fleet.settings.tokenizer_digest)
        app = create_app(api, Catalog([served]), registry, tenancy, tracer, stored)
        settle_memory()

        upkeep = [asyncio.create_task(fleet.nodes.run(discovery))]
        upkeep += [asyncio.create_task(tenancy.run())] if tenancy else []
        upkeep += [asyncio.create_task(fleet.rebalance())] if router.rebalance else []
        upkeep += [asyncio.create_task(background.run())] if stored else []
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
        if stored:
            await background.hand_over()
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
