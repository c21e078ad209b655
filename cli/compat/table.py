"""vLLM's flags that batonkv lacks: the values at which each asks for what it does anyway."""

from dataclasses import dataclass
from typing import Any


class _AnyValue:
    def __contains__(self, value: object) -> bool:
        return isinstance(value, str)


ANY = _AnyValue()
ON, OFF, EITHER, NEVER = (True,), (False,), (True, False), ()

KERNELS = "batonkv has its own kernels, which --kernels chooses among; leave it out"
GRAPHS = "steps are captured but never compiled, and --enforce-eager turns that off; leave it out"
MEDIA = "only text and images are served, with the model's own processor; leave it out"
SPECULATION = "write it as a key of --speculative-config"
REPLICAS = "run more nodes, with `batonkv serve --decode N` or `batonkv decode`"
RANKS = "ranks split a model by tensor, stage or expert, and --nnodes takes the place of Ray"
EXPERTS = "experts stay on their ranks, and rows reach them by torch.distributed; leave it out"

# By what to do about any other value. A flag whose values are True or False is a switch.
_ROWS: dict[str, dict[str, Any]] = {
    "it is always on; leave it out": {
        "enable-auto-tool-choice": ON,
        "enable-reasoning": ON,
        "enable-prompt-tokens-details": ON,
        "enable-request-id-headers": ON,
    },
    "prompts are always computed in chunks; raise --max-num-batched-tokens": {
        "enable-chunked-prefill": ON,
    },
    "--max-num-batched-tokens and --stream-gap set the size of a chunk": {
        "long-prefill-token-threshold": ("0",),
    },
    "a request's `priority` always counts, and equals go in order; leave it out": {
        "scheduling-policy": ("priority",),
    },
    "an evicted adapter is read again from --lora-dir, through the system's file cache": {
        "max-cpu-loras": ANY,
    },
    "--lora-modules or --lora-dir turns adapters on; they are held whole, in --dtype": {
        "enable-lora": EITHER,
        "lora-dtype": ("auto",),
        "lora-target-modules": NEVER,
        "fully-sharded-loras": OFF,
    },
    "the log has one line for each generation, without its text; see --log-level": {
        "disable-log-requests": ON,
        "enable-log-requests": EITHER,
        "enable-log-outputs": OFF,
        "max-log-len": ANY,
        "disable-log-stats": ON,
        "uvicorn-log-level": ANY,
        "disable-uvicorn-access-log": ON,
        "disable-access-log-for-endpoints": ANY,
        "use-tqdm-on-load": OFF,
        "logging-config": NEVER,
        "log-config-file": NEVER,
    },
    "every layer's KV has one type; leave it out": {"kv-cache-dtype-skip-layers": NEVER},
    "FP8 KV has the checkpoint's scales, or none; leave it out": {"calculate-kv-scales": OFF},
    "size the pool with --gpu-memory-utilization or --num-blocks": {"kv-cache-memory-bytes": NEVER},
    "the model's windows always apply; leave it out": {"disable-sliding-window": OFF},
    "--host-cache-gib keeps evicted KV in host memory": {
        "kv-offloading-backend": ("native",),
        "swap-space": ANY,  # vLLM itself stopped using it before it dropped the flag
    },
    "routers learn of cached blocks by themselves, or through --redis-url; leave it out": {
        "kv-events-config": NEVER,
        "prefix-caching-hash-algo": NEVER,
    },
    "weights stay on the device; raise --tensor-parallel-size": {"cpu-offload-gb": ("0",)},
    "use --quantization fp8, int8 or int4": {"quantization-config": NEVER},
    "models are read in Hugging Face's format; leave it out": {
        "tokenizer-mode": ("auto", "hf"),
        "config-format": ("auto", "hf"),
        "safetensors-load-strategy": ("lazy",),
        "model-loader-extra-config": NEVER,
    },
    "change the config with --hf-overrides": {"hf-config-path": NEVER},
    "a model's code comes from its --revision": {"code-revision": NEVER},
    "choose the GPUs with CUDA_VISIBLE_DEVICES": {"device-ids": NEVER},
    "the router always has a tokenizer, and a `prompt` may be token ids; leave it out": {
        "skip-tokenizer-init": OFF,
        "tokens-only": OFF,
    },
    "--api-key guards /docs too; leave it out": {"disable-fastapi-docs": OFF},
    "set HF_TOKEN in the environment": {"hf-token": NEVER},
    MEDIA: {
        "skip-mm-profiling": ON,
        "mm-processor-cache-gb": ("0",),
        "enable-prompt-embeds": OFF,
        "allowed-local-media-path": NEVER,
        "media-io-kwargs": NEVER,
        "ec-transfer-config": NEVER,
    },
    RANKS: {
        "decode-context-parallel-size": ("1",),
        "prefill-context-parallel-size": ("1",),
        "distributed-executor-backend": ("mp", "uni"),
    },
    EXPERTS: {
        "enable-eplb": OFF,
        "enable-dbo": OFF,
        "all2all-backend": NEVER,
        "num-redundant-experts": ("0",),
    },
    KERNELS: {
        "disable-cascade-attn": ON,
        "enable-flashinfer-autotune": OFF,
        "disable-flashinfer-autotune": ON,
        "moe-backend": ("auto",),
        "linear-backend": ("auto",),
        "kernel-config": NEVER,
        "numa-bind": OFF,
    },
    GRAPHS: {
        "max-cudagraph-capture-size": ("512",),
        "cudagraph-capture-sizes": NEVER,
        "cuda-graph-sizes": NEVER,
        "max-seq-len-to-capture": ANY,  # a sequence of any length is
    },
    "each step is planned while the one before it runs; leave it out": {
        "num-scheduler-steps": ("1",),
    },
    "the template gets a message's text in the form that it reads; leave it out": {
        "chat-template-content-format": ("auto", "string"),
    },
    "a request cannot bring a template; use --chat-template": {"trust-request-chat-template": OFF},
    "llguidance enforces structured output; leave it out": {
        "guided-decoding-backend": ("auto", "guidance"),
    },
    "a request can have 20 raw logprobs a token; leave it out": {
        "max-logprobs": ("20",),
        "logprobs-mode": ("raw_logprobs",),
    },
    "each token is sent as it comes; leave it out": {"stream-interval": ("1",)},
    "a request asks for this itself, by `stream_options` or `return_token_ids`": {
        "enable-force-include-usage": OFF,
        "return-tokens-as-token-ids": OFF,
    },
    "run more of `batonkv router`": {"api-server-count": ("1",)},
    "the API is HTTP, on --host and --port": {"grpc": OFF, "grpc-port": NEVER, "uds": NEVER},
    "--allowed-origins lets pages send any header, but no cookies; leave it out": {
        "allowed-headers": ('["*"]',),
        "allowed-methods": ('["*"]',),
        "allow-credentials": OFF,
    },
    "--max-queued-requests bounds each node's queue": {
        "max-num-queued-reqs": NEVER,
        "max-num-queued-tokens": NEVER,
    },
    "/metrics has the load, and each request's log line its timings; leave it out": {
        "enable-server-load-tracking": OFF,
        "enable-per-request-metrics": OFF,
    },
    "a node keeps its weights until it stops; scale it to zero": {
        "enable-sleep-mode": OFF,
        "weight-transfer-config": NEVER,
    },
    "--otlp-traces-endpoint traces each request's phases, but not the model's steps": {
        "collect-detailed-traces": NEVER,
    },
    "there are no plug-ins; --tool-call-parser and --reasoning-parser name built-in formats": {
        "tool-parser-plugin": NEVER,
        "reasoning-parser-plugin": NEVER,
    },
    "there are no plug-ins; a request has `logit_bias` and `structured_outputs`": {
        "logits-processors": NEVER,
    },
    "renewed certificates are always taken up; leave it out": {"enable-ssl-refresh": EITHER},
    "clients show a key; for their certificates, end TLS at a proxy": {"ssl-cert-reqs": ("0",)},
    "there are no plug-ins; put a proxy in front": {"middleware": NEVER},
    # Dynamo's workers take vLLM's flags, and these.
    "the role is the command: `batonkv prefill` or `batonkv decode`": {
        "disaggregation-mode": NEVER
    },
    "use --tool-call-parser": {"dyn-tool-call-parser": NEVER},
    "use --reasoning-parser": {"dyn-reasoning-parser": NEVER},
}
_ADVICE_BY_PREFIX = {
    "data-parallel-": f"{REPLICAS}; replicas that share experts span machines by --nnodes",
    "mm-": MEDIA,
    "video-": MEDIA,
    "spec-": SPECULATION,
    "eplb-": EXPERTS,
    "mamba-": "recurrent states are float32, and are cached by themselves; leave it out",
    "ssl-": "TLS takes only --ssl-certfile and --ssl-keyfile; for more, end it at a proxy",
}


@dataclass(frozen=True)
class Row:
    accepted: Any
    advice: str

    @property
    def is_switch(self) -> bool:
        return self.accepted in (ON, OFF, EITHER)


TABLE = {
    name: Row(accepted, advice)
    for advice, flags in _ROWS.items()
    for name, accepted in flags.items()
}


def advice_for_unlisted(name: str) -> str | None:
    return next((text for start, text in _ADVICE_BY_PREFIX.items() if name.startswith(start)), None)
