from dataclasses import dataclass
from typing import Any, Literal

from ..checkpoint.config import DType
from ..checkpoint.quantization import QuantizationName
from ..checkpoint.speculation import Speculation, read_speculation


@dataclass(frozen=True)
class EngineSettings:
    """None leaves a value to the model or the machine."""

    dtype: DType | Literal["auto"] = "auto"
    quantization: QuantizationName | None = None
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    device: str = "auto"
    kernels: str = "auto"
    load_format: Literal["auto", "safetensors", "dummy"] = "auto"
    threads: int | None = None
    max_model_len: int | None = None
    block_size: int = 16
    num_blocks: int | None = None
    gpu_memory_utilization: float = 0.9
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None
    enable_prefix_caching: bool = True
    keep_whole_windows: bool = False  # as release 0.1 does
    overlap: bool = True
    enforce_eager: bool = False  # no captured steps
    disable_custom_all_reduce: bool = False  # NCCL does every sum
    speculative_tokens: int = 0
    speculative_config: dict[str, Any] | None = None
    enable_lora: bool = False  # adapters may come on demand
    max_loras: int = 16  # of those, held at once
    max_lora_rank: int = 16
    node_index: int = 0  # among the `node_count` nodes that share this machine's memory and GPUs
    node_count: int = 1

    @property
    def speculation(self) -> Speculation | None:
        return read_speculation(self.speculative_config, self.speculative_tokens)
