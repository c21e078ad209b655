"""The command lines with which `batonkv serve` shares one machine among its models' nodes."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from hashlib import sha256

from ...checkpoint.opening import open_model, pinned
from ...common.machine import usable_cores
from ..flags import EngineFlags, ModelFlags, NodeCounts, NodeFlags, ProcessFlags, RouterFlags
from ..groups import as_arguments
from ..model_flags import ROUTER_WIDE, blaming, without

LOOPBACK = "127.0.0.1"

ServeGroups = tuple[NodeCounts, ModelFlags, ProcessFlags, EngineFlags, NodeFlags, RouterFlags]


@dataclass(frozen=True)
class PlannedModel:
    name: str
    nodes: list[list[str]]  # each one's command and arguments
    router_flags: str  # a value of `--model-flags`
    generates: bool


def plan_models(models: Mapping[str, ServeGroups]) -> list[PlannedModel]:
    opened, generates = {}, {}
    for model, groups in models.items():
        with blaming(model, models):
            opened[model], generates[model] = _open(model, groups, has_company=len(models) > 1)
    nodes = [node for counts, *_, node, _ in opened.values() for _ in _roles(counts)]
    threads = max(usable_cores() // len(nodes), 1)
    all_ranks = sum(node.tensor_parallel_size for node in nodes)

    planned: list[PlannedModel] = []
    first_rank = 0
    for model, (counts, source, process, engine, node, router) in opened.items():
        name, commands = (process.served_model_name or [model])[0], []
        if planned and node.disk_cache_dir:  # or a restart would hand it another model's blocks
            own = f"model-{sha256(name.encode(errors='replace')).hexdigest()[:16]}"
            node = replace(node, disk_cache_dir=node.disk_cache_dir / own)
        engine = replace(engine, threads=engine.threads or threads, node_count=all_ranks)
        for role in _roles(counts):
            placed = replace(engine, node_index=first_rank)
            commands.append([role, *as_arguments(source, process, placed, node), "--", model])
            first_rank += node.tensor_parallel_size
        flags = as_arguments(*without((source, process, router), ROUTER_WIDE))
        planned.append(PlannedModel(name, commands, shlex.join([model, *flags]), generates[model]))
    return planned


def as_child(process: ProcessFlags) -> ProcessFlags:
    """Its port is opened for it, and Redis's URL comes in its environment."""
    return replace(process, host=LOOPBACK, redis_url=None)


def _open(model: str, groups: ServeGroups, has_company: bool) -> tuple[ServeGroups, bool]:
    """The nodes fetch the weights, since only they can tell whether the model will run."""
    counts, source, process, engine, node, router = groups
    checkpoint = open_model(model, source, "tokenizer")
    checkpoint.resolve_max_model_len(process.max_model_len)
    process = replace(as_child(process), served_model_name=process.served_model_name or [model])
    if checkpoint.pooling and has_company:  # these two are meant for the models that generate
        counts, node = replace(counts, prefill=0), replace(node, tensor_parallel_size=1)
    settled = counts, pinned(source, checkpoint), process, engine, node, router
    return settled, not checkpoint.pooling


def _roles(counts: NodeCounts) -> list[str]:
    return ["prefill"] * counts.prefill + ["decode" if counts.prefill else "node"] * counts.decode
