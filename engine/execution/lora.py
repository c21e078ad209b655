"""LoRA adapters: low-rank terms that are added to the rows of the requests that chose them."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ...checkpoint.adapter import Adapter
from ...common.errors import StartupError
from ...kernels.device import upload
from ...layers.linear import Project, Projection
from ...layers.weights import StoredWeights
from ...models.model import Model
from ...scheduling.step import Step


class _Term(NamedTuple):
    """For all the parts of a projection at once, in the backend's own form."""

    shrink: object
    expand: object


class Adapters:
    def __init__(self, model: Model, adapters: Iterable[Adapter] = ()) -> None:
        self._model = model
        distinct = {adapter.digest: adapter for adapter in adapters}
        self._terms = {digest: self._load(adapter) for digest, adapter in distinct.items()}

    def projector(self, step: Step) -> Project | None:
        """What the model's forward should project this step's rows with, unless it is the usual."""
        if not self._terms:
            return None
        rows, first = defaultdict[str, list[int]](list), 0
        for chunk in step.chunks:
            if chunk.adapter:
                rows[chunk.adapter] += range(first, first + len(chunk.tokens))
            first += len(chunk.tokens)
        ops = self._model.backend
        groups = [
            (self._terms[digest], upload(own, torch.int64, ops.device))
            for digest, own in rows.items()
        ]

        def project(x: Tensor, projection: Projection) -> Tensor:
            out = self._model.project(x, projection)
            for terms, own in groups:
                if term := terms.get(projection):
                    narrow = ops.linear(x.index_select(0, own), term.shrink)
                    out.index_add_(0, own, ops.linear(narrow, term.expand))
            return out

        return project if groups else None

    def _load(self, adapter: Adapter) -> dict[Projection, _Term]:
        weights, terms = StoredWeights(adapter.weights), {}
        for projection in self._model.projections:
            if any(weights.has(f"{part.name}.lora_A.weight") for part in projection.parts):
                terms[projection] = self._term(projection, adapter, weights)
        weights.finish()
        if not terms:
            raise StartupError(f"{adapter.weights} changes none of the model's layers")
        return terms

    def _term(self, projection: Projection, adapter: Adapter, weights: StoredWeights) -> _Term:
        """Sliced as the projection is, so that ranks can sum their terms along with the rest."""
        shrinks, expands = [], []
        for part in projection.parts:
            shrink, expand = torch.empty(0, part.inputs), torch.empty(part.outputs, 0)
            if weights.has(name := f"{part.name}.lora_A.weight"):
                # Patterns name a module as its own family does, which may not be as we do.
                module = weights.stored_name(name).removesuffix(".lora_A.weight")
                module = module.removeprefix("base_model.model.")
                rank = adapter.config.rank(module)
                shrink = weights.take(name, rank, part.inputs)
                expand = weights.take(f"{part.name}.lora_B.weight", part.outputs, rank)
                expand = expand.float() * adapter.config.scale(module)
            shrinks.append(shrink[:, part.columns].float())
            expands.append(expand[part.rows])
        stacked = [
            m.to(self._model.dtype) for m in (torch.cat(shrinks), torch.block_diag(*expands))
        ]
        self._model.weight_bytes += sum(matrix.nbytes for matrix in stacked)
        return _Term(*map(self._model.backend.pack, stacked))
