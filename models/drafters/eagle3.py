"""EAGLE-3 (arXiv:2503.01840): one Llama layer over a low, a middle and a high hidden state."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...checkpoint.eagle3 import Eagle3Config
from ...common.errors import StartupError
from ...layers.attention import Attention
from ...layers.linear import ALL, Part, Pass, Project
from ...layers.loader import Loader, Target
from ...layers.mlp import Mlp
from ...layers.norms import RmsNorm
from ...layers.rotary import rotary_table
from ...layers.weights import StoredTensors, Weights
from ..decoder import Decoder
from .head import Head

_UNLIKELY = -1e4  # finite, so that a grammar that allows none of its tokens still leaves a draft


class Eagle3Head(Head):
    def __init__(
        self,
        config: Eagle3Config,
        served: Decoder,
        weights: Weights,
        target: Target,
        token_ids: Tensor,  # of those that it scores
        step_tokens: int,
    ) -> None:
        super().__init__(c := config, served, target)
        weights.skip(r"^(d2t|t2d)$|^verifier")
        loader, device = Loader(weights, target), self.backend.device
        name = "layers.0" if weights.has("layers.0.hidden_norm.weight") else "midlayer"
        self._config, self._token_ids = c, token_ids.to(device)
        self._taps = [served.tap(layer, step_tokens) for layer in c.taps]
        width, count = served.config.hidden_size, len(c.taps)
        self._tap_norms = []  # each over spans of its own width
        if c.norm_before_fc:
            self._tap_norms.append(loader.floats("input_norm.weight", count * width)[None])
        if c.fc_norm:
            each = [loader.floats(f"fc_norm.{tap}.weight", width) for tap in range(count)]
            self._tap_norms.append(torch.stack(each))
        self._fuse = loader.fixed_projection(Part("fc", c.hidden_size, count * width, ALL, ALL))

        def vocabulary(matrix: str, size: int) -> Part:
            return Part(matrix, size, c.hidden_size, self.shard.span(size), ALL)

        self._embedding = None
        if weights.has("embed_tokens.weight") or c.hidden_size != width:
            table = vocabulary("embed_tokens", c.vocab_size)
            self._embedding = loader.fixed_projection(table, use="vocabulary")
        head = vocabulary("lm_head", c.draft_vocab_size)
        self._head = loader.fixed_projection(head, use="vocabulary")
        self._for_token = RmsNorm(loader, c, f"{name}.input_layernorm")
        self._for_state = RmsNorm(loader, c, f"{name}.hidden_norm")
        cos_sin = rotary_table(c.rope_parameters, c.head_dim, target.max_model_len).to(device)
        attention = f"{name}.self_attn"
        self._attention = Attention(loader, c, attention, cos_sin, inputs=2 * c.hidden_size)
        self._before_mlp = RmsNorm(loader, c, f"{name}.post_attention_layernorm")
        self._mlp = Mlp(loader, c, f"{name}.mlp")
        self._after = RmsNorm(loader, c, "norm")
        self.weights_digest, self.weight_bytes = weights.finish(), loader.loaded_bytes

    def read(self, hidden: Tensor, rows: Tensor) -> Tensor:
        x = torch.cat([tap[rows] for tap in self._taps], dim=1).to(hidden.dtype)
        for weight in self._tap_norms:
            spans = x.float().unflatten(1, weight.shape)
            normed = torch.rms_norm(spans, weight.shape[1:], eps=self._config.rms_norm_eps) * weight
            x = normed.flatten(1).to(x.dtype)
        return self.project(x, self._fuse)

    def embed(self, step: Pass) -> Tensor:
        if not self._embedding:
            return super().embed(step)
        vocab, look_up = self._config.vocab_size, partial(step.ops.embed, self._embedding.matrix)
        return self.shard.embed(look_up, step.batch.token_ids.clamp_(max=vocab - 1), vocab)

    def layer(self, states: Tensor, kv: Any, step: Pass) -> Tensor:
        normed = self._for_state(states, step)
        residual = normed if self._config.norm_before_residual else states
        both = torch.cat([self._for_token(self.embed(step), step), normed], dim=1)
        x = self._before_mlp(residual, step, add=self._attention(both, kv, step))
        states = step.ops.add(residual, self._mlp(x, step))
        return self._after(states, step) if self._config.norm_output else states

    def logits(self, hidden: Tensor, project: Project | None = None) -> Tensor:
        c = self._config
        if not c.norm_output:
            hidden = self.backend.rms_norm(hidden, self._after.weight, c.rms_norm_eps)
        own = self.shard.join(self.project(hidden, self._head), c.draft_vocab_size).float()
        logits = own.new_full(
            (len(own), max(c.vocab_size, self.served.config.vocab_size)), _UNLIKELY
        )
        return logits.index_copy_(1, self._token_ids, own)


def scored_tokens(folder: Path | None, config: Eagle3Config) -> Tensor:
    """Their ids, which a checkpoint stores as how far each lies beyond its row of the head."""
    rows = torch.arange(config.draft_vocab_size)
    if not folder:
        return rows % config.vocab_size
    if "d2t" not in (tensors := StoredTensors(folder)):
        if config.draft_vocab_size != config.vocab_size:
            raise StartupError(f"{folder} lacks the tensor d2t")
        return rows
    if (offsets := tensors["d2t"]).shape != rows.shape:
        raise StartupError(f"{folder}: d2t has shape {list(offsets.shape)}, not [{len(rows)}]")
    ids = rows + offsets.long()
    if ids.min() < 0 or ids.max() >= config.vocab_size:
        raise StartupError(f"{folder}: d2t names a token outside the vocabulary")
    return ids
