"""A toy lineage with every kind of cache group, and the same maths over a whole sequence.

Its layers attend fully, attend in a window, or keep a decaying sum of a two-token convolution.
"""

from itertools import pairwise
from unittest.mock import patch

import torch
from msgspec.structs import replace

from batonkv.checkpoint.config import ModelConfig, llama_part
from batonkv.checkpoint.layer_caches import Attended, Recurrent
from batonkv.layers.sharding import Shard
from batonkv.models import registry
from batonkv.models.decoder import Decoder
from batonkv.models.llama import LlamaBlock
from support.models import save_tiny_model
from support.nodes import small_engine

WINDOWS = None, "state", 24, "state", 24
_HEADS, _DIM, _DECAY = 4, 16, 0.97


class ToyConfig(ModelConfig, frozen=True):
    def layer_caches(self):
        state = Recurrent(_HEADS, ((_DIM, _DIM), (_DIM,)))
        kv = self.num_key_value_heads, self.head_dim
        return tuple(state if each == "state" else Attended(*kv, each) for each in WINDOWS)


class RecurrentBlock:
    def __init__(self, shard: Shard):
        self._shard, self._heads = shard, shard.span(_HEADS)

    def __call__(self, residual, update, kv, step):
        residual += update
        (sums, tails), batch = kv, step.batch
        rows = residual.float().tanh().unflatten(1, (_HEADS, _DIM))[:, self._heads]
        out = torch.zeros(len(rows), _HEADS, _DIM)
        spans = pairwise(batch.query_starts.tolist())
        for (start, end), slot in zip(spans, batch.state_reads.tolist(), strict=True):
            total, before = (sums[slot].clone(), tails[slot].clone()) if slot >= 0 else (0, 0)
            for row in range(start, end):
                mixed, before = rows[row] + before, rows[row]
                total = _DECAY * total + mixed[:, :, None] * rows[row][:, None] / _DIM
                out[row, self._heads] = (total @ rows[row][:, :, None])[:, :, 0]
                if (write := int(batch.state_writes[row])) >= 0:
                    sums[write], tails[write] = total, before
        return self._shard.sum(out.flatten(1)).to(residual.dtype)


class ToyHybrid(Decoder):
    can_capture = False

    @classmethod
    def configure(cls, config):
        windows = tuple(None if each == "state" else each for each in WINDOWS)
        return replace(llama_part(config.to_dict(), ToyConfig), windows=windows)

    def block(self, loader, index):
        llama = LlamaBlock(loader, self.config, index, self.cos_sin(self.config.rope_parameters))
        return RecurrentBlock(self.shard) if WINDOWS[index] == "state" else llama


def save_toy_hybrid(folder):
    """Under the name of a lineage that reads its config through transformers."""
    return save_tiny_model(folder, "smollm3", num_hidden_layers=len(WINDOWS), pad_token_id=0)


def toy_engine(folder, **settings):
    with patch.dict(registry.TUNED, SmolLM3ForCausalLM=ToyHybrid):
        return small_engine(folder, **settings)
