"""Sizing a fleet from a model's config: decode nodes by memory, prefill nodes by arithmetic."""

import math
import re
from dataclasses import dataclass, field, replace
from functools import cached_property

from ..checkpoint.cache_layout import CacheLayout, cache_layout
from ..checkpoint.config import DTYPE_BYTES, DType, KvDType, ModelConfig, ModelShape
from ..checkpoint.layer_caches import Attended
from ..checkpoint.parallelism import Parallelism
from ..checkpoint.quantization import ROUNDED, Rounding
from ..checkpoint.schemes import EMBEDDING, ROUTER, Quantization, Scheme
from ..checkpoint.speculation import about_the_drafter, check_one_stage
from ..checkpoint.splitting import check_split
from ..common.errors import StartupError
from ..protocol.groups import pages_a_block, pages_a_snapshot, pages_to_admit, pages_to_run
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
_MAX_NUM_SEQS, _CHUNK_TOKENS = 256, 8192  # a GPU node's defaults
_LAYER = re.compile(r"\.layers\.(\d+)\.")


@dataclass(frozen=True)
class ModelSizes:
    shape: ModelShape
    parameters: int  # all but norms and biases
    parameters_per_token: int  # those that the layers multiply one token by
    windows: tuple[int | None, ...]  # by layer that attends
    can_split: bool = True  # over ranks
    matrices: dict[str, int] = field(default_factory=dict)  # parameters, by module
    head: str = "lm_head"
    schemes: dict[str, Scheme] = field(default_factory=dict)  # by module that is quantised

    @classmethod
    def of(cls, config: ModelConfig) -> "ModelSizes":
        vocabulary = config.vocab_size * config.hidden_size * (2 - config.tie_word_embeddings)
        per_token = config.matrix_parameters(active=True) - vocabulary
        windows = tuple(each.window for each in config.layer_caches() if isinstance(each, Attended))
        return cls(config, config.matrix_parameters(), per_token, windows, True, config.matrices())

    def weight_bytes(self, dtype: DType) -> int:
        named = sum(self._bytes_of(module, dtype) for module in self.matrices)
        return int(named) + self._unnamed_bytes(dtype)

    def held_bytes(self, dtype: DType, shape: Parallelism, layers: range) -> int:
        """Of the weights, by one replica of the stage that has these layers."""
        assert isinstance(self.shape, ModelConfig)
        depth, routed = self.shape.num_hidden_layers, 1.0
        if shape.experts and (experts := self.shape.experts):
            on_a_rank = math.ceil(experts.count / (shape.tensor * shape.data))
            routed = on_a_rank * shape.tensor / experts.count
        own = [module for layer in layers for module in self._by_layer.get(layer, ())]
        for module in self._by_layer[None]:
            is_head = module == self.head or self.head not in self.matrices  # or tied to it
            if (is_head and depth - 1 in layers) or (module != self.head and 0 in layers):
                own.append(module)
        named = sum(self._bytes_of(m, dtype) * (routed if ".experts." in m else 1) for m in own)
        return int(named + self._unnamed_bytes(dtype) * len(layers) / depth)

    @cached_property
    def _by_layer(self) -> dict[int | None, list[str]]:
        modules = dict[int | None, list[str]]()
        for module in self.matrices:
            layer = _LAYER.search(module)
            modules.setdefault(int(layer[1]) if layer else None, []).append(module)
        return modules

    def _unnamed_bytes(self, dtype: DType) -> int:
        return (self.parameters - sum(self.matrices.values())) * DTYPE_BYTES[dtype]

    def _bytes_of(self, module: str, dtype: DType) -> float:
        scheme = self.schemes.get(module)
        return self.matrices[module] * (scheme.held_bits / 8 if scheme else DTYPE_BYTES[dtype])

    def quantised_as(self, stored: Quantization | None, rounding: Rounding | None) -> "ModelSizes":
        def scheme_of(module: str) -> Scheme | None:
            if not rounding:
                return stored.expected(module) if stored else None
            if EMBEDDING.match(module) and not isinstance(self.shape, ModelConfig):
                return None  # it stays the class's
            if module == self.head or EMBEDDING.match(module):
                return None if rounding == "fp8" else ROUNDED["int8"]
            return None if ROUTER.match(module) else ROUNDED[rounding]

        schemes = {module: scheme for module in self.matrices if (scheme := scheme_of(module))}
        return replace(self, schemes=schemes)

    def check(self, shape: Parallelism) -> None:
        shape.check(self.shape)
        schemes = list(dict.fromkeys(self.schemes.values()))
        check_split(self.shape, schemes, shape.tensor, shape.experts)
        if shape.ranks > 1 and not self.can_split:
            raise StartupError(
                f"this model's class has no plan for splitting it over {shape.ranks} GPUs"
            )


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
    gpus_in_a_machine: int = 8
    drafter: ModelSizes | None = None  # the first rank holds all of one that cannot be split

    def layout(self, shape: ModelShape, ranks: int = 1) -> CacheLayout:
        value_bytes = DTYPE_BYTES[self.kv_dtype]
        return cache_layout(shape, self.block_size, value_bytes, ranks, self.keep_whole_windows)


@dataclass(frozen=True)
class NodePlan:
    shape: Parallelism
    pool_bytes: int
    pool_tokens: int
    requests: int  # of the whole context, with no prefix in common
    handoff_bytes: int
    handoff_s: float

    @property
    def gpus(self) -> int:
        return self.shape.ranks


def prompt_flops(model: ModelSizes, tokens: int, cached: int) -> int:
    """Of the layers' products and attention, for the tokens after the first `cached`."""
    products = model.parameters_per_token * (tokens - cached)
    pairs = sum(_attended(tokens, window) - _attended(cached, window) for window in model.windows)
    return 2 * (products + 2 * pairs * model.shape.num_attention_heads * model.shape.head_dim)


def _attended(tokens: int, window: int | None) -> int:
    """Pairs of a query and a key, in one layer."""
    widest = min(window or tokens, tokens)
    return widest * (widest + 1) // 2 + (tokens - widest) * widest


def _drafter_bytes(needs: Needs, shape: Parallelism, pages: int) -> tuple[int, float]:
    """What a replica's ranks lose to its weights, and beside each of a block's `pages`."""
    if not (drafter := needs.drafter):
        return 0, 0
    ranks = shape.tensor if drafter.can_split else 1
    with about_the_drafter():
        check_one_stage(shape)
        drafter.shape.check_ranks(ranks)
    block = replace(needs, keep_whole_windows=True).layout(drafter.shape, ranks).page_bytes(ranks)
    return drafter.weight_bytes(needs.dtype) * shape.tensor // ranks, block * shape.tensor / pages


def plan_node(model: ModelSizes, needs: Needs, shape: Parallelism) -> NodePlan:
    """A replica's pool has as many pages as its fullest stage has room for."""
    tensor, layout = shape.tensor, needs.layout(model.shape, shape.tensor)
    usable = tensor * (int(needs.gpu_bytes * needs.gpu_memory_utilization) - WORKING_BYTES)
    if shape.pipeline == shape.data == 1:
        stages = [(model.weight_bytes(needs.dtype), layout.page_bytes(tensor))]
    else:
        stages = [
            (model.held_bytes(needs.dtype, shape, own), layout.of_stage(own).page_bytes(tensor))
            for own in shape.stages(model.shape)
        ]
    # Every rank's part of a page counts, since heads may repeat.
    drafter, drafts = _drafter_bytes(needs, shape, pages_a_block(layout.groups))
    pages = min((usable - weights - drafter) / (part * tensor + drafts) for weights, part in stages)
    held_bytes, groups = sum(part * tensor for _, part in stages), layout.groups
    limits = SchedulerSettings(
        0, needs.block_size, needs.context_tokens, _MAX_NUM_SEQS, _CHUNK_TOKENS, groups=groups
    )
    limits = within(limits, math.floor(pages))
    blocks = limits.blocks_for(needs.context_tokens)
    # One at a time takes more, while its prompt is computed.
    running, last = (
        pages_to_run(groups, blocks),
        pages_to_admit(groups, blocks, limits.chunk_blocks),
    )
    requests = 1 + (limits.num_pages - last) // running
    if limits.state_slots:
        requests = min(requests, limits.max_num_seqs)
    handoff_bytes = (running + pages_a_snapshot(groups)) * layout.page_bytes(tensor) * tensor
    return NodePlan(
        shape=shape,
        pool_bytes=shape.data * round(pages * held_bytes),
        pool_tokens=shape.data * limits.num_blocks * needs.block_size,
        requests=shape.data * requests,
        handoff_bytes=handoff_bytes,
        handoff_s=handoff_bytes / needs.link_bytes_per_s,
    )
