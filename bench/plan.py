"""Sizing a fleet from a model's config: decode nodes by memory, prefill nodes by arithmetic."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace

from ..checkpoint.cache_layout import CacheLayout, cache_layout
from ..checkpoint.config import DTYPE_BYTES, DType, KvDType, ModelConfig, ModelShape
from ..checkpoint.layer_caches import Attended
from ..checkpoint.quantization import ROUNDED, Rounding
from ..checkpoint.schemes import EMBEDDING, ROUTER, Quantization, Scheme
from ..checkpoint.splitting import check_split
from ..common.errors import StartupError
from ..protocol.groups import pages_a_snapshot, pages_to_admit, pages_to_run
from ..scheduling.settings import SchedulerSettings
from ..scheduling.sizing import within

GIB = 2**30
# What a process can use, which is a little under what the name promises.
GPU_GIB = {"l4": 22, "a10g": 22, "a100-40": 39, "l40s": 44, "a100": 79, "h100": 79, "h200": 139}
# The makers' peaks for dense 16-bit products.
GPU_TFLOPS = {
    "l4": 121,
    "a10g": 70,
    "a100-40": 312,
    "l40s": 362,
    "a100": 312,
    "h100": 989,
    "h200": 989,
}
PEAK_SHARE = 0.5  # what a prefill node is assumed to reach
WORKING_BYTES = 4 * GIB  # on each GPU, for steps and CUDA itself. A node measures its own.
_GPUS_IN_A_NODE = 1, 2, 4, 8
_MAX_NUM_SEQS, _CHUNK_TOKENS = 256, 8192  # a GPU node's defaults
_PROMPTS_HELD = 2  # by a prefill node: it ships one while it computes the next


@dataclass(frozen=True)
class ModelSizes:
    shape: ModelShape
    parameters: int  # all but norms and biases
    parameters_per_token: int  # those that the layers multiply one token by
    windows: tuple[int | None, ...]  # by layer that attends
    can_split: bool = True  # over ranks
    matrices: dict[str, int] = field(default_factory=dict)  # parameters, by module
    head: str = "lm_head"
    quantised: dict[Scheme, int] = field(default_factory=dict)  # parameters

    @classmethod
    def of(cls, config: ModelConfig) -> "ModelSizes":
        vocabulary = config.vocab_size * config.hidden_size * (2 - config.tie_word_embeddings)
        per_token = config.matrix_parameters(active=True) - vocabulary
        windows = tuple(each.window for each in config.layer_caches() if isinstance(each, Attended))
        return cls(config, config.matrix_parameters(), per_token, windows, True, config.matrices())

    def weight_bytes(self, dtype: DType) -> int:
        bits = sum(count * scheme.held_bits for scheme, count in self.quantised.items())
        return (self.parameters - sum(self.quantised.values())) * DTYPE_BYTES[dtype] + int(bits / 8)

    def quantised_as(self, stored: Quantization | None, rounding: Rounding | None) -> "ModelSizes":
        def scheme_of(module: str) -> Scheme | None:
            if not rounding:
                return stored.expected(module) if stored else None
            if EMBEDDING.match(module) and not isinstance(self.shape, ModelConfig):
                return None  # it stays the class's
            if module == self.head or EMBEDDING.match(module):
                return None if rounding == "fp8" else ROUNDED["int8"]
            return None if ROUTER.match(module) else ROUNDED[rounding]

        quantised = Counter[Scheme]()
        for module, count in self.matrices.items():
            if scheme := scheme_of(module):
                quantised[scheme] += count
        return replace(self, quantised=quantised)

    def check_ranks(self, size: int) -> None:
        self.shape.check_ranks(size)
        check_split(self.shape, list(self.quantised), size)


@dataclass(frozen=True)
class Needs:
    gpu_bytes: int
    gpu_memory_utilization: float
    dtype: DType
    kv_dtype: KvDType
    block_size: int
    context_tokens: int
    link_bytes_per_s: float
    keep_whole_windows: bool = False

    def layout(self, shape: ModelShape, ranks: int = 1) -> CacheLayout:
        value_bytes = DTYPE_BYTES[self.kv_dtype]
        return cache_layout(shape, self.block_size, value_bytes, ranks, self.keep_whole_windows)


@dataclass(frozen=True)
class NodePlan:
    gpus: int
    pool_bytes: int
    pool_tokens: int
    requests: int  # of the whole context, with no prefix in common
    handoff_bytes: int
    handoff_s: float


def plan_nodes(model: ModelSizes, needs: Needs, pinned: int | None = None) -> list[NodePlan]:
    """One for each tensor-parallel size that holds a request, the smallest first."""
    sizes = [pinned] if pinned else [gpus for gpus in _GPUS_IN_A_NODE if _splits(model, gpus)]
    model.check_ranks(sizes[-1])
    if sizes[-1] > 1 and not model.can_split:
        raise StartupError(f"this model's class has no plan for splitting it over {pinned} GPUs")
    plans = [plan for gpus in sizes if (plan := _plan_node(model, needs, gpus)).requests > 0]
    if not plans:
        advice = (
            "more ranks, " * bool(pinned and model.can_split)
            + "a larger --gpu or a shorter --context"
        )
        raise StartupError(
            f"{model.weight_bytes(needs.dtype) / GIB:.1f} GiB of weights and one request of "
            f"{needs.context_tokens} tokens do not fit in {sizes[-1]} GPUs of "
            f"{needs.gpu_bytes / GIB:g} GiB; choose {advice}"
        )
    return plans


def choose(plans: list[NodePlan], concurrency: int) -> tuple[NodePlan, int]:
    """The decode nodes with the fewest GPUs. Of equals the largest, which leave the most for KV."""
    fleets = [(plan, -(-concurrency // plan.requests)) for plan in plans]
    return min(fleets, key=lambda fleet: (fleet[0].gpus * fleet[1], fleet[1]))


def choose_prefill(plans: list[NodePlan], busy_gpus: float) -> tuple[NodePlan, int]:
    """The fewest GPUs again. Of equals the smallest nodes, whose ranks exchange the least."""
    roomy = [plan for plan in plans if plan.requests >= _PROMPTS_HELD] or plans[-1:]
    fleets = [(plan, max(math.ceil(busy_gpus / plan.gpus), 1)) for plan in roomy]
    return min(fleets, key=lambda fleet: fleet[0].gpus * fleet[1])


def prompt_flops(model: ModelSizes, tokens: int, cached: int) -> int:
    """Of the layers' products and attention, for the tokens after the first `cached`."""
    products = model.parameters_per_token * (tokens - cached)
    pairs = sum(_attended(tokens, window) - _attended(cached, window) for window in model.windows)
    return 2 * (products + 2 * pairs * model.shape.num_attention_heads * model.shape.head_dim)


def _attended(tokens: int, window: int | None) -> int:
    """Pairs of a query and a key, in one layer."""
    widest = min(window or tokens, tokens)
    return widest * (widest + 1) // 2 + (tokens - widest) * widest


def _splits(model: ModelSizes, gpus: int) -> bool:
    try:
        model.check_ranks(gpus)
    except StartupError:
        return False
    return gpus == 1 or model.can_split


def _plan_node(model: ModelSizes, needs: Needs, gpus: int) -> NodePlan:
    usable = gpus * (int(needs.gpu_bytes * needs.gpu_memory_utilization) - WORKING_BYTES)
    pool_bytes = usable - model.weight_bytes(needs.dtype)
    layout = needs.layout(model.shape, gpus)
    page_bytes, groups = layout.page_bytes(gpus) * gpus, layout.groups  # heads may repeat
    limits = SchedulerSettings(
        0, needs.block_size, needs.context_tokens, _MAX_NUM_SEQS, _CHUNK_TOKENS, groups=groups
    )
    limits = within(limits, pool_bytes // page_bytes)
    blocks = limits.blocks_for(needs.context_tokens)
    # One at a time takes more, while its prompt is computed.
    running, last = (
        pages_to_run(groups, blocks),
        pages_to_admit(groups, blocks, limits.chunk_blocks),
    )
    requests = 1 + (limits.num_pages - last) // running
    handoff_bytes = (running + pages_a_snapshot(groups)) * page_bytes
    return NodePlan(
        gpus=gpus,
        pool_bytes=pool_bytes,
        pool_tokens=limits.num_blocks * needs.block_size,
        requests=min(requests, limits.max_num_seqs) if limits.state_slots else requests,
        handoff_bytes=handoff_bytes,
        handoff_s=handoff_bytes / needs.link_bytes_per_s,
    )
