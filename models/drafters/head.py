"""What the heads share: one layer, fed with a token's hidden state and the token after it."""

from abc import abstractmethod
from typing import Any

from torch import Tensor

from ...checkpoint.config import ModelShape
from ...checkpoint.heads import HeadShape
from ...kernels.backend import Batch
from ...layers.linear import Pass, Project
from ...layers.loader import Target
from ..decoder import Decoder, scaled
from ..model import Model


class Head(Model):
    """Its states stand for the served model's, so each draft's state leads to the next draft."""

    can_capture = False

    def __init__(self, shape: ModelShape, served: Decoder, target: Target) -> None:
        super().__init__(HeadShape.like(shape), target)
        self.served = served

    @abstractmethod
    def read(self, hidden: Tensor, rows: Tensor) -> Tensor:
        """States for these rows of the served model's last forward, which gave `hidden`."""

    @abstractmethod
    def layer(self, states: Tensor, kv: Any, step: Pass) -> Tensor: ...

    def forward(
        self,
        batch: Batch,
        pool: Tensor,
        project: Project | None = None,
        states: Tensor | None = None,
    ) -> Tensor:
        """`states` are of the tokens before the batch's, and may be overwritten."""
        assert states is not None
        ((kv, own),) = self.layer_views(pool, batch)
        return self.layer(states, kv, Pass(self.backend, own, self.project))

    def embed(self, step: Pass) -> Tensor:
        """The served model's rows, as they are stored."""
        return scaled(self.served.embed(step), 1 / self.served.config.embedding_multiplier, step)
