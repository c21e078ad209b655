"""The engine of a model that gives vectors. It keeps nothing between steps, so it has no pool."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from hashlib import sha256

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.fingerprint import fingerprint
from ..checkpoint.pooling import Pooling
from ..checkpoint.quantization import resolve_rounding
from ..common.machine import usable_cores
from ..kernels.choice import checked_backend
from ..kernels.device import bind_thread
from ..layers.loader import Target
from ..layers.weights import RandomWeights, StoredWeights, Weights, digest_of
from ..models.model import Tier
from ..models.pooling.parts import HeadLayer, Network, Room
from ..models.pooling.registry import pooling_blueprint
from ..protocol.cluster import Fingerprint
from ..protocol.pooling import VECTOR_DTYPE, Text, in_batches
from .execution.gpu import choose_device, room_for
from .settings import EngineSettings

log = logging.getLogger(__name__)

_CPU_STEP_TOKENS, _GPU_STEP_TOKENS = 512, 8192
_CPU_WARM_UP_TOKENS = 64


@dataclass(frozen=True)
class PoolingEngine:
    network: Network
    dense: list[HeadLayer]
    device: torch.device
    room: Room
    context_tokens: int
    vocab_size: int
    fingerprint: Fingerprint
    kernels: str
    tier: Tier
    fell_back: bool  # from a fast path that failed its self-check
    warm_tokens_per_s: float = 1.0

    @torch.inference_mode()
    def run(self, texts: Sequence[Text]) -> NDArray[np.float32]:
        """A row for each, in as many steps as that takes."""
        bind_thread(self.device)
        batches = in_batches(texts, self.room.tokens, self.room.texts)
        vectors = torch.cat([self.network(batch) for batch in batches])
        for layer in self.dense:
            vectors = layer(vectors)
        return np.asarray(vectors.cpu().numpy(), VECTOR_DTYPE)


def load_pooling_engine(checkpoint: Checkpoint, settings: EngineSettings) -> PoolingEngine:
    started, pooling, dummy = time.monotonic(), checkpoint.pooling, settings.load_format == "dummy"
    assert pooling
    blueprint, dtype = (
        pooling_blueprint(checkpoint, dummy),
        checkpoint.resolve_dtype(settings.dtype),
    )
    context = checkpoint.resolve_max_model_len(settings.max_model_len)
    (device, _), threads = choose_device(settings), settings.threads or usable_cores()
    on_cpu, is_general = device.type == "cpu", blueprint.tier == "general"
    if on_cpu and is_general and settings.dtype == "auto":
        dtype = "float32"  # on most processors, torch multiplies narrower numbers far more slowly
    backend, failed = checked_backend(
        "reference" if is_general else settings.kernels,
        device,
        threads,
        lambda backend: blueprint.check_kernels(backend, getattr(torch, dtype)),
    )
    usual_tokens = _CPU_STEP_TOKENS if on_cpu else _GPU_STEP_TOKENS
    room = Room(settings.max_num_batched_tokens or usual_tokens, settings.max_num_seqs)
    kernels = "torch" if is_general else backend.name
    rounding = resolve_rounding(settings.quantization, checkpoint.quantization)
    target = Target(backend, getattr(torch, dtype), context, rounding=rounding)
    with room_for("the weights and a step", device):
        network = blueprint.build(target, room)
        dense, digest = _dense_layers(checkpoint, pooling, device, dummy)
        layout = f"none; pools {' '.join(pooling.modes) or 'for its head'}"
        identity = fingerprint(checkpoint, digest, dtype, 1, layout, target.rounding)
        engine = PoolingEngine(
            *(network, dense, device, room, context, checkpoint.config.vocab_size),
            *(identity, kernels, blueprint.tier, bool(failed)),
        )
        # A GPU that is too small for the longest text says so now.
        rate = _tokens_per_s(engine, min(_CPU_WARM_UP_TOKENS, context) if on_cpu else context)
    log.info(
        "loaded in %.1f s: %s tier, %s on %s kernels, %d threads; to %s texts of up to %d tokens",
        *(time.monotonic() - started, blueprint.tier, dtype, kernels, threads),
        *(" and ".join(pooling.tasks), context),
    )
    return replace(engine, warm_tokens_per_s=rate)


def _dense_layers(
    checkpoint: Checkpoint, pooling: Pooling, device: torch.device, dummy: bool
) -> tuple[list[HeadLayer], str]:
    """With a digest of them and of the model's own weights."""
    layers, digests = [], ["dummy" if dummy else digest_of(checkpoint.folder)]
    for each in pooling.dense:
        weights: Weights = (
            RandomWeights() if dummy else StoredWeights(checkpoint.folder / each.path)
        )
        shape = each.out_features, each.in_features
        layers.append(HeadLayer(weights, "linear", shape, device, each.activation, each.bias))
        digests += [each.activation, weights.finish()]
    return layers, sha256(msgspec.json.encode(digests)).hexdigest()


def _tokens_per_s(engine: PoolingEngine, length: int) -> float:
    texts = [Text([0] * length)]
    engine.run(texts)  # pays for lazy set-up
    began = time.perf_counter()
    engine.run(texts)
    return length / (time.perf_counter() - began)
