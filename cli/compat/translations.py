"""vLLM's flags, and values of flags, that batonkv honours under another name."""

import json
from collections.abc import Callable, Collection
from typing import Any

from ...checkpoint.speculation import read_speculation
from ...common.errors import StartupError
from .syntax import Value, count_of
from .table import GRAPHS, KERNELS, MEDIA

# None leaves a flag at its default. A dict is added to the flag's JSON.
Flags = dict[str, Value | dict[str, Any] | None]

_KERNELS = {"auto": "auto", "flash_attn": "flash-attn", "triton_attn": "triton"}


class Refusal(Exception):
    """Its message says what to do instead."""


def _count(name: str) -> Callable[[str], Flags]:
    return lambda text: {name: str(count_of(text) or text)}


def _max_model_len(text: str) -> Flags:
    """By default it is the model's, and a pool that is too small lowers it."""
    return {
        "max-model-len": None if text.lower() in ("-1", "auto") else str(count_of(text) or text)
    }


def _load_format(text: str) -> Flags:
    if text not in ("auto", "hf", "safetensors", "dummy"):
        raise Refusal("weights are read as Hugging Face stores them; use auto or safetensors")
    return {"load-format": "auto" if text == "hf" else text}


def _kv_cache_dtype(text: str) -> Flags:
    if text not in ("auto", "fp8", "fp8_e4m3"):
        raise Refusal("KV is kept in --dtype or in E4M3; use auto or fp8")
    return {"kv-cache-dtype": text.removesuffix("_e4m3")}


def _lora_modules(entries: list[str]) -> Flags:
    def plain(entry: str) -> str:
        module = _object(entry, ["name", "path", "base_model_name"], "write NAME=PATH")
        if not {"name", "path"} <= module.keys():
            raise Refusal("an adapter needs a name and a path")
        return f"{module['name']}={module['path']}"

    return {"lora-modules": [plain(e) if e.startswith("{") else e for e in entries]}


def _speculation(text: str) -> Flags:
    if not isinstance(config := _json(text), dict):
        raise Refusal("it must be a JSON object")
    try:
        speculation = read_speculation(config)
    except StartupError as error:
        raise Refusal(str(error).partition(": ")[2]) from None
    if speculation and speculation.method == "ngram":
        return {"speculative-tokens": str(speculation.num_speculative_tokens)}
    return {"speculative-config": text}


def _kv_transfer(text: str) -> Flags:
    advice = "KV moves between `batonkv prefill` and `batonkv decode` by itself; leave it out"
    config = _object(text, ["kv_connector", "kv_role", "kv_connector_extra_config"], advice)
    match config.get("kv_connector"), config.get("kv_connector_extra_config") or {}:
        case "NixlConnector", extra if not extra:
            return {"kv-transport": "nixl"}
        case "OffloadingConnector", {"cpu_bytes_to_use": int(size), **more} if not more:
            return {"host-cache-gib": str(min(size, 2**80) / 2**30)}
    raise Refusal(f"{advice}, or use --host-cache-gib to keep more of it")


def _attention_backend(text: str) -> Flags:
    if text.lower() not in _KERNELS:
        raise Refusal(KERNELS)
    return {"kernels": _KERNELS[text.lower()]}


def _attention(text: str) -> Flags:
    return _attention_backend(str(_object(text, ["backend"], KERNELS).get("backend", "auto")))


def _compilation(text: str) -> Flags:
    config = _object(text, ["mode", "cudagraph_mode"], GRAPHS)
    graphs = config.get("cudagraph_mode")
    if config.get("mode", 0) not in (0, "NONE") or graphs not in (None, "NONE", "FULL"):
        raise Refusal(GRAPHS)
    return {"enforce-eager": True} if graphs == "NONE" else {}


def _optimization_level(text: str) -> Flags:
    if text != "0":
        raise Refusal(GRAPHS)
    return {"enforce-eager": True}


def _media_limits(text: str) -> Flags:
    limits = _object(text, ["image", "video", "audio"], MEDIA)
    images = limits.pop("image", None)
    if any(limits.values()):
        raise Refusal(MEDIA)
    if isinstance(images, dict):  # with a size to reserve memory by
        images = images.get("count")
    if images is None:
        return {}
    return {"language-model-only": True} if images == 0 else {"max-images": str(images)}


def _structured_outputs(text: str) -> Flags:
    advice = "llguidance enforces structured output; leave it out"
    config = _object(text, ["backend", "reasoning_parser"], advice)
    if config.get("backend", "auto") not in ("auto", "guidance"):
        raise Refusal(advice)
    return {"reasoning-parser": str(parser)} if (parser := config.get("reasoning_parser")) else {}


def _task(text: str) -> Flags:
    if text in ("auto", "generate"):
        return {} if text == "auto" else {"runner": text}
    if text in ("embed", "embedding"):
        return {"convert": "embed"}
    if text in ("classify", "reward"):
        return {"convert": "classify"}
    if text != "score":
        raise Refusal("the tasks are generate, embed, score, classify and reward")
    return {"runner": "pooling"}


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"it is not JSON: {error}") from None


def _object(text: str, keys: Collection[str], advice: str) -> dict[str, Any]:
    """Any other key asks for something that batonkv does not do."""
    value = _json(text)
    if not isinstance(value, dict) or value.keys() - keys:
        raise Refusal(advice)
    return value


TRANSLATIONS: dict[str, Callable[[Any], Flags]] = {
    # Flags of our own, whose values vLLM has more ways to write.
    "max-model-len": _max_model_len,
    "max-num-batched-tokens": _count("max-num-batched-tokens"),
    "dtype": lambda text: {"dtype": {"half": "float16", "float": "float32"}.get(text, text)},
    "quantization": lambda text: {"quantization": None if text == "None" else text},
    "kv-cache-dtype": _kv_cache_dtype,
    "load-format": _load_format,
    "log-level": lambda text: {"log-level": text.lower()},
    "lora-modules": _lora_modules,
    "api-key": lambda keys: {"api-key": "\n".join(keys) if all(map(str.strip, keys)) else ""},
    # vLLM's own.
    "async-scheduling": lambda on: {"overlap": on},
    "disable-prefix-caching": lambda on: {"enable-prefix-caching": not on},
    "disable-hybrid-kv-cache-manager": lambda on: {"keep-whole-windows": on},
    "data-parallel-size": lambda text: {} if text == "1" else {"decode": text},
    "device-memory-utilization": lambda text: {"gpu-memory-utilization": text},
    "num-gpu-blocks-override": _count("num-blocks"),
    "kv-offloading-size": lambda text: {"host-cache-gib": text},
    "rope-scaling": lambda text: {"hf-overrides": {"rope_scaling": _json(text)}},
    "rope-theta": lambda text: {"hf-overrides": {"rope_theta": _json(text)}},
    "task": _task,
    "override-pooler-config": lambda text: {"pooler-config": text},
    "speculative-config": _speculation,
    "kv-transfer-config": _kv_transfer,
    "attention-backend": _attention_backend,
    "attention-config": _attention,
    "compilation-config": _compilation,
    "optimization-level": _optimization_level,
    "limit-mm-per-prompt": _media_limits,
    "structured-outputs-config": _structured_outputs,
}
