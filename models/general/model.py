"""A transformers model behind the engine's `Model`."""

from typing import Any

import torch
from torch import Tensor

from ...checkpoint.config import ModelShape
from ...kernels.backend import Batch
from ...layers.linear import Project
from ...layers.loader import Target
from ...layers.rotary import rotary_table
from ..model import Model
from .attention import PAGED, PagedStep
from .classes import attend_with
from .images import showing
from .modules import projecting
from .survey import Survey


class GeneralModel(Model):
    """A step's sequences go through the class as one, with each token's own position."""

    can_capture = False

    def __init__(self, network: Any, survey: Survey, shape: ModelShape, target: Target) -> None:
        """It takes `network` over."""
        super().__init__(shape, target)
        self._network, self._calls = network, survey.attention
        self._kv_scales = [target.kv.scales_of(call.module) for call in self._calls]
        self._no_turn = rotary_table(None, shape.head_dim, 1).to(self.backend.device)
        attend_with(network, PAGED)
        # With a trunk that hands back what it is given, the class does only what follows the
        # trunk: its head, and whatever scales or caps it applies.
        trunk = network.get_submodule(survey.trunk)
        self._trunk, self._trunk_module = trunk.forward, trunk
        trunk.forward = lambda *_, inputs_embeds, **__: survey.trunk_output(inputs_embeds)

    def forward(
        self, batch: Batch, pool: Tensor, project: Project | None = None, **extra: Any
    ) -> Tensor:
        self.shard.agree(batch.token_ids)
        layers = zip(self._calls, pool.unbind(2), self._kv_scales, strict=True)
        step = PagedStep(self.backend, self.shard, self.shape, self._no_turn, batch, layers)
        PagedStep.current.set(step)
        projecting.set(project or self.project)
        ids, positions = batch.token_ids.long()[None], batch.positions.long()[None]
        if batch.images and batch.images.positions is not None:
            positions = batch.images.positions[:, None]
        with torch.inference_mode(), showing(self._trunk_module, batch.images):
            output = self._trunk(input_ids=ids, position_ids=positions, use_cache=False, **extra)
        hidden: Tensor = output[0][0]
        return hidden

    def logits(self, hidden: Tensor, project: Project | None = None) -> Tensor:
        projecting.set(project or self.project)
        with torch.inference_mode():
            logits: Tensor = self._network(inputs_embeds=hidden[None], use_cache=False).logits
        return logits[0].float()
