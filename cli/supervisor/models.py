"""The command lines with which `batonkv serve` shares one machine among its models' nodes."""

import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from hashlib import sha256

from ...checkpoint.checkpoint import Checkpoint
from ...checkpoint.opening import folder_if_complete, open_model, pinned
from ...checkpoint.speculation import read_speculation
from ...common.errors import StartupError
from ...common.machine import usable_cores
from ...common.sockets import LOOPBACK
from ...protocol.connection import SECRET_VARIABLE
from ..flags import EngineFlags, ModelFlags, NodeCounts, NodeFlags, ProcessFlags, RouterFlags
from ..groups import as_arguments
from ..model_flags import ROUTER_WIDE, blaming, without
from ..parallel_flags import ShapeFlags

ServeGroups = tuple[NodeCounts, ModelFlags, ProcessFlags, EngineFlags, NodeFlags, RouterFlags]


@dataclass(frozen=True)
class PlannedModel:
    name: str
    nodes: list[list[str]]  # each one's command and arguments
    router_flags: str  # a value of `--model-flags`
    generates: bool


def plan_models(models: Mapping[str, ServeGroups]) -> list[PlannedModel]:
    opened, checkpoints = {}, {}
    for model, groups in models.items():
        with blaming(model, models):
            opened[model], checkpoints[model] = _open(model, groups, has_company=len(models) > 1)
    nodes = [node for counts, *_, node, _ in opened.values() for _ in _roles(counts)]
    threads = max(usable_cores() // len(nodes), 1)
    all_ranks = sum(node.parallelism.local_ranks for node in nodes)
    if any(node.nnodes > 1 for node in nodes):
        if len(nodes) > 1:
            raise StartupError(
                "--nnodes: `batonkv serve` then runs one node; "
                "for more, run `batonkv prefill` and `batonkv decode` behind `batonkv router`"
            )
        if not os.environ.get(SECRET_VARIABLE):
            raise StartupError(f"--nnodes: set the same {SECRET_VARIABLE} on every machine")

    planned: list[PlannedModel] = []
    first_rank = 0
    for model, (counts, source, process, engine, node, router) in opened.items():
        name, commands = (process.served_model_name or [model])[0], []
        place = folder_if_complete(model, checkpoints[model])
        if planned and node.disk_cache_dir:  # or a restart would hand it another model's blocks
            own = f"model-{sha256(name.encode(errors='replace')).hexdigest()[:16]}"
            node = replace(node, disk_cache_dir=node.disk_cache_dir / own)
        engine = replace(engine, threads=engine.threads or threads, node_count=all_ranks)
        for role in _roles(counts):
            placed = replace(_in_role(role, engine, router), node_index=first_rank)
            commands.append([role, *as_arguments(source, process, placed, node), "--", place])
            first_rank += node.parallelism.local_ranks
        flags = as_arguments(*without((source, process, router), ROUTER_WIDE))
        generates = not checkpoints[model].pooling
        planned.append(PlannedModel(name, commands, shlex.join([model, *flags]), generates))
    return planned


def as_child(process: ProcessFlags) -> ProcessFlags:
    """Its port is opened for it, and Redis's URL comes in its environment."""
    return replace(process, host=LOOPBACK, redis_url=None)


def _open(model: str, groups: ServeGroups, has_company: bool) -> tuple[ServeGroups, Checkpoint]:
    """The nodes fetch the weights, since only they can tell whether the model will run."""
    counts, source, process, engine, node, router = groups
    checkpoint = open_model(model, source, "tokenizer")
    checkpoint.resolve_max_model_len(process.max_model_len)
    host = process.host if node.nnodes > 1 else LOOPBACK  # for the ports that its ranks use
    names = process.served_model_name or [model]
    process = replace(as_child(process), host=host, served_model_name=names)
    if checkpoint.pooling and has_company:  # these two are meant for the models that generate
        counts, node = without((counts, node), {"prefill", *(f.name for f in fields(ShapeFlags))})
    return (counts, pinned(source, checkpoint), process, engine, node, router), checkpoint


def _in_role(role: str, engine: EngineFlags, router: RouterFlags) -> EngineFlags:
    """A drafter's weights and KV would only take memory from a node that stays a prefill node."""
    speculation = read_speculation(engine.speculative_config, engine.speculative_tokens)
    if role == "prefill" and not router.rebalance and speculation and speculation.method != "ngram":
        return replace(engine, speculative_config=None)
    return engine


def _roles(counts: NodeCounts) -> list[str]:
    return ["prefill"] * counts.prefill + ["decode" if counts.prefill else "node"] * counts.decode
