"""The `plan` command."""

from contextlib import suppress
from typing import Annotated, Literal

from typer import Argument, Option

from ..bench.plan import GIB, GPU_GIB, WORKING_BYTES, Needs, choose, plan_nodes, weight_bytes
from ..checkpoint.opening import open_model
from ..common.errors import StartupError
from .flags import ModelFlags
from .groups import with_flag_groups

_USUAL_CONTEXT = 8192


@with_flag_groups
def plan(
    model: Annotated[str, Argument(metavar="MODEL", help="A folder, or a name on the hub.")],
    *,
    gpu: Annotated[str, Option(help=f"{', '.join(GPU_GIB)}, or its memory in GiB.")] = "h100",
    context: Annotated[
        int | None, Option(min=1, help="Prompt plus output tokens of a request. Default: 8192.")
    ] = None,
    concurrency: Annotated[int, Option(min=1, help="Requests at once.")] = 32,
    link_gbps: Annotated[float, Option(min=0.001, help="Gbit/s between two nodes.")] = 100,
    dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], Option()] = "auto",
    gpu_memory_utilization: Annotated[float, Option(min=0.01, max=1)] = 0.9,
    block_size: Annotated[int, Option(min=1, max=1024)] = 16,
    source: ModelFlags,
) -> None:
    """Work out the GPUs that a model needs, from its config alone."""
    gpu_gib = _gpu_gib(gpu)
    checkpoint = open_model(model, source, "config")
    config, trained = checkpoint.config, checkpoint.config.max_position_embeddings
    if context and context > trained:
        raise StartupError(f"--context {context} is past the model's {trained} tokens")
    needs = Needs(
        gpu_bytes=int(gpu_gib * GIB),
        gpu_memory_utilization=gpu_memory_utilization,
        dtype=checkpoint.resolve_dtype(dtype),
        block_size=block_size,
        context_tokens=context or min(_USUAL_CONTEXT, trained),
        link_bytes_per_s=link_gbps * 1e9 / 8,
    )
    plans = plan_nodes(config, needs)
    best, nodes = choose(plans, concurrency)
    sizes = ", ".join(f"{each.requests:,} at size {each.gpus}" for each in plans)
    rows = {
        "Weights": f"{weight_bytes(config, needs.dtype) / GIB:,.1f} GiB in {needs.dtype}",
        "KV a token": f"{config.kv_bytes_per_token(needs.dtype):,} bytes",
        "GPU": f"{gpu_memory_utilization:.0%} of {gpu_gib:g} GiB, "
        f"less an assumed {WORKING_BYTES // GIB} GiB for steps",
        "Load": f"{concurrency:,} at once, of {needs.context_tokens:,} tokens each",
        "Tensor-parallel size": f"{best.gpus}",
        "Decode nodes": f"{nodes:,}",
        "KV pool of a node": f"{best.pool_bytes / GIB:,.1f} GiB, {best.pool_tokens:,} tokens",
        "Requests that fit a node": f"{best.requests:,} ({sizes})",
        "Hand-off of a request": f"{best.handoff_bytes / GIB:,.2f} GiB, "
        f"{best.handoff_s * 1000:,.0f} ms at {link_gbps:g} Gbit/s",
    }
    for name, value in rows.items():
        print(f"{name:26}{value}")


def _gpu_gib(gpu: str) -> float:
    with suppress(ValueError):
        if 0 < (gib := GPU_GIB.get(gpu.lower()) or float(gpu)) < 2**20:
            return gib
    raise StartupError(f"--gpu {gpu} is none of {', '.join(GPU_GIB)}, nor a number of GiB")
