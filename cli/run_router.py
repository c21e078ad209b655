"""Wiring a router."""

import asyncio
import os
import socket
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..cluster.budgets import Budgets, MemoryBudgets
from ..cluster.discovery import Discovery
from ..common.errors import StartupError
from ..common.garbage import settle_memory
from ..protocol.cluster import ModelCard
from ..router.tenancy.file import TenantFile
from ..router.tenancy.metrics import TenantMetrics
from ..router.tenancy.tenancy import Tenancy
from .bundle import RouterGroups, card_of, unpacked
from .certificates import cluster_tls, front_tls
from .extras import import_extra
from .flags import ProcessFlags, RouterFlags
from .model_flags import blaming
from .process import HttpServer, first_of, new_registry, run_process

if TYPE_CHECKING:
    from ..router.served import ServedModel


def run_router(
    models: Mapping[str, RouterGroups],
    discovery: Discovery,
    process: ProcessFlags,
    router: RouterFlags,
) -> None:
    """`process` and `router` hold for the whole router, and for the models that it learns."""
    # transformers loads torch wherever it finds it, which would triple the router's memory.
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # one text a call: no pool to wake
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")

    async def main(listener: socket.socket, stop: asyncio.Event) -> None:
        from ..router.api.settings import ApiSettings, parse_origins
        from ..router.app import create_app
        from ..router.live_catalog import LiveCatalog
        from .served_model import Shared, open_served_model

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

        registry, tenancy, shared = new_registry(), None, Shared(tls, redis)
        tenants = TenantFile(router.tenants, router.api_keys) if router.tenants else None

        def open_given() -> dict[ModelCard, "ServedModel"]:
            given = {}
            for model, flags in models.items():
                with blaming(model, models):
                    given[card_of(model, *flags[:2])] = open_served_model(model, *flags, shared)
            return given

        def open_bundle(card: ModelCard, words: list[str], folder: Path) -> "ServedModel":
            model, flags = unpacked(card, words, folder, process, router)
            return open_served_model(model, *flags, shared)

        def waiting(model_name: str, tenant: str) -> int:
            return catalog.waiting(model_name, tenant)

        stopping = asyncio.create_task(stop.wait())
        opening = asyncio.create_task(asyncio.to_thread(open_given))
        await first_of(opening, stopping)
        if stop.is_set():
            return

        if tenants:
            metrics = TenantMetrics(next(iter(opening.result())).name, registry, tenants, waiting)
            tenancy = Tenancy(tenants, _budgets(process.redis_url), metrics)
        stored = None
        if url := router.response_store:
            from ..router.stored.responses import StoredResponses, StoreSettings

            stored = StoredResponses(StoreSettings(url, router.response_expiry), tenancy)
        catalog = LiveCatalog(opening.result(), open_bundle, stored)
        api = ApiSettings(
            router.api_keys,
            parse_origins(router.allowed_origins or []),
            root_path=router.root_path,
            node_headers=router.node_headers,
        )
        tracer = export.tracer if export else None
        app = create_app(api, catalog, registry, tenancy, tracer, stored)
        settle_memory()

        upkeep = [asyncio.create_task(catalog.run(discovery))]
        upkeep += [asyncio.create_task(tenancy.run())] if tenancy else []
        front: Any = app
        if router.as_vllm:
            from .compat.one_server import WithNodeMetrics, until

            front = WithNodeMetrics(app, registry, lambda: catalog.finder.urls)
            await first_of(asyncio.create_task(until(lambda: catalog.ready)), *upkeep, stopping)
        server = HttpServer(front, process.shutdown_timeout, router.idle_timeout, https)
        http = asyncio.create_task(server.serve([listener]))
        await first_of(http, *upkeep, stopping)
        catalog.leave()
        server.should_exit = True
        await first_of(http, *upkeep)
        await catalog.close()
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
