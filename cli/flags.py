"""Every flag of the serving commands, in groups that the commands share."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import BadParameter, Option

from ..checkpoint.opening import ModelSettings
from ..checkpoint.pooling import Convert, Runner
from ..checkpoint.quantization import QuantizationName
from ..images.settings import MAX_IMAGES, MAX_PIXELS, MOST_PIXELS
from ..kvtransfer.settings import TransportChoice
from ..router.settings import Disaggregation
from .parallel_flags import ParallelFlags

API_KEY_VARIABLE = "BATONKV_API_KEY"
REDIS_URL_VARIABLE = "BATONKV_REDIS_URL"
RESPONSE_STORE_VARIABLE = "BATONKV_RESPONSE_STORE"
IDLE_TIMEOUT_VARIABLE = "VLLM_HTTP_TIMEOUT_KEEP_ALIVE"
IDLE_TIMEOUT_S = 75  # past common proxies', so that they are the ones to close


def _trimmed(value: str | None) -> str | None:
    """A Secret that was made from a file keeps the file's last line break."""
    if value is not None and not value.strip():  # `--api-key "$UNSET"` must not open the API
        raise BadParameter("it is blank")
    return value and value.strip()


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadParameter(f"it is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise BadParameter("it must be a JSON object")
    return value


def _json_option(summary: str) -> Any:
    return Option(parser=_json_object, metavar="JSON", help=summary)


SpeculativeConfig = Annotated[
    dict[str, Any] | None,
    _json_option("A drafter: its method, model, num_speculative_tokens and quantization."),
]


@dataclass(frozen=True)
class ModelFlags(ModelSettings):
    revision: Annotated[str | None, Option(help="Branch, tag or commit on the hub.")] = None
    download_dir: Annotated[
        str | None, Option(help="The cache for downloads. Default: Hugging Face's.")
    ] = None
    tokenizer: Annotated[
        str | None, Option(help="A folder or hub name to take the tokenizer from.")
    ] = None
    tokenizer_revision: Annotated[
        str | None, Option(help="The tokenizer's branch, tag or commit.")
    ] = None
    model_impl: Annotated[
        Literal["auto", "batonkv", "vllm", "transformers"],
        Option(help="Whose model code runs. auto: ours if we have it. vllm means batonkv."),
    ] = "auto"
    trust_remote_code: Annotated[
        bool, Option(help="Download and run the Python code that comes with the model.")
    ] = False
    hf_overrides: Annotated[
        dict[str, Any] | None, _json_option("Values in place of config.json's.")
    ] = None
    generation_config: Annotated[
        str,
        Option(help="Sampling defaults: auto (the model's), vllm (none), or a folder with others."),
    ] = "auto"
    override_generation_config: Annotated[
        dict[str, Any] | None, _json_option("Sampling defaults, and max_new_tokens as a limit.")
    ] = None
    language_model_only: Annotated[
        bool, Option(help="Take no images, and load no vision tower.")
    ] = False
    runner: Annotated[
        Runner, Option(help="pooling: give vectors, not text. auto: by the model's files.")
    ] = "auto"
    convert: Annotated[
        Convert, Option(help="embed: pool the model's states, whatever head it has.")
    ] = "auto"
    pooler_config: Annotated[
        dict[str, Any] | None, _json_option("pooling_type, use_activation, dimensions, truncate.")
    ] = None


@dataclass(frozen=True)
class ProcessFlags:
    host: Annotated[str, Option(help="Address to listen on.")] = "127.0.0.1"
    port: Annotated[int, Option(min=0, max=65535, help="HTTP port.")] = 8000
    served_model_name: Annotated[
        list[str] | None, Option(help="The model's name in the API. Repeat it for aliases.")
    ] = None
    lora_modules: Annotated[
        list[str] | None, Option(help="A PEFT adapter, as NAME=PATH or NAME=HUB_NAME. Repeatable.")
    ] = None
    lora_dir: Annotated[
        Path | None, Option(help="A folder of adapters, each loaded when a request names it.")
    ] = None
    max_model_len: Annotated[
        int | None, Option(min=2, help="Longest prompt plus output. Default: the model's.")
    ] = None
    redis_url: Annotated[
        str | None,
        Option(
            envvar=REDIS_URL_VARIABLE,
            callback=_trimmed,
            help="Keep the prefix index in this Redis.",
        ),
    ] = None
    cluster_tls_dir: Annotated[
        Path | None,
        Option(help="Mutual TLS between processes, from this folder's tls.crt, tls.key, ca.crt."),
    ] = None
    shutdown_timeout: Annotated[
        float, Option(min=0, help="Seconds to finish or hand over requests after SIGTERM.")
    ] = 25.0
    log_level: Annotated[Literal["debug", "info", "warning", "error"], Option()] = "info"
    log_format: Annotated[Literal["text", "json"], Option()] = "text"
    # From the launcher: a port that it has opened, and a socket that closes when it dies.
    listen_fd: Annotated[int | None, Option(hidden=True)] = None
    lifeline_fd: Annotated[int | None, Option(hidden=True)] = None


@dataclass(frozen=True)
class EngineFlags:
    """Each is a field of `EngineSettings`."""

    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"],
        Option(help="Of weights and KV. auto: float16 if stored so, else bfloat16."),
    ] = "auto"
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8"], Option(help="fp8 halves 16-bit KV and hand-offs. auto: --dtype.")
    ] = "auto"
    quantization: Annotated[
        QuantizationName | None,
        Option(
            "--quantization",
            "-q",
            metavar="NAME",
            help="fp8, int8 or int4 rounds a 16-bit checkpoint. A quantised one needs no flag.",
        ),
    ] = None
    device: Annotated[str, Option(help="auto (a GPU if there is one), cpu, cuda or cuda:N.")] = (
        "auto"
    )
    kernels: Annotated[
        str, Option(help="auto, cpu (C++), triton, flash-attn or reference (PyTorch).")
    ] = "auto"
    load_format: Annotated[
        Literal["auto", "safetensors", "dummy"],
        Option(
            help="safetensors: never a .bin file. dummy: random weights, from the config alone."
        ),
    ] = "auto"
    threads: Annotated[
        int | None, Option(min=1, max=1024, help="For each node. Default: its share of the cores.")
    ] = None
    block_size: Annotated[int, Option(min=1, max=1024, help="Tokens in a KV block.")] = 16
    num_blocks: Annotated[
        int | None, Option(min=1, help="KV blocks in each node. Default: from its memory.")
    ] = None
    gpu_memory_utilization: Annotated[
        float, Option(min=0.01, max=1, help="Share of each GPU's memory to use.")
    ] = 0.9
    max_num_seqs: Annotated[int, Option(min=1, max=8192, help="Sequences in one step.")] = 256
    max_num_batched_tokens: Annotated[
        int | None,
        Option(min=1, max=2**18, help="Tokens in one step. Default: 512 on a CPU, 8192 on a GPU."),
    ] = None
    enable_prefix_caching: Annotated[bool, Option(help="Reuse KV between requests.")] = True
    keep_whole_windows: Annotated[
        bool, Option(help="Keep the KV that a sliding window has passed, as release 0.1 does.")
    ] = False
    overlap: Annotated[bool, Option(help="Plan each step while the one before it runs.")] = True
    enforce_eager: Annotated[bool, Option(help="Capture no steps, and so no CUDA graphs.")] = False
    disable_custom_all_reduce: Annotated[
        bool, Option(help="Leave every sum between GPUs to NCCL, without trying symmetric memory.")
    ] = False
    speculative_tokens: Annotated[
        int, Option(min=0, max=64, help="Guess up to this many tokens a step from the context.")
    ] = 0
    speculative_config: SpeculativeConfig = None
    max_loras: Annotated[
        int, Option(min=1, max=4096, help="Adapters from --lora-dir that a node holds at once.")
    ] = 16
    max_lora_rank: Annotated[
        int, Option(min=1, max=1024, help="The highest rank of an adapter in --lora-dir.")
    ] = 16
    node_index: Annotated[int, Option(min=0, hidden=True)] = 0
    node_count: Annotated[int, Option(min=1, hidden=True)] = 1


@dataclass(frozen=True)
class NodeFlags(ParallelFlags):
    kv_transport: Annotated[
        TransportChoice, Option(help="auto: NIXL on a GPU, if it is installed; else TCP.")
    ] = "auto"
    host_cache_gib: Annotated[
        float, Option(min=0, max=2**20, help="Host memory, for each node, that keeps evicted KV.")
    ] = 0.0
    disk_cache_dir: Annotated[
        Path | None, Option(help="Keep KV in this directory too, where it outlives a restart.")
    ] = None
    disk_cache_gib: Annotated[
        float, Option(min=0, max=2**16, help="The most that each node keeps there.")
    ] = 32.0
    disk_cache_wait: Annotated[
        float,
        Option(min=0, max=3600, help="Seconds to wait at start-up for a leaving node's blocks."),
    ] = 0.0
    max_queued_requests: Annotated[
        int, Option(min=1, help="Requests that may wait on each node. Past it, clients get 429.")
    ] = 1024
    stream_gap: Annotated[
        float | None,
        Option(
            min=0,
            max=3600,
            help="Seconds between a stream's tokens to aim for beside prompts. 0: no limit. "
            "Default: 0.12, or four steps without prompts if that is longer.",
        ),
    ] = None
    step_timeout: Annotated[
        float, Option(min=1, help="Seconds after which a step counts as hung, and the node exits.")
    ] = 120.0


@dataclass(frozen=True)
class NodeCounts:
    prefill: Annotated[int, Option(min=0, max=64, help="Prefill nodes.")] = 0
    decode: Annotated[int, Option(min=1, max=64, help="Decode nodes.")] = 1


@dataclass(frozen=True)
class PortFlags:
    """Peers learn these from the HTTP port, so only a firewall needs them fixed."""

    peer_port: Annotated[
        int, Option(min=0, max=65535, help="Port for routers and peers. Default: any.")
    ] = 0
    kv_port: Annotated[
        int, Option(min=0, max=65535, help="Port for KV by TCP, plus the local rank. Default: any.")
    ] = 0


@dataclass(frozen=True)
class RankFlags:
    """What a rank is told by the process that starts it."""

    rank: int = 0
    leader_fd: int = 0  # none on another machine than the leader's


@dataclass(frozen=True)
class RouterFlags:
    disaggregate: Annotated[Disaggregation, Option(help="When to use a prefill node.")] = "auto"
    rebalance: Annotated[bool, Option(help="Move nodes to whichever role is the bottleneck.")] = (
        False
    )
    chat_template: Annotated[
        str | None, Option(help="A Jinja template, or its file, in place of the model's.")
    ] = None
    tool_call_parser: Annotated[
        str | None,
        Option(help="The format of tool calls, by vLLM's name. Default: the template's."),
    ] = None
    reasoning_parser: Annotated[
        str | None, Option(help="The format of reasoning, by vLLM's name. Default: the template's.")
    ] = None
    default_chat_template_kwargs: Annotated[
        dict[str, Any] | None, _json_option("Variables for the template. A request's own win.")
    ] = None
    seed: Annotated[
        int | None, Option(help="Seeds the requests that bring no seed, in order of arrival.")
    ] = None
    root_path: Annotated[str, Option(help="The prefix under which a proxy shows the API.")] = ""
    node_headers: Annotated[bool, Option(help="Name the nodes in each reply's headers.")] = True
    allowed_origins: Annotated[
        list[str] | None, Option(help="An origin whose pages may call the API, or *. Repeatable.")
    ] = None
    allowed_media_domains: Annotated[
        list[str] | None, Option(help="A host that images may be fetched from. Repeatable.")
    ] = None
    max_images: Annotated[int, Option(min=1, help="Images in one prompt.")] = MAX_IMAGES
    max_image_pixels: Annotated[
        int, Option(min=1, max=MOST_PIXELS, help="Pixels in one image, before it is resized.")
    ] = MAX_PIXELS
    api_key: Annotated[
        str | None,
        Option(
            # Without vLLM's, a manifest that was moved here would leave its API open.
            envvar=[API_KEY_VARIABLE, "VLLM_API_KEY"],
            callback=_trimmed,
            help="Clients must send this key, or one of these.",
        ),
    ] = None
    ssl_certfile: Annotated[
        Path | None, Option(help="Serve HTTPS with this certificate, and follow its renewals.")
    ] = None
    ssl_keyfile: Annotated[
        Path | None, Option(help="The certificate's key. Default: in the same file.")
    ] = None
    tenants: Annotated[
        Path | None, Option(help="A YAML file of tenants: their keys, weights and limits.")
    ] = None
    otlp_traces_endpoint: Annotated[
        str | None, Option(help="Send OpenTelemetry traces to this collector, by gRPC or HTTP.")
    ] = None
    response_store: Annotated[
        str | None,
        Option(
            envvar=RESPONSE_STORE_VARIABLE,
            callback=_trimmed,
            metavar="URL",
            help="Store responses in this Redis, which must not evict.",
        ),
    ] = None
    response_expiry: Annotated[
        int, Option(min=1, max=10**9, help="Seconds for which a response is stored.")
    ] = 86400
    idle_timeout: Annotated[
        int,
        Option(
            min=1,
            max=10**6,
            envvar=IDLE_TIMEOUT_VARIABLE,
            help="Seconds that a client's idle connection stays open.",
        ),
    ] = IDLE_TIMEOUT_S
    node_timeout: Annotated[
        float, Option(min=1, help="Seconds of silence after which a node is given up.")
    ] = 4.0
    node_wait: Annotated[
        float, Option(min=0, help="Seconds that a request waits when no node is left.")
    ] = 20.0
    queue_timeout: Annotated[
        float | None, Option(min=0, help="Seconds that a request waits for room; then a 429.")
    ] = None
    trust_node_code: Annotated[
        bool, Option(help="Run the code of a model that a node with --trust-remote-code brings.")
    ] = False
    startup_wait: Annotated[float, Option(hidden=True)] = 3.0
    # For a manifest's probes and scrapes: silent until ready, and with the nodes' metrics.
    as_vllm: Annotated[bool, Option(hidden=True)] = False

    @property
    def api_keys(self) -> tuple[str, ...]:
        """One on each line, so that they fit in one variable or one Secret."""
        return tuple(filter(None, map(str.strip, (self.api_key or "").splitlines())))
