"""A tuned decoder as an embedder or a reward model."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import msgspec
import torch
from torch import Tensor

from ...checkpoint.cache_layout import cache_layout
from ...checkpoint.checkpoint import Checkpoint
from ...checkpoint.config import ModelConfig
from ...checkpoint.pooling import CLASSIFIER, Pooling
from ...checkpoint.reading import read_config
from ...common.errors import StartupError
from ...kernels.backend import Batch
from ...kernels.device import upload
from ...kernels.selfcheck import KernelUses, check_kernels
from ...layers.loader import Target
from ...protocol.pooling import Text
from ..decoder import Decoder
from ..registry import TUNED, tuned_config
from .parts import HeadLayer, Network, PoolingBlueprint, Room, TrunkWeights, pool

_BLOCK_SIZE = 16


def causal_blueprint(checkpoint: Checkpoint, pooling: Pooling, dummy: bool) -> PoolingBlueprint:
    """A `ValueError` leaves the checkpoint to the general tier."""
    name = re.sub(rf"(Text)?(Model|{CLASSIFIER})$", "ForCausalLM", checkpoint.architecture)
    if name not in TUNED:
        raise ValueError(f"batonkv has no code of its own for {checkpoint.architecture}")
    raw: dict[str, Any] = checkpoint.raw_config | {"architectures": [name]}
    if raw.get("use_bidirectional_attention") or raw.get("is_causal") is False:
        raise ValueError("a decoder that attends both ways is not tuned")
    try:
        as_generator = read_config(checkpoint.folder, raw, checkpoint.options)
    except StartupError as reason:
        raise ValueError(str(reason)) from None
    config = tuned_config(replace(checkpoint, config=as_generator, raw_config=raw))
    if not cache_layout(config, _BLOCK_SIZE, 1, whole_windows=True).is_plain:
        raise ValueError("a decoder whose layers keep different things is not tuned for pooling")
    headless: ModelConfig = msgspec.structs.replace(
        config, tie_word_embeddings=True, logits_scaling=1
    )

    def build(target: Target, room: Room) -> Network:
        weights, head = TrunkWeights(checkpoint, "model", dummy), None
        if pooling.labels:
            shape = len(pooling.labels), config.hidden_size
            head = HeadLayer(weights, "score", shape, target.backend.device, has_bias=False)
        decoder, tokens = TUNED[name](headless, weights, target), target.max_model_len
        blocks = max(room.tokens, tokens) // _BLOCK_SIZE + room.texts
        return Causal(decoder, blocks, pooling, head, raw.get("pad_token_id"))

    def check(backend: Any, dtype: torch.dtype) -> None:
        check_kernels(backend, KernelUses.of(config), dtype, _BLOCK_SIZE)

    return PoolingBlueprint("tuned", build, check)


class Causal:
    def __init__(
        self,
        decoder: Decoder,
        blocks: int,
        pooling: Pooling,
        head: HeadLayer | None,
        padding: int | None,
    ) -> None:
        self._decoder, self._modes, self._head = decoder, pooling.modes, head
        self._padding, self._device = padding, decoder.backend.device
        # Whole texts pass through a layer at once, so every layer can write over the last one's KV.
        shape = decoder.kv_shape(blocks, _BLOCK_SIZE)
        one_layer = *shape[:2], 1, *shape[3:]
        self._pool = torch.zeros(one_layer, dtype=decoder.dtype, device=self._device).expand(shape)

    def __call__(self, texts: Sequence[Text]) -> Tensor:
        states = self._decoder.forward(self._batch(texts), self._pool)
        if not self._head:
            return pool(states, texts, self._modes)
        starts = accumulate((len(text.tokens) for text in texts), initial=0)
        rows = [start + self._last(text.tokens) for start, text in zip(starts, texts, strict=False)]
        return self._head(states[upload(rows, torch.int64, self._device)].float())

    def _last(self, tokens: list[int]) -> int:
        """transformers' classes score, and so were trained on, the last that is not padding."""
        return next((i for i in reversed(range(len(tokens))) if tokens[i] != self._padding), 0)

    def _batch(self, texts: Sequence[Text]) -> Batch:
        def column(values: Any) -> Tensor:
            return upload(list(values), torch.int32, self._device)

        lengths = [len(text.tokens) for text in texts]
        *firsts, blocks = accumulate((-(-length // _BLOCK_SIZE) for length in lengths), initial=0)
        spans = list(zip(firsts, lengths, strict=True))
        return Batch(
            token_ids=column(token for text in texts for token in text.tokens),
            positions=column(at for length in lengths for at in range(length)),
            slots=column(first * _BLOCK_SIZE + at for first, size in spans for at in range(size)),
            query_starts=column(accumulate(lengths, initial=0)),
            context_lens=column(lengths),
            table_starts=column(firsts),
            block_table=column(range(blocks)),
            max_query_len=max(lengths),
            max_context_len=max(lengths),
            prefill_context_tokens=sum(length for length in lengths if length > 1),
        )
