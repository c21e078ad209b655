"""The `plan` command."""

from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Annotated, Literal

from typer import Argument, Option

from ..bench.drafter_sizes import drafter_sizes
from ..bench.plan import (
    GIB,
    GPU_GIB,
    GPU_TFLOPS,
    PEAK_SHARE,
    WORKING_BYTES,
    ModelSizes,
    Needs,
    NodePlan,
    prompt_flops,
)
from ..bench.shapes import MOST_REPLICAS, MOST_STAGES, choose, choose_prefill, plan_nodes, spread
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.config import ModelConfig
from ..checkpoint.general import transformers_config
from ..checkpoint.hybrid import HYBRID_CONFIGS
from ..checkpoint.lineages import LINEAGE_CONFIGS
from ..checkpoint.opening import open_model
from ..checkpoint.parallelism import Parallelism
from ..checkpoint.quantization import QuantizationName, resolve_rounding
from ..checkpoint.speculation import about_the_drafter, fetch_drafter, read_speculation
from ..common.errors import StartupError
from .flags import ModelFlags, SpeculativeConfig
from .groups import with_flag_groups

_USUAL_CONTEXT = 8192


@dataclass(frozen=True)
class PinFlags:
    tensor_parallel_size: Annotated[
        int | None,
        Option("--tensor-parallel-size", "-tp", min=1, max=64, help="Pin a decode node's shape."),
    ] = None
    pipeline_parallel_size: Annotated[
        int | None,
        Option("--pipeline-parallel-size", "-pp", min=1, max=MOST_STAGES, help="The same."),
    ] = None
    data_parallel_size: Annotated[
        int | None,
        Option("--data-parallel-size", "-dp", min=1, max=MOST_REPLICAS, help="The same."),
    ] = None
    nnodes: Annotated[
        int | None, Option(min=1, max=64, help="Pin the machines of a decode node.")
    ] = None

    def shape(self) -> Parallelism | None:
        """As for a node, a size that is not given is 1."""
        sizes = self.tensor_parallel_size, self.pipeline_parallel_size, self.data_parallel_size
        tensor, pipeline, data = (size or 1 for size in sizes)
        return Parallelism(tensor, pipeline, data, experts=data > 1) if any(sizes) else None


@dataclass(frozen=True)
class PrefillFlags:
    output_tokens: Annotated[
        int | None, Option(min=1, help="The reply's part of --context. Default: an eighth.")
    ] = None
    stream_rate: Annotated[
        float, Option(min=0.001, max=1e6, help="Tokens a second of one reply.")
    ] = 30
    cached_share: Annotated[
        float, Option(min=0, max=1, help="Share of a prompt that is a prefix hit.")
    ] = 0
    gpu_tflops: Annotated[
        float | None, Option(min=0.001, help="A GPU's peak. Default: that of --gpu, at 16 bits.")
    ] = None
    prefill_tensor_parallel_size: Annotated[
        int | None, Option(min=1, max=64, help="Pin the GPUs of a prefill node.")
    ] = None


@with_flag_groups
def plan(
    model: Annotated[str, Argument(metavar="MODEL", help="A folder, bucket or hub name.")],
    *,
    gpu: Annotated[str, Option(help=f"{', '.join(GPU_GIB)}, or its memory in GiB.")] = "h100",
    context: Annotated[
        int | None, Option(min=1, help="Prompt plus output tokens of a request. Default: 8192.")
    ] = None,
    concurrency: Annotated[int, Option(min=1, max=10**12, help="Requests at once.")] = 32,
    gpus_per_machine: Annotated[int, Option(min=1, max=64, help="What one machine has.")] = 8,
    pins: PinFlags,
    link_gbps: Annotated[float, Option(min=0.001, help="Gbit/s between two nodes.")] = 100,
    dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], Option()] = "auto",
    quantization: Annotated[
        QuantizationName | None,
        Option("--quantization", "-q", metavar="NAME", help="As the nodes' flag."),
    ] = None,
    kv_cache_dtype: Annotated[Literal["auto", "fp8"], Option()] = "auto",
    gpu_memory_utilization: Annotated[float, Option(min=0.01, max=1)] = 0.9,
    block_size: Annotated[int, Option(min=1, max=1024)] = 16,
    keep_whole_windows: Annotated[bool, Option(help="As the nodes' flag.")] = False,
    speculative_config: SpeculativeConfig = None,
    prefill: PrefillFlags,
    source: ModelFlags,
) -> None:
    """Work out the GPUs that a model needs, from its config alone."""
    gpu_gib = _gpu_gib(gpu)
    checkpoint = open_model(model, source, "config")
    stored, trained = checkpoint.quantization, checkpoint.config.max_position_embeddings
    rounding = resolve_rounding(quantization, stored)
    sizes = model_sizes(checkpoint).quantised_as(stored, rounding)
    if context and context > trained:
        raise StartupError(f"--context {context} is past the model's {trained} tokens")
    drafter, speculation = None, read_speculation(speculative_config)
    if speculation and speculation.method != "ngram":
        checkpoint = replace(checkpoint, draft_folder=fetch_drafter(speculation, source, "config"))
        with about_the_drafter():
            drafter = drafter_sizes(speculation, checkpoint, sizes, model_sizes)
    needs = Needs(
        gpu_bytes=int(gpu_gib * GIB),
        gpu_memory_utilization=gpu_memory_utilization,
        dtype=checkpoint.resolve_dtype(dtype),
        kv_dtype="fp8" if kv_cache_dtype == "fp8" else checkpoint.resolve_dtype(dtype),
        block_size=block_size,
        context_tokens=context or min(_USUAL_CONTEXT, trained),
        link_bytes_per_s=link_gbps * 1e9 / 8,
        keep_whole_windows=keep_whole_windows,
        gpus_in_a_machine=gpus_per_machine,
        drafter=drafter,
    )
    if not prefill.gpu_tflops and needs.dtype != "float32":
        prefill = replace(prefill, gpu_tflops=GPU_TFLOPS.get(gpu.lower()))
    plans = plan_nodes(sizes, needs, pins.shape(), pins.nnodes)
    best, nodes = choose(plans, concurrency)
    rivals = (each for each in plans if spread(each) <= spread(best))
    fitting = ", ".join(f"{each.requests:,} at {_size(each)}" for each in rivals)
    layout = needs.layout(sizes.shape)
    rows = {
        "Weights": f"{sizes.weight_bytes(needs.dtype) / GIB:,.1f} GiB in "
        f"{rounding or stored or needs.dtype}",
        "KV a token": f"{sizes.shape.kv_bytes_per_token(needs.kv_dtype):,} bytes",
        **({"Cache groups": layout.describe()} if layout.groups else {}),
        **_drafter_rows(needs),
        "GPU": f"{gpu_memory_utilization:.0%} of {gpu_gib:g} GiB, "
        f"less an assumed {WORKING_BYTES // GIB} GiB for steps",
        "Load": f"{concurrency:,} at once, of {needs.context_tokens:,} tokens each",
        "Tensor-parallel size": f"{best.shape.tensor}",
        "Decode nodes": f"{nodes:,}",
        "Decode GPUs": f"{nodes * best.gpus:,}",
        "KV pool of a node": f"{best.pool_bytes / GIB:,.1f} GiB, {best.pool_tokens:,} tokens",
        "Requests that fit a node": f"{best.requests:,} ({fitting})",
        "Hand-off of a request": f"{best.handoff_bytes / GIB:,.2f} GiB, "
        f"{best.handoff_s * 1000:,.0f} ms at {link_gbps:g} Gbit/s",
    }
    rows |= _settings("decode", best.shape, nodes)
    rows |= _prefill_rows(sizes, replace(needs, drafter=None), concurrency, prefill)
    for name, value in rows.items():
        print(f"{name:26}{value}")


def model_sizes(checkpoint: Checkpoint) -> ModelSizes:
    if isinstance(checkpoint.config, ModelConfig):
        return ModelSizes.of(checkpoint.config)
    if configure := HYBRID_CONFIGS.get(checkpoint.architecture):
        try:
            return ModelSizes.of(configure(transformers_config(checkpoint.raw_config)))
        except ValueError as reason:
            raise StartupError(f"{checkpoint.architecture} cannot be served: {reason}") from None
    lineage = LINEAGE_CONFIGS.get(checkpoint.architecture)
    if lineage and not checkpoint.config.why_not_tuned:
        with suppress(ValueError):
            return ModelSizes.of(lineage(transformers_config(checkpoint.raw_config)))
    if not find_spec("torch"):
        raise StartupError(
            f"sizing {checkpoint.architecture} needs torch, which the nodes' image has and the "
            "router's lacks"
        )
    from ..bench.class_sizes import class_sizes

    return class_sizes(checkpoint)


def _drafter_rows(needs: Needs) -> dict[str, str]:
    if not (drafter := needs.drafter):
        return {}
    return {
        "Drafter": f"{drafter.weight_bytes(needs.dtype) / GIB:,.1f} GiB, "
        f"and {drafter.shape.kv_bytes_per_token(needs.kv_dtype):,} KV bytes a token"
    }


def _prefill_rows(
    sizes: ModelSizes, needs: Needs, concurrency: int, flags: PrefillFlags
) -> dict[str, str]:
    if (flags.output_tokens or 0) >= needs.context_tokens:
        raise StartupError(
            f"--output-tokens {flags.output_tokens} leaves no prompt in a --context of "
            f"{needs.context_tokens}"
        )
    plans = plan_nodes(sizes, needs, PinFlags(flags.prefill_tensor_parallel_size).shape())
    if not flags.gpu_tflops:
        return {"Prefill nodes": "give --gpu-tflops to size them"}
    output = flags.output_tokens or max(needs.context_tokens // 8, 1)
    prompt = needs.context_tokens - output
    cached = int(prompt * flags.cached_share)
    arrivals_per_s = concurrency * flags.stream_rate / output  # one for each reply that ends
    gpu_seconds = prompt_flops(sizes, prompt, cached) / (flags.gpu_tflops * 1e12 * PEAK_SHARE)
    best, nodes = choose_prefill(plans, arrivals_per_s * gpu_seconds)
    return {
        "Prompts": f"{arrivals_per_s:,.2f} a second, of {prompt:,} tokens with {cached:,} cached",
        "Prefill of a prompt": f"{gpu_seconds / best.shape.tensor * 1000:,.0f} ms, "
        f"at an assumed {PEAK_SHARE:.0%} of {flags.gpu_tflops:g} TFLOP/s a GPU",
        "Prefill nodes": f"{nodes:,} of {_size(best)}, "
        f"busy {arrivals_per_s * gpu_seconds / (nodes * best.gpus):.0%} of the time",
    } | _settings("prefill", best.shape, nodes)


def _size(plan: NodePlan) -> str:
    _, *sizes = _sizes(plan.shape).items()
    others = " and ".join(f"{kind} {size}" for kind, size in sizes)
    return f"size {plan.gpus}" + (f" with {others}" if others else "")


def _sizes(shape: Parallelism) -> dict[str, int]:
    others = {"pipeline": shape.pipeline, "data": shape.data}
    return {"tensor": shape.tensor} | {kind: size for kind, size in others.items() if size > 1}


def _settings(role: str, shape: Parallelism, nodes: int) -> dict[str, str]:
    """For the command line, and for the chart."""
    flags, values = list[str](), [f"replicas={nodes}"]
    for kind, size in _sizes(shape).items():
        flags.append(f"--{kind}-parallel-size {size}")
        values.append(f"{kind}ParallelSize={size}")
    if shape.experts:
        flags.append("--enable-expert-parallel")
        values.append("expertParallel=true")
    if shape.machines > 1:
        flags.append(f"--nnodes {shape.machines} --node-rank RANK --master-addr HOST")
        values.append(f"machines={shape.machines}")
    return {
        f"{role.title()} flags": " ".join(flags),
        f"{role.title()} values": "--set " + ",".join(f"{role}.{value}" for value in values),
    }


def _gpu_gib(gpu: str) -> float:
    with suppress(ValueError):
        if 0 < (gib := GPU_GIB.get(gpu.lower()) or float(gpu)) < 2**20:
            return gib
    raise StartupError(f"--gpu {gpu} is none of {', '.join(GPU_GIB)}, nor a number of GiB")
