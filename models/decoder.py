"""What the tuned lineages share: an embedding, a stack of blocks, a norm and a head."""

from abc import abstractmethod
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from ..checkpoint.config import ModelConfig
from ..checkpoint.rope import Rope
from ..kernels.backend import Batch
from ..layers.linear import ALL, Part, Pass, Project, Projection
from ..layers.loader import Loader, Target
from ..layers.norms import RmsNorm
from ..layers.rotary import rotary_table, with_still_pairs
from ..layers.weights import Weights
from .model import Model


class Block(Protocol):
    def __call__(self, residual: Tensor, update: Tensor | None, kv: Any, step: Pass, /) -> Tensor:
        """Takes and returns an update that is still to be added: the next norm does that too."""


class Decoder(Model):
    """Over a flat axis of tokens."""

    embedding_name, norm_name = "model.embed_tokens", "model.norm"

    @classmethod
    def configure(cls, config: Any) -> ModelConfig:
        """From transformers' config, for a family that `checkpoint.families` does not read.

        A `ValueError` leaves the checkpoint to the general tier.
        """
        raise NotImplementedError

    @abstractmethod
    def block(self, loader: Loader, index: int) -> Block: ...

    def mtp_block(self, loader: Loader) -> Block:
        """That of its multi-token head, if `checkpoint.heads` knows of one."""
        raise NotImplementedError

    def unused_tensors(self) -> str | None:
        """A pattern for those that its checkpoints may have, and that it leaves out."""
        return None

    def __init__(self, config: ModelConfig, weights: Weights, target: Target) -> None:
        super().__init__(config, target)
        self.config, self._max_model_len = config, target.max_model_len
        self._tables: dict[tuple[Rope | None, int, int | None], Tensor] = {}
        if unused := self.unused_tensors():
            weights.skip(unused)
        loader, own = Loader(weights, target), self.shard.layers(config)
        self._load_ends(loader)
        # After the largest matrices, whose packing would otherwise add to the peak of memory.
        self._blocks = [self.block(loader, index) for index in own]
        others = {f"model.layers.{i}" for i in range(config.num_hidden_layers) if i not in own}
        self.projections = loader.adaptable
        if self.shard.is_last:
            self._norm = RmsNorm(loader, config, self.norm_name)
            self._norm.weight /= config.logits_scaling
            self.projections = [*loader.adaptable, self._head]
        else:
            others |= {self.norm_name, self.head_name}
        self.elsewhere = frozenset(others)
        for module in others:
            weights.leave(module)
        self.weights_digest, self.weight_bytes = weights.finish(), loader.loaded_bytes
        self.can_capture &= loader.packer.only_kernels

    def _load_ends(self, loader: Loader) -> None:
        """The first stage has the embedding. The last has the head, which may be the same."""
        c, shard = self.config, self.shard
        table, head = (
            Part(name, c.vocab_size, c.hidden_size, shard.span(c.vocab_size), ALL)
            for name in (self.embedding_name, self.head_name)
        )
        is_tied = c.tie_word_embeddings and not loader.weights.has("lm_head.weight")
        if not shard.stage or (is_tied and shard.is_last):
            self._embedding = loader.fixed_projection(table, use="vocabulary")
        else:
            loader.pass_over(table)
        if shard.is_last and is_tied:
            self._head = Projection((head,), self._embedding.matrix)
        elif shard.is_last:
            self._head = loader.fixed_projection(head, use="vocabulary")
        elif not is_tied:
            loader.pass_over(head)

    def cos_sin(
        self, rope: Rope | None, dim: int | None = None, turned_pairs: int | None = None
    ) -> Tensor:
        """One table for all the layers that rotate alike. It spans `dim` of a head, or all."""
        dim = dim or self.config.head_dim
        if (key := (rope, dim, turned_pairs)) not in self._tables:
            table = rotary_table(rope, dim, self._max_model_len)
            table = table if turned_pairs is None else with_still_pairs(table, turned_pairs)
            self._tables[key] = table.to(self.backend.device)
        return self._tables[key]

    def embed(self, step: Pass) -> Tensor:
        batch, c = step.batch, self.config
        if self.shard.stage:  # a copy, since the layers add to it in place
            return step.ops.scale(self.incoming[: len(batch.token_ids)], 1)
        look_up = partial(self.backend.embed, self._embedding.matrix)
        embedded = self.shard.embed(look_up, batch.token_ids, c.vocab_size)
        rows = scaled(embedded, c.embedding_multiplier, step)
        if batch.images and batch.images.features is not None:
            rows[batch.images.rows] = batch.images.features[:, 0].to(rows.dtype)
        return rows

    def tap(self, layer: int, tokens: int) -> Tensor:
        """A buffer in which each forward leaves that layer's input. Ask before any capture."""
        device, block = self.backend.device, self._blocks[layer]
        dtype = torch.float32 if device.type == "cpu" else self.dtype
        kept = torch.zeros(tokens, self.config.hidden_size, dtype=dtype, device=device)

        def tapped(residual: Tensor, update: Tensor | None, kv: Any, step: Pass, /) -> Tensor:
            step.ops.keep(self.block_input(residual, update, step), kept)
            return block(residual, update, kv, step)

        self._blocks[layer] = tapped
        return kept

    def block_input(self, residual: Tensor, update: Tensor | None, step: Pass) -> Tensor:
        return residual if update is None else step.ops.add(residual, update)

    def forward(self, batch: Batch, pool: Tensor, project: Project | None = None) -> Tensor:
        step = Pass(self.backend, batch, project or self.project)
        residual, update = self.embed(step), None
        for block, (kv, own) in zip(self._blocks, self.layer_views(pool, batch), strict=True):
            update = block(residual, update, kv, step._replace(batch=own))
        if not self.shard.is_last:
            assert update is not None
            return step.ops.add(residual, update)
        return self._norm(residual, step, add=update)

    def logits(self, hidden: Tensor, project: Project | None = None) -> Tensor:
        own = (project or self.project)(hidden, self._head)
        return self.shard.join(own, self.config.vocab_size).float()


def scaled(x: Tensor, factor: float, step: Pass) -> Tensor:
    return x if factor == 1 else step.ops.scale(x, factor)
