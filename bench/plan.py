"""Sizing a node from a model's config: GPUs, requests that fit, and the time of a hand-off."""

from dataclasses import dataclass

from ..checkpoint.config import DTYPE_BYTES, DType, ModelConfig
from ..common.errors import StartupError

GIB = 2**30
# What a process can use, which is a little under what the name promises.
GPU_GIB = {"l4": 22, "a10g": 22, "a100-40": 39, "l40s": 44, "a100": 79, "h100": 79, "h200": 139}
WORKING_BYTES = 4 * GIB  # on each GPU, for steps and CUDA itself. A node measures its own.
_GPUS_IN_A_NODE = 1, 2, 4, 8


@dataclass(frozen=True)
class Needs:
    gpu_bytes: int
    gpu_memory_utilization: float
    dtype: DType
    block_size: int
    context_tokens: int
    link_bytes_per_s: float


@dataclass(frozen=True)
class NodePlan:
    gpus: int
    pool_bytes: int
    pool_tokens: int
    requests: int  # of the whole context, with no prefix in common
    handoff_bytes: int
    handoff_s: float


def weight_bytes(config: ModelConfig, dtype: DType) -> int:
    return config.matrix_parameters() * DTYPE_BYTES[dtype]


def plan_nodes(config: ModelConfig, needs: Needs) -> list[NodePlan]:
    """One for each tensor-parallel size that holds a request, the smallest first."""
    sizes = [gpus for gpus in _GPUS_IN_A_NODE if _splits(config, gpus)]
    plans = [plan for gpus in sizes if (plan := _plan_node(config, needs, gpus)).requests > 0]
    if not plans:
        raise StartupError(
            f"{weight_bytes(config, needs.dtype) / GIB:.1f} GiB of weights and one request of "
            f"{needs.context_tokens} tokens do not fit in {sizes[-1]} GPUs of "
            f"{needs.gpu_bytes / GIB:g} GiB; choose a larger --gpu or a shorter --context"
        )
    return plans


def choose(plans: list[NodePlan], concurrency: int) -> tuple[NodePlan, int]:
    """The smallest node that holds all the requests, or else several of the largest."""
    plan = next((plan for plan in plans if plan.requests >= concurrency), plans[-1])
    return plan, -(-concurrency // plan.requests)


def _splits(config: ModelConfig, gpus: int) -> bool:
    kv_heads = config.num_key_value_heads
    return config.num_attention_heads % gpus == 0 and 0 in (kv_heads % gpus, gpus % kv_heads)


def _plan_node(config: ModelConfig, needs: Needs, gpus: int) -> NodePlan:
    usable = gpus * (int(needs.gpu_bytes * needs.gpu_memory_utilization) - WORKING_BYTES)
    pool_bytes = usable - weight_bytes(config, needs.dtype)
    copies = max(gpus // config.num_key_value_heads, 1)  # with more GPUs than heads, heads repeat
    block_bytes = config.kv_bytes_per_token(needs.dtype) * needs.block_size * copies
    blocks, request_blocks = pool_bytes // block_bytes, -(-needs.context_tokens // needs.block_size)
    handoff_bytes = request_blocks * block_bytes
    return NodePlan(
        gpus=gpus,
        pool_bytes=pool_bytes,
        pool_tokens=blocks * needs.block_size,
        requests=blocks // request_blocks,
        handoff_bytes=handoff_bytes,
        handoff_s=handoff_bytes / needs.link_bytes_per_s,
    )
