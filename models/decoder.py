"""What the tuned lineages share: an embedding, a stack of blocks, a norm and a head."""

from abc import abstractmethod
from functools import partial
from typing import Any, Protocol

from torch import Tensor

from ..checkpoint.config import ModelConfig
from ..checkpoint.rope import Rope
from ..kernels.backend import Batch
from ..layers.linear import ALL, Part, Pass, Project, Projection
from ..layers.loader import Loader, Target
from ..layers.norms import RmsNorm
from ..layers.rotary import rotary_table
from ..layers.weights import Weights
from .model import Model


class Block(Protocol):
    def __call__(self, residual: Tensor, update: Tensor | None, kv: Any, step: Pass) -> Tensor:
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

    def __init__(self, config: ModelConfig, weights: Weights, target: Target) -> None:
        super().__init__(config, target)
        self.config, self._max_model_len = config, target.max_model_len
        self._tables: dict[Rope | None, Tensor] = {}
        loader, vocab = Loader(weights, target), config.vocab_size
        rows = partial(Part, outputs=vocab, inputs=config.hidden_size, rows=self.shard.span(vocab))
        table = rows(self.embedding_name, columns=ALL)
        self._embedding = loader.fixed_projection(table, use="vocabulary")
        self._blocks = [self.block(loader, index) for index in range(config.num_hidden_layers)]
        self._norm = RmsNorm(loader, config, self.norm_name)
        self._norm.weight /= config.logits_scaling
        head = rows(self.head_name, columns=ALL)
        self._head = Projection((head,), self._embedding.matrix)
        if weights.has("lm_head.weight") or not config.tie_word_embeddings:
            self._head = loader.fixed_projection(head, use="vocabulary")
        self.projections = [*loader.adaptable, self._head]
        self.weights_digest, self.weight_bytes = weights.finish(), loader.loaded_bytes
        self.can_capture &= loader.packer.only_kernels

    def cos_sin(self, rope: Rope | None) -> Tensor:
        """One table for all the layers that rotate alike."""
        if rope not in self._tables:
            table = rotary_table(rope, self.config.head_dim, self._max_model_len)
            self._tables[rope] = table.to(self.backend.device)
        return self._tables[rope]

    def forward(self, batch: Batch, pool: Tensor, project: Project | None = None) -> Tensor:
        step, c = Pass(self.backend, batch, project or self.project), self.config
        look_up = partial(self.backend.embed, self._embedding.matrix)
        embedded = self.shard.embed(look_up, batch.token_ids, c.vocab_size)
        residual, update = scaled(embedded, c.embedding_multiplier, step), None
        if batch.images and batch.images.features is not None:
            residual[batch.images.rows] = batch.images.features[:, 0].to(residual.dtype)
        for block, (kv, own) in zip(self._blocks, self.layer_views(pool, batch), strict=True):
            update = block(residual, update, kv, step._replace(batch=own))
        return self._norm(residual, step, add=update)

    def logits(self, hidden: Tensor, project: Project | None = None) -> Tensor:
        own = (project or self.project)(hidden, self._head)
        return self.shard.join(own, self.config.vocab_size).float()


def scaled(x: Tensor, factor: float, step: Pass) -> Tensor:
    return x if factor == 1 else step.ops.scale(x, factor)
