"""Multi-token prediction (arXiv:2412.19437): one more block, in the served model's checkpoint."""

import re
from typing import Any

import torch
from torch import Tensor

from ...checkpoint.heads import MtpNames
from ...layers.linear import ALL, Part, Pass, Project
from ...layers.loader import Loader, Target
from ...layers.norms import RmsNorm
from ...layers.weights import Weights
from ..decoder import Decoder
from .head import Head


class MtpHead(Head):
    def __init__(self, served: Decoder, names: MtpNames, weights: Weights, target: Target) -> None:
        super().__init__(c := served.config, served, target)
        _, fuse, *norms = names
        # Further blocks, and copies of the embedding and the head, are left.
        own = "|".join(re.escape(f"{name}.") for name in names)
        weights.skip(rf"^(?!{own})|\.embed_tokens\.|\.shared_head\.head\.")
        loader = Loader(weights, target)
        self._for_token, self._for_state, self._after = (RmsNorm(loader, c, n) for n in norms)
        self._fuse = loader.fixed_projection(Part(fuse, c.hidden_size, 2 * c.hidden_size, ALL, ALL))
        self._block = served.mtp_block(loader)
        self.weights_digest, self.weight_bytes = weights.finish(), loader.loaded_bytes

    def read(self, hidden: Tensor, rows: Tensor) -> Tensor:
        return hidden[rows]

    def layer(self, states: Tensor, kv: Any, step: Pass) -> Tensor:
        both = self._for_token(self.embed(step), step), self._for_state(states, step)
        residual = step.project(torch.cat(both, dim=1), self._fuse)
        return self._after(residual, step, add=self._block(residual, None, kv, step))

    def logits(self, hidden: Tensor, project: Project | None = None) -> Tensor:
        return self.served.logits(hidden)
