"""Wiring one of a router's models."""

import os
import random
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry

from ..checkpoint.adapter import open_adapters
from ..checkpoint.adapter_folder import AdapterFolder
from ..checkpoint.fingerprint import tokenizer_digest
from ..checkpoint.opening import open_model
from ..common.errors import StartupError
from ..common.tls import Tls
from ..images.settings import ImageSettings
from ..protocol.connection import SECRET_VARIABLE
from ..router.fleet import LiveFleet
from ..router.pooling.queue import PoolingQueue
from ..router.served import ServedModel
from ..router.settings import FleetSettings
from ..text.request_builder import RequestBuilder
from ..text.tokenizer import Tokenizer
from .flags import ModelFlags, ProcessFlags, RouterFlags

if TYPE_CHECKING:
    from ..cluster.redis_index import RedisIndex


@dataclass(frozen=True)
class Shared:
    """What a router's models have in common."""

    tls: Tls | None
    redis: "RedisIndex | None"


def open_served_model(
    model: str, source: ModelFlags, process: ProcessFlags, router: RouterFlags, shared: Shared
) -> ServedModel:
    """It may download, so it runs off the event loop."""
    if router.rebalance and router.disaggregate == "never":
        raise StartupError(
            "--rebalance would make prefill nodes that --disaggregate never leaves idle"
        )
    checkpoint = open_model(model, source, "tokenizer")
    names, registry = tuple(process.served_model_name or [model]), CollectorRegistry()
    adapters = open_adapters(process.lora_modules or [], names, source.download_dir)
    folder = AdapterFolder(process.lora_dir) if process.lora_dir else None
    settings = FleetSettings(
        model_name=names[0],
        tokenizer_digest=tokenizer_digest(checkpoint.tokenizer_folder),
        max_model_len=checkpoint.resolve_max_model_len(process.max_model_len),
        secret=os.environ.get(SECRET_VARIABLE, "").strip(),
        tls=shared.tls,
        adapters={name: adapter.digest for name, adapter in adapters.items()},
        adapter_folder=folder,
        disaggregate=router.disaggregate,
        rebalance=router.rebalance,
        silence_s=router.node_timeout,
        node_wait_s=router.node_wait,
        queue_timeout_s=router.queue_timeout,
        startup_wait_s=router.startup_wait,
    )
    fleet = LiveFleet(settings, registry, shared.redis)
    tokenizer = Tokenizer.load(
        checkpoint.tokenizer_folder,
        router.chat_template,
        router.tool_call_parser,
        reasoning_parser=router.reasoning_parser,
        trust_remote_code=source.trust_remote_code,
        template_defaults=router.default_chat_template_kwargs,
        generates=not checkpoint.pooling,
    )
    images = ImageSettings(router.allowed_media_domains, router.max_images, router.max_image_pixels)
    builder = RequestBuilder.of_model(checkpoint, tokenizer, images)
    if router.seed is not None:
        builder = replace(builder, seeds=random.Random(router.seed))
    pooling = PoolingQueue(fleet) if checkpoint.pooling else None
    return ServedModel(names, checkpoint, builder, fleet, registry, folder, pooling=pooling)
