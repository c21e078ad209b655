"""Loading the drafter that an engine's settings ask for."""

import logging
import math
from dataclasses import replace

from ...checkpoint.cache_layout import cache_layout
from ...checkpoint.checkpoint import Checkpoint
from ...checkpoint.parallelism import Parallelism
from ...checkpoint.speculation import Speculation, about_the_drafter, check_one_stage
from ...common.errors import StartupError
from ...kernels.selfcheck import MismatchError, check_kernels
from ...layers.kv_format import KvFormat
from ...layers.loader import Target
from ...layers.sharding import Shard
from ...models.drafters.registry import DraftBlueprint, draft_blueprint
from ...models.model import Blueprint, Model
from ...scheduling.settings import SchedulerSettings

log = logging.getLogger(__name__)


def checked_drafter(
    speculation: Speculation | None,
    checkpoint: Checkpoint,
    served: Blueprint,
    node: Parallelism,
    dummy: bool = False,
) -> DraftBlueprint | None:
    """Reads no weights. None if there are none to read."""
    if not speculation or speculation.method == "ngram":
        return None
    with about_the_drafter():
        check_one_stage(node)
        blueprint = draft_blueprint(speculation, checkpoint, served, dummy)
        blueprint.check_ranks(node.tensor)
        if cache_layout(blueprint.shape, 1, 1, whole_windows=True).groups:
            raise StartupError("a model whose layers differ in their heads cannot draft")
    return blueprint


def load_drafter(
    blueprint: DraftBlueprint,
    speculation: Speculation,
    model: Model,
    target: Target,
    limits: SchedulerSettings,
) -> tuple[Model | None, SchedulerSettings]:
    """This rank's part of it, if it has any; and the settings that plan for it."""
    lengths = limits.max_model_len, blueprint.shape.max_position_embeddings
    context = min(*lengths, speculation.max_model_len or limits.max_model_len)
    limits = replace(
        limits, drafter="head" if blueprint.is_head else "small model", drafter_context=context
    )
    if target.shard.rank and not blueprint.is_head:
        return None, limits
    kv = KvFormat(target.kv.fp8)
    shard = target.shard if blueprint.is_head else Shard()
    if shard.replicas > 1:  # each drafts when that pays for it, so each holds all the experts
        shard = replace(shard, node=Parallelism(tensor=shard.size))
    target = Target(target.backend, target.dtype, context, shard, blueprint.rounding, kv)
    with about_the_drafter():
        if blueprint.uses and target.backend.name != "reference":
            uses = replace(
                blueprint.uses, shape=shard.own_heads(blueprint.uses.shape), fp8_kv=kv.fp8
            )
            try:
                check_kernels(target.backend, uses, target.dtype, limits.block_size)
            except MismatchError as error:
                raise StartupError(f"the kernels failed their self-check: {error}") from None
        drafter = blueprint.build(model, target, limits.max_num_batched_tokens)
    sizes = limits.block_size, drafter.kv_dtype.itemsize, drafter.shard.size
    layout = cache_layout(drafter.shape, *sizes, whole_windows=True)
    drafter.layout = None if layout.is_plain else layout
    log.info(
        "up to %d drafts a step come from %s: %.0f MiB of weights, and %d KV bytes a token",
        *(limits.speculative_tokens, blueprint.name, drafter.weight_bytes / 2**20),
        block_bytes(drafter, limits.block_size) // limits.block_size,
    )
    return drafter, limits


def block_bytes(drafter: Model, block_size: int) -> int:
    """On this rank."""
    return math.prod(drafter.kv_shape(1, block_size)) * drafter.kv_dtype.itemsize
