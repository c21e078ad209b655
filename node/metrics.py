"""A node's Prometheus metrics, read from its core at each scrape. vLLM's keep vLLM's names."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from prometheus_client import Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..common.metrics import REQUEST_BUCKETS_S
from ..scheduling.sequence import State

if TYPE_CHECKING:
    from .node import Node

_FETCH_OUTCOMES = "complete", "short", "cancelled", "expired", "timeout", "broken", "damaged"


class NodeMetrics(Collector):
    def __init__(self, node: "Node") -> None:
        self._node, self._model = node, node.settings.model_name
        self._queue_time = Histogram(
            "vllm:request_queue_time_seconds",
            "Time until a request had its KV blocks.",
            ["model_name"],
            buckets=REQUEST_BUCKETS_S,
            registry=None,
        )
        node.core.decode.on_queue_time = self._queue_time.labels(self._model).observe

    def collect(self) -> Iterator[Metric]:
        yield from self._pool()
        yield from self._groups()
        yield from self._requests()
        yield from self._transfers()
        yield from self._adapters()
        yield from self._ranks()
        yield from self._queue_time.collect()

    def _pool(self) -> Iterator[Metric]:
        core, engine = self._node.core, self._node.engine
        scheduler, pool, tier = core.scheduler, core.store.pool, core.store.tier
        usage = pool.num_active / pool.num_blocks
        yield self._gauge("vllm:kv_cache_usage_perc", "Share of KV blocks in use, 0 to 1.", usage)
        yield self._counter("vllm:num_preemptions", "Sequences preempted.", scheduler.preemptions)
        states = {
            "active": pool.num_active,
            "cached": pool.num_cached,
            "free": pool.num_available - pool.num_cached,
        }
        yield self._gauge("batonkv_kv_blocks", "Blocks in the pool.", states, "state")
        yield self._counter("batonkv_kv_evictions", "Cached blocks evicted.", pool.evictions)
        yield self._gauge(
            "batonkv_kv_quarantined_blocks",
            "Active blocks that a write from an ended fetch may still reach.",
            core.receiver.quarantined_blocks,
        )
        saved = tier.num_active + tier.num_cached
        yield self._gauge("batonkv_host_cache_blocks", "Blocks in the host-memory tier.", saved)
        disk, keeper = core.store.disk, self._node.disk
        saved = disk.num_active + disk.num_cached
        yield self._gauge("batonkv_disk_cache_blocks", "Blocks in the disk tier.", saved)
        errors = {kind: keeper.errors[kind] if keeper else 0 for kind in ("read", "write")}
        meaning = "Blocks that could not be read from the disk tier, and saves that failed."
        yield self._counter("batonkv_disk_cache_errors", meaning, errors, "operation")
        config = {
            "block_size": engine.limits.block_size,
            "num_gpu_blocks": engine.limits.num_blocks,
            "num_cpu_blocks": tier.num_blocks,
            "cache_dtype": "fp8" if engine.pool.itemsize == 1 else engine.fingerprint.dtype,
            "enable_prefix_caching": engine.limits.enable_prefix_caching,
        }
        yield self._info("vllm:cache_config_info", "The KV cache's settings.", config)
        role = core.duty.assigned or self._node.settings.role
        yield self._counter("batonkv_role_changes", "Changes of role.", core.duty.changes)
        about = {"role": role, "kernels": engine.kernels, "tier": engine.tier}
        yield self._info("batonkv_node_info", "The node's role, kernels and model tier.", about)
        meaning = "1 if a fast path failed the start-up self-check, so that a slower one runs."
        yield self._gauge("batonkv_kernel_fallback", meaning, int(engine.fell_back))

    def _groups(self) -> Iterator[Metric]:
        cache = self._node.core.scheduler.cache
        usage = cache.usage()
        active, named = ({kind: pages[i] for kind, pages in usage.items()} for i in range(2))
        meaning = "Pages of the pool that are in use, by cache group."
        yield self._gauge("batonkv_kv_group_active_pages", meaning, active, "group")
        meaning = "Pages that a later prompt can reuse, in use or not, by cache group."
        yield self._gauge("batonkv_kv_group_reusable_pages", meaning, named, "group")
        slots = {"active": cache.slots.num_active, "free": cache.slots.num_available}
        yield self._gauge("batonkv_state_slots", "Slots for live recurrent states.", slots, "state")

    def _requests(self) -> Iterator[Metric]:
        core = self._node.core
        totals, counts = core.decode.totals, core.scheduler.cache.counts
        generations = core.decode.generations.active.values()
        running = sum(
            any(sequence.state is State.RUNNING for sequence in generation.sequences.values())
            for generation in generations
        )
        waiting = len(generations) - running
        yield self._gauge("vllm:num_requests_running", "Requests being computed.", running)
        yield self._gauge("vllm:num_requests_waiting", "Requests waiting for room or KV.", waiting)
        yield self._gauge(
            "batonkv_prefill_jobs", "Unfinished prefill jobs.", len(core.prefill.jobs)
        )
        queued, drafter = core.load().queued_tokens, core.scheduler.drafter
        yield self._gauge("batonkv_queued_prompt_tokens", "Prompt tokens to compute.", queued)
        for name, meaning, value in (
            ("vllm:prompt_tokens", "Prompt tokens of requests.", totals.prompt_tokens),
            ("vllm:generation_tokens", "Tokens generated.", totals.generated_tokens),
            ("vllm:prefix_cache_queries", "Prompt tokens looked up.", totals.prompt_tokens),
            ("vllm:prefix_cache_hits", "Prompt tokens found in a cache.", totals.cached_tokens),
            ("vllm:spec_decode_num_drafts", "Times that a stream got guesses.", drafter.rounds),
            ("batonkv_draft_seconds", "Time spent making guesses.", drafter.seconds),
            ("vllm:spec_decode_num_draft_tokens", "Tokens guessed ahead.", drafter.drafted),
            ("vllm:spec_decode_num_accepted_tokens", "Right guesses.", drafter.accepted),
            ("batonkv_recomputed_tokens", "Tokens redone after preemption.", counts.recomputed),
        ):
            yield self._counter(name, meaning, value)
        meaning = "Prompt tokens, by where this node got their KV."
        yield self._counter("batonkv_prompt_tokens", meaning, counts.prompt, "source")
        vision = self._node.engine.vision
        images, seconds = (vision.images, vision.seconds) if vision else (0, 0)
        yield self._counter("batonkv_tower_images", "Images run through the vision tower.", images)
        yield self._counter("batonkv_tower_seconds", "Time in the vision tower.", seconds)

    def _transfers(self) -> Iterator[Metric]:
        node = self._node
        moved = {"sent": node.server.sent_blocks, "received": node.client.received_blocks}
        for unit, size in (("bytes", node.block_bytes), ("blocks", 1)):
            values = {
                (direction, transport.name): blocks[transport.name] * size
                for direction, blocks in moved.items()
                for transport in node.transports
            }
            name = f"batonkv_kv_transfer_{unit}"
            yield self._counter(name, f"KV {unit} moved.", values, "direction", "transport")
        outcomes = {name: node.core.receiver.outcomes[name] for name in _FETCH_OUTCOMES}
        yield self._counter("batonkv_kv_fetches", "Fetches that ended.", outcomes, "outcome")
        meaning = "Prompt tokens that a prefill node computed, and this node had to compute again."
        discarded = node.core.receiver.discarded_tokens
        yield self._counter("batonkv_discarded_prefill_tokens", meaning, discarded)
        if node.publisher:
            yield self._gauge("batonkv_redis_up", "Whether Redis answers.", node.publisher.up)

    def _adapters(self) -> Iterator[Metric]:
        slots = self._node.core.scheduler.adapters
        states = {
            "active": len(slots.users),
            "idle": len(slots.held) - len(slots.users),
            "loading": len(slots.loading),
            "empty": slots.count - len(slots.held) - len(slots.loading),
        }
        yield self._gauge("batonkv_adapter_slots", "Slots for --lora-dir.", states, "state")
        meaning = "Sequences that wait for their adapter."
        yield self._gauge("batonkv_adapter_waiting", meaning, len(slots.blocked))
        yield self._counter("batonkv_adapter_loads", "Loads that ended.", slots.outcomes, "outcome")
        yield self._counter("batonkv_adapter_load_seconds", "Time in loads.", slots.load_seconds)
        yield self._counter("batonkv_adapter_evictions", "Adapters evicted.", slots.evictions)

    def _ranks(self) -> Iterator[Metric]:
        shape, ranks = self._node.engine.node, self._node.replica.ranks
        names = "tensor", "pipeline", "data", "experts", "machines"
        sizes = {name: getattr(shape, name) for name in names}
        yield self._info("batonkv_node_shape_info", "How the node's ranks share the model.", sizes)
        steps, sent = (ranks.steps, ranks.sent_bytes) if ranks else ({"work": 0, "idle": 0}, 0)
        meaning = "Steps run on several ranks. In an idle one a replica only lends its experts."
        yield self._counter("batonkv_rank_steps", meaning, steps, "kind")
        yield self._counter("batonkv_rank_step_bytes", "Of steps sent to the other ranks.", sent)

    def _info(self, name: str, meaning: str, facts: Mapping[str, object]) -> Metric:
        return self._gauge(name, meaning, {tuple(map(str, facts.values())): 1}, *facts)

    def _gauge(self, name: str, meaning: str, values: Any, *labels: str) -> Metric:
        return self._fill(GaugeMetricFamily(name, meaning, labels=["model_name", *labels]), values)

    def _counter(self, name: str, meaning: str, values: Any, *labels: str) -> Metric:
        return self._fill(
            CounterMetricFamily(name, meaning, labels=["model_name", *labels]), values
        )

    def _fill(self, family: GaugeMetricFamily | CounterMetricFamily, values: Any) -> Metric:
        """`values` is one number, or numbers by their label or labels."""
        for key, value in (values if isinstance(values, Mapping) else {(): values}).items():
            family.add_metric([self._model, *([key] if isinstance(key, str) else key)], value)
        return family


class ReplicaMetrics(Collector):
    """If there are several, `engine` tells them apart, as in vLLM."""

    def __init__(self, nodes: Sequence["Node"]) -> None:
        self._each = [NodeMetrics(node) for node in nodes]

    def collect(self) -> Iterator[Metric]:
        for alike in zip(*(each.collect() for each in self._each), strict=True):
            if len(alike) > 1:
                alike[0].samples = [
                    sample._replace(labels=sample.labels | {"engine": str(index)})
                    for index, family in enumerate(alike)
                    for sample in family.samples
                ]
            yield alike[0]
