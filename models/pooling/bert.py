"""BERT, and the encoders that differ from it in names, in where positions begin, or in the head."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...checkpoint.checkpoint import Checkpoint
from ...checkpoint.general import transformers_config
from ...checkpoint.pooling import COUNTS_FROM_PADDING, Activation, Pooling, padding_id
from ...kernels.device import upload
from ...kernels.encoder import Spans, check_encoder_kernels, encoder_kernels
from ...layers.linear import ALL, Part
from ...layers.loader import Loader, Target
from ...protocol.pooling import Text
from .parts import HeadLayer, Network, PoolingBlueprint, Room, TrunkWeights, pool, token_types


@dataclass(frozen=True)
class _Names:
    trunk: str
    head: tuple[str, Activation, str]  # a layer on the first token, and the one that gives logits
    layers: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    out: str = "attention.output.dense"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    norms: tuple[str, str] = ("attention.output.LayerNorm", "output.LayerNorm")


_ROBERTA = _Names("roberta", ("classifier.dense", "tanh", "classifier.out_proj"))
ENCODERS = {  # by model type
    "bert": _Names("bert", ("bert.pooler.dense", "tanh", "classifier")),
    **dict.fromkeys(["roberta", "xlm-roberta", "camembert"], _ROBERTA),
    "electra": _Names("electra", ("classifier.dense", "gelu", "classifier.out_proj")),
    "distilbert": _Names(
        "distilbert",
        ("pre_classifier", "relu", "classifier"),
        layers="transformer.layer",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        out="attention.out_lin",
        up="ffn.lin1",
        down="ffn.lin2",
        norms=("sa_layer_norm", "output_layer_norm"),
    ),
}


def bert_blueprint(checkpoint: Checkpoint, pooling: Pooling, dummy: bool) -> PoolingBlueprint:
    """A `ValueError` leaves the checkpoint to the general tier."""
    if checkpoint.quantization:
        raise ValueError("a quantised encoder is not tuned")
    config = transformers_config(checkpoint.raw_config)
    usual = {"hidden_act": "gelu", "activation": "gelu", "position_embedding_type": "absolute"}
    for key, value in (usual | {"is_decoder": False, "embedding_size": config.hidden_size}).items():
        if getattr(config, key, value) != value:
            raise ValueError(f"{key}={getattr(config, key)} is not tuned")
    names, heads = ENCODERS[config.model_type], config.num_attention_heads

    def build(target: Target, room: Room) -> Network:
        weights = TrunkWeights(checkpoint, names.trunk, dummy)
        return Bert(config, names, pooling, Loader(weights, target))

    def check(backend: Any, dtype: torch.dtype) -> None:
        check_encoder_kernels(backend, heads, config.hidden_size // heads, dtype)

    return PoolingBlueprint("tuned", build, check)


class Bert:
    def __init__(self, config: Any, names: _Names, pooling: Pooling, loader: Loader) -> None:
        self._loader, self._backend = loader, loader.backend
        self._ops, self._modes = encoder_kernels(loader.backend), pooling.modes or ("cls",)
        self._dtype = self._ops.dtype(loader.target.dtype)
        self._hidden, self._heads = config.hidden_size, config.num_attention_heads
        self._eps = getattr(config, "layer_norm_eps", 1e-12)
        counts_from_padding = config.model_type in COUNTS_FROM_PADDING
        self._padding = padding_id(config.to_dict()) if counts_from_padding else None

        tables = f"{names.trunk}.embeddings"
        self._words = self._table(f"{tables}.word_embeddings", config.vocab_size)
        self._places = self._table(f"{tables}.position_embeddings", config.max_position_embeddings)
        types = getattr(config, "type_vocab_size", 0)
        self._types = self._table(f"{tables}.token_type_embeddings", types) if types else None
        self._norm = self._affine(f"{tables}.LayerNorm")
        inner = getattr(config, "intermediate_size", None) or config.hidden_dim
        self._blocks = [
            self._block(names, f"{names.trunk}.{names.layers}.{index}", inner)
            for index in range(config.num_hidden_layers)
        ]
        self._head = []
        if pooling.labels:
            (first, activation, last), device = names.head, self._backend.device
            self._head = [
                HeadLayer(loader.weights, first, (self._hidden,) * 2, device, activation),
                HeadLayer(loader.weights, last, (len(pooling.labels), self._hidden), device),
            ]

    def __call__(self, texts: Sequence[Text]) -> Tensor:
        ops, linear, eps = self._ops, self._backend.linear, self._eps
        spans = Spans.of([len(text.tokens) for text in texts], self._backend.device)
        x = self._embed(texts)
        for qkv, out, after_attention, up, down, after_mlp in self._blocks:
            attended = ops.attend(linear(x, qkv), spans, self._heads)
            x = ops.layer_norm(x, linear(attended, out), after_attention, eps)
            x = ops.layer_norm(x, linear(ops.gelu(linear(x, up)), down), after_mlp, eps)
        x = pool(x, texts, self._modes)
        for layer in self._head:
            x = layer(x)
        return x

    def _embed(self, texts: Sequence[Text]) -> Tensor:
        def rows(table: Tensor, indices: Any) -> Tensor:
            return table.index_select(0, upload(indices, torch.int64, table.device)).to(self._dtype)

        ids = [np.array(text.tokens) for text in texts]
        x = rows(self._words, np.concatenate(ids))
        if self._types is not None:
            types = np.fromiter(chain.from_iterable(map(token_types, texts)), int)
            x += rows(self._types, types.clip(max=len(self._types) - 1))
        places = rows(self._places, np.concatenate([self._positions(each) for each in ids]))
        return self._ops.layer_norm(x, places, self._norm, self._eps)

    def _positions(self, ids: Any) -> Any:
        if self._padding is None:
            return np.arange(len(ids))
        counted = ids != self._padding  # a text may spell that token out
        return counted.cumsum() * counted + self._padding

    def _block(self, names: _Names, block: str, inner: int) -> tuple[Any, ...]:
        hidden = self._hidden

        def matrix(outputs: int, inputs: int, *matrices: str) -> object:
            parts = (Part(f"{block}.{name}", outputs, inputs, ALL, ALL) for name in matrices)
            return self._loader.fixed_projection(*parts, has_bias=True).matrix

        return (
            matrix(hidden, hidden, *names.qkv),
            matrix(hidden, hidden, names.out),
            self._affine(f"{block}.{names.norms[0]}"),
            matrix(inner, hidden, names.up),
            matrix(hidden, inner, names.down),
            self._affine(f"{block}.{names.norms[1]}"),
        )

    def _table(self, name: str, rows: int) -> Tensor:
        table = self._loader.weights.take(f"{name}.weight", rows, self._hidden)
        return table.to(self._backend.device, self._loader.target.dtype, copy=True)

    def _affine(self, name: str) -> Tensor:
        both = [self._loader.floats(f"{name}.{part}", self._hidden) for part in ("weight", "bias")]
        return torch.stack(both).to(self._dtype)
