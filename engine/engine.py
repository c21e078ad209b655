"""Building an engine: a model on its kernels, a pool, and the settings that follow from them."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from ..checkpoint.adapter import Adapter
from ..checkpoint.cache_layout import CacheLayout, cache_layout
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.config import ModelShape
from ..checkpoint.files import weight_files
from ..checkpoint.fingerprint import fingerprint
from ..checkpoint.parallelism import ONE_RANK, Parallelism
from ..common.errors import StartupError
from ..common.machine import usable_cores
from ..kernels.choice import checked_backend, tune_backend
from ..kernels.selfcheck import check_kernels
from ..layers.kv_format import KvFormat, stored_kv_scales
from ..layers.loader import Target
from ..layers.sharding import Shard
from ..models.model import Model, Tier
from ..models.registry import blueprint_of
from ..protocol.cluster import Fingerprint
from ..protocol.generation import Sampling
from ..protocol.groups import pages_a_block, pages_a_snapshot, pages_to_run
from ..scheduling.settings import SchedulerSettings
from ..scheduling.sizing import with_state_slots, within
from ..scheduling.step import Chunk, SampleRequest, Step
from .execution.gpu import choose_device, measure_memory, room_for
from .execution.images import Vision, load_vision
from .execution.lora import Adapters
from .execution.memory import allocate_pool, default_num_blocks
from .execution.runner import Runner
from .proposers.loading import block_bytes, checked_drafter, load_drafter
from .sampling.grammar import Grammars
from .settings import EngineSettings

log = logging.getLogger(__name__)

_CPU_WARM_UP_TOKENS, _GPU_WARM_UP_TOKENS = 64, 2048  # enough to be bound by the matrix products
_CPU_CHEAP_STEP_TOKENS, _GPU_CHEAP_STEP_TOKENS = 24, 128  # few enough not to be


@dataclass(frozen=True)
class Engine:
    config: ModelShape
    runner: Runner
    grammars: Grammars
    pool: Tensor
    limits: SchedulerSettings
    fingerprint: Fingerprint
    kernels: str
    overlap: bool
    warm_rates: tuple[float, float]  # prompt tokens a second, and seconds a decode step
    fell_back: bool = False  # from a fast path that failed its self-check
    adapters: dict[str, str] = field(default_factory=dict)  # digests, by name
    tier: Tier = "tuned"
    lora: Adapters | None = None
    vision: Vision | None = None
    node: Parallelism = ONE_RANK
    layout: CacheLayout | None = None  # of a page with all its layers


def load_engine(
    checkpoint: Checkpoint,
    settings: EngineSettings,
    adapters: Mapping[str, Adapter] | None = None,
    shard: Shard | None = None,
) -> Engine:
    """With several ranks, each calls this at the same time, since their steps must keep pace."""
    started, adapters, shard = time.monotonic(), adapters or {}, shard or Shard()
    grammars = Grammars(checkpoint)
    dtype = checkpoint.resolve_dtype(settings.dtype)
    max_model_len = checkpoint.resolve_max_model_len(settings.max_model_len)
    (device, gpu_fraction), threads = choose_device(settings), settings.threads or usable_cores()
    dummy = settings.load_format == "dummy"
    blueprint = blueprint_of(checkpoint, dummy, settings.quantization)
    speculation = settings.speculation
    drafting = checked_drafter(speculation, checkpoint, blueprint, shard.node, dummy)
    own_shape = shard.own_heads(blueprint.uses.shape)
    fp8_kv = settings.kv_cache_dtype == "fp8"
    kv = KvFormat(fp8_kv, stored_kv_scales(checkpoint.folder) if fp8_kv and not dummy else {})
    check = partial(
        check_kernels,
        uses=replace(blueprint.uses, shape=own_shape, fp8_kv=fp8_kv),
        dtype=getattr(torch, dtype),
        block_size=settings.block_size,
    )
    backend, failed = checked_backend(settings.kernels, device, threads, check)
    if shard.smallest(len(failed)) < len(failed):  # ranks must pad their steps alike
        raise StartupError(
            f"the {failed[-1]} kernels failed their self-check on rank {shard.in_node} but not on "
            f"every rank; check its device, or use --kernels {backend.name}"
        )
    with room_for("timing its kernels", device):
        tune_backend(backend, **check.keywords, ranks=shard.size)
        if not settings.disable_custom_all_reduce:
            shard = shard.with_faster_sums(getattr(torch, dtype), not settings.enforce_eager)
    with room_for("the weights" if dummy else _describe_weights(checkpoint), device):
        target = Target(
            backend, getattr(torch, dtype), max_model_len, shard, blueprint.rounding, kv
        )
        model, vision = blueprint.build(target), load_vision(checkpoint, target, dummy)

    value_bytes, whole_windows = model.kv_dtype.itemsize, settings.keep_whole_windows
    layout = cache_layout(model.shape, settings.block_size, value_bytes, shard.size, whole_windows)
    own = layout.of_stage(shard.layers(model.shape))
    model.layout, page_bytes = None if layout.is_plain else own, own.page_bytes(shard.size)
    limits = SchedulerSettings(
        num_blocks=settings.num_blocks or 0,
        block_size=settings.block_size,
        max_model_len=max_model_len,
        max_num_seqs=settings.max_num_seqs,
        max_num_batched_tokens=settings.max_num_batched_tokens
        or (512 if device.type == "cpu" else 8192),
        enable_prefix_caching=settings.enable_prefix_caching,
        speculative_tokens=speculation.num_speculative_tokens if speculation else 0,
        adapter_slots=settings.max_loras if settings.enable_lora else 0,
        tower=vision.digest if vision else "",
        whole_images=bool(vision and vision.attends_both_ways),
        cheap_step_tokens=_CPU_CHEAP_STEP_TOKENS
        if device.type == "cpu"
        else _GPU_CHEAP_STEP_TOKENS,
        stages=shard.stages,
        idle_slots=int(shard.replicas > 1),
        groups=layout.groups,
    )
    if shard.stage:
        model.expect_rows(limits.max_num_batched_tokens)
    limits = with_state_slots(limits)
    lora = drafter = None
    if speculation and drafting:
        with room_for("the drafter", device):
            drafter, limits = load_drafter(drafting, speculation, model, target, limits)
    if adapters or limits.adapter_slots:
        with room_for("the adapters", device):
            lora = Adapters(model, adapters.values(), limits, settings.max_lora_rank)
    if not limits.num_blocks:
        extras = lora, vision, drafter
        pages = _pages_that_fit(model, limits, page_bytes, settings, gpu_fraction, *extras)
        limits = _within(limits, shard.smallest(pages), page_bytes)
    pool_gib = limits.arena_pages * page_bytes / 2**30
    with room_for(f"{limits.num_blocks} KV blocks ({pool_gib:.1f} GiB) and a step", device):
        shape = model.kv_shape(limits.arena_pages, limits.block_size)
        flags = "--num-blocks" + " with --max-num-seqs" * bool(limits.state_slots)
        pool = allocate_pool(shape, model.kv_dtype, device, flags)
        capture = not settings.enforce_eager
        runner = Runner(model, pool, limits, capture, grammars, lora, vision, drafter)
        warm_rates = _warm_up(
            runner, limits, _CPU_WARM_UP_TOKENS if pool.is_cpu else _GPU_WARM_UP_TOKENS
        )
    token_bytes = page_bytes * pages_a_block(limits.groups) // limits.block_size
    longest_pages = pages_to_run(limits.groups, limits.blocks_for(max_model_len))
    log.info(
        "loaded in %.1f s: %s tier, %s on %s kernels, %d threads; %d KV bytes a token, "
        "%d blocks (%.2f GiB), room for %.1f requests of %d tokens",
        *(time.monotonic() - started, blueprint.tier, dtype, backend.name, threads, token_bytes),
        *(limits.num_blocks, pool_gib),
        *(limits.num_pages / longest_pages, max_model_len),
    )
    kv_layout = backend.kv_layout + blueprint.kv_note + kv.note + layout.note
    identity = fingerprint(
        checkpoint, model.weights_digest, dtype, limits.block_size, kv_layout, target.rounding
    )
    return Engine(
        model.shape,
        runner,
        grammars,
        pool[: limits.num_pages],
        limits,
        identity,
        backend.name,
        settings.overlap,
        warm_rates,
        fell_back=bool(failed) or runner.capture_failed or bool(lora and lora.fell_back),
        adapters={name: adapter.digest for name, adapter in adapters.items()},
        tier=blueprint.tier,
        lora=lora,
        vision=vision,
        node=shard.node,
        layout=layout,
    )


def _within(wanted: SchedulerSettings, pages: int, page_bytes: int) -> SchedulerSettings:
    limits = within(wanted, pages)
    state_mib = pages_a_snapshot(limits.groups) * page_bytes / 2**20
    if not limits.num_blocks:
        states = f", after a few recurrent states of {state_mib:.0f} MiB" if state_mib else ""
        raise StartupError(f"no memory is left for KV in {pages * page_bytes:,} bytes{states}")
    if limits.max_num_seqs < wanted.max_num_seqs:
        log.info("%d sequences at once, as a state takes %.0f MiB", limits.max_num_seqs, state_mib)
    return limits


def _describe_weights(checkpoint: Checkpoint) -> str:
    stored = sum(path.stat().st_size for path in weight_files(checkpoint.folder))
    return f"the weights ({stored / 2**30:.1f} GiB as stored)"


def _pages_that_fit(
    model: Model,
    limits: SchedulerSettings,
    page_bytes: int,
    settings: EngineSettings,
    gpu_fraction: float,
    adapters: Adapters | None,
    vision: Vision | None,
    drafter: Model | None,
) -> int:
    device, tower = model.backend.device, vision.tower if vision else None
    if drafter:  # its pool has as many blocks
        page_bytes += -(-block_bytes(drafter, limits.block_size) // pages_a_block(limits.groups))
    if device.type == "cpu":
        weight_bytes = sum(each.weight_bytes for each in (model, tower, drafter) if each)
        return default_num_blocks(page_bytes, weight_bytes, 1 / settings.node_count)
    with room_for(f"a step of --max-num-batched-tokens {limits.max_num_batched_tokens}", device):
        capture = not settings.enforce_eager
        budget = measure_memory(model, limits, gpu_fraction, capture, adapters, drafter)
    if tower:  # it runs while a step does
        with room_for("an image in the vision tower", device):
            budget = replace(budget, working=budget.working + tower.working_bytes())
    return budget.num_blocks(page_bytes)


def _warm_up(runner: Runner, limits: SchedulerSettings, tokens: int) -> tuple[float, float]:
    """Time a prompt and a decode step, before any block is in use."""
    length = max(min(tokens, limits.max_num_batched_tokens, limits.context_tokens - 1), 1)
    blocks = list(range(limits.blocks_for(length)))
    draw = SampleRequest(Sampling(max_tokens=1, seed=0), choice=0, position=0)
    prompt = Step([Chunk(0, 0, [0] * length, blocks, draw)], num_tokens=length)
    decode = Step([Chunk(0, length - 1, [0], blocks, draw)], num_tokens=1)
    # The first of each kind pays for lazy set-up.
    seconds = [runner.launch(step).result().seconds for step in (prompt, decode) * 2]
    return length / min(seconds[::2]), min(seconds[1::2])
