"""The settings of a model that decide its maths, read from config.json."""

from typing import Any, Literal, TypeVar

import msgspec

from ..common.errors import StartupError
from .families import model_fields, only_llama
from .layer_caches import Attended, Borrowed, LayerCache
from .rope import Positive, Rope, Size

DType = Literal["float32", "bfloat16", "float16"]
KvDType = DType | Literal["fp8"]
DTYPE_BYTES: dict[KvDType, int] = {"float32": 4, "bfloat16": 2, "float16": 2, "fp8": 1}
_Config = TypeVar("_Config", bound="ModelConfig")


class ExpertsConfig(msgspec.Struct, frozen=True):
    count: Size
    per_token: Size
    intermediate_size: Size
    renormalize: bool  # the chosen experts' shares are made to sum to one
    layers: tuple[int, ...]  # the others have a plain MLP

    def __post_init__(self) -> None:
        if self.per_token > self.count:
            raise ValueError("num_experts_per_tok must not be more than the number of experts")

    def rows(self, name: str, active: bool) -> dict[str, int]:
        used = self.per_token if active else self.count
        return mlp_rows(f"{name}.0", used * self.intermediate_size)


class ModelShape(msgspec.Struct, frozen=True):
    """The sizes that the kernels, the ranks and the KV pool go by."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Size
    max_position_embeddings: Size

    def check_ranks(self, size: int) -> None:
        heads, kv_heads = self.num_attention_heads, self.num_key_value_heads
        fitting = [
            ranks
            for ranks in range(1, heads + 1)
            if heads % ranks == 0 and (kv_heads % ranks == 0 or ranks % kv_heads == 0)
        ]
        if size not in fitting:
            raise StartupError(
                f"--tensor-parallel-size {size} cannot split {heads} attention heads and "
                f"{kv_heads} KV heads evenly; these can: {', '.join(map(str, fitting))}"
            )

    def layer_caches(self) -> tuple[LayerCache, ...]:
        return (Attended(self.num_key_value_heads, self.head_dim),) * self.num_hidden_layers

    def stage_starts(self) -> list[int]:
        """The layers, past the first, that need only the hidden state from those before them."""
        layers = self.layer_caches()
        lent = [range(each.layer, i) for i, each in enumerate(layers) if isinstance(each, Borrowed)]
        return [i for i in range(1, len(layers)) if not any(i - 1 in span for span in lent)]

    def attention_rows(self, queries: str, *stored: str) -> dict[str, int]:
        """Of the hidden size, for these matrices and the output's."""
        heads = dict.fromkeys([queries, "o_proj"], self.num_attention_heads)
        heads |= dict.fromkeys(stored, self.num_key_value_heads)
        return {f"self_attn.{matrix}": count * self.head_dim for matrix, count in heads.items()}

    def kv_bytes_per_token(self, dtype: KvDType) -> int:
        """Until a window passes it."""
        layers = (layer for layer in self.layer_caches() if isinstance(layer, Attended))
        return sum(layer.heads * layer.head_values for layer in layers) * DTYPE_BYTES[dtype]


class ModelConfig(ModelShape, frozen=True):
    """Every tuned family in one form. The fields with a default are how they differ from Llama.

    Fingerprints hash the fields, so a new family adds its own in a subclass.
    """

    rms_norm_eps: Positive
    hidden_act: Literal["silu", "gelu_tanh"]
    rope_parameters: Rope
    tie_word_embeddings: bool

    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
    windows: tuple[Size | None, ...] = ()  # by layer: how many tokens it attends to
    windowed_rope: Rope | None = None  # if layers with a window have their own
    head_norms: bool = False  # on each query and key, before it is rotated
    output_norms: bool = False  # on what attention and the MLP add to the residual
    norm_offset: float = 0  # added to every norm's stored weight
    attention_multiplier: Positive | None = None  # in place of head_dim ** -0.5
    embedding_multiplier: Positive = 1
    residual_multiplier: Positive = 1
    logits_scaling: Positive = 1  # a divisor
    experts: ExpertsConfig | None = None
    overflows_float16: bool = False

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.head_dim % 2:
            raise ValueError("head_dim must be even")

    def layer_caches(self) -> tuple[LayerCache, ...]:
        windows = self.windows or (None,) * self.num_hidden_layers
        return tuple(Attended(self.num_key_value_heads, self.head_dim, each) for each in windows)

    def matrix_parameters(self, *, active: bool = False) -> int:
        """All but norms and biases. With `active`, only the experts that one token uses."""
        return sum(self.matrices(active).values())

    def matrices(self, active: bool = False) -> dict[str, int]:
        """Parameters by module. The first expert stands for the others."""
        ends = ["model.embed_tokens", "lm_head"][: 2 - self.tie_word_embeddings]
        rows = dict.fromkeys(ends, self.vocab_size)
        for index in range(self.num_hidden_layers):
            own = self.layer_rows(index, active)
            rows |= {f"model.layers.{index}.{module}": count for module, count in own.items()}
        return {module: count * self.hidden_size for module, count in rows.items()}

    def layer_rows(self, index: int, active: bool) -> dict[str, int]:
        """Of the hidden size, by module."""
        rows = self.attention_rows("q_proj", "k_proj", "v_proj")
        if not (m := self.experts) or index not in m.layers:
            return rows | mlp_rows("mlp", self.intermediate_size)
        return rows | m.rows("mlp.experts", active) | {"mlp.gate": m.count}


def mlp_rows(name: str, inner: int) -> dict[str, int]:
    return {f"{name}.{matrix}_proj": inner for matrix in ("gate", "up", "down")}


def parse_config(raw: dict[str, Any]) -> ModelConfig:
    return msgspec.convert(msgspec.to_builtins(model_fields(raw)), ModelConfig)


def llama_part(keys: dict[str, Any], kind: type[_Config]) -> _Config:
    """The keys that Llama also has, as a `kind`. The caller answers for all the others."""
    return msgspec.convert(msgspec.to_builtins(model_fields(only_llama(keys))), kind)
