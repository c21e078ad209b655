"""LoRA adapters: low-rank terms, and heads of their own, for the rows that chose them."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...checkpoint.adapter import Adapter
from ...common.errors import StartupError
from ...kernels.device import upload
from ...layers.linear import Part, Project, Projection
from ...layers.loader import Loader, Target
from ...layers.weights import StoredWeights, renamed
from ...models.model import Model


class _Term(NamedTuple):
    """For all the parts of a projection at once, in the backend's own form."""

    shrink: object
    expand: object


class _Changes(NamedTuple):
    terms: dict[Projection, _Term]
    copies: dict[Projection, Projection]  # its own, in place of the model's


class Adapters:
    def __init__(self, model: Model, adapters: Iterable[Adapter] = ()) -> None:
        self._model = model
        distinct = {adapter.digest: adapter for adapter in adapters}
        self._changes = {digest: self._load(adapter) for digest, adapter in distinct.items()}

    def projector(self, runs: Iterable[tuple[str, int]]) -> Project | None:
        """What to project rows with, unless it is the usual. `runs` are (adapter, rows)."""
        if not self._changes:
            return None
        rows, first = defaultdict[str, list[int]](list), 0
        for adapter, count in runs:
            if adapter:
                rows[adapter] += range(first, first + count)
            first += count
        ops, plain = self._model.backend, self._model.project
        groups = [
            (self._changes[digest], upload(own, torch.int64, ops.device))
            for digest, own in rows.items()
        ]

        def project(x: Tensor, projection: Projection) -> Tensor:
            out = plain(x, projection)
            for changes, own in groups:
                if copy := changes.copies.get(projection):
                    out.index_copy_(0, own, plain(x.index_select(0, own), copy))
                if term := changes.terms.get(projection):
                    narrow = ops.linear(x.index_select(0, own), term.shrink)
                    out.index_add_(0, own, ops.linear(narrow, term.expand))
            return out

        return project if groups else None

    def _load(self, adapter: Adapter) -> _Changes:
        weights, changes = StoredWeights(adapter.weights), _Changes({}, {})
        for projection in self._model.projections:
            if any(weights.has(_tensor(part, "lora_A")) for part in projection.parts):
                changes.terms[projection] = self._term(projection, adapter, weights)
            if copy := self._saved_head(projection, weights):
                changes.copies[projection] = copy
        weights.finish()
        if not any(changes):
            raise StartupError(f"{adapter.weights} changes none of the model's layers")
        return changes

    def _saved_head(self, projection: Projection, weights: StoredWeights) -> Projection | None:
        """PEFT saves a head whole if it was trained whole, and also beside a term on it."""
        model, part = self._model, projection.parts[0]
        for name in part.name, f"{part.name}.base_layer":
            if part.name == model.head_name and weights.has(f"{name}.weight"):
                loader = Loader(weights, Target(model.backend, model.dtype, 0, model.shard))
                has_bias = weights.has(f"{name}.bias")
                head = loader.fixed_projection(replace(part, name=name), has_bias=has_bias)
                model.weight_bytes += loader.loaded_bytes
                return head
        return None

    def _term(self, projection: Projection, adapter: Adapter, weights: StoredWeights) -> _Term:
        """Sliced as the projection is, so that ranks can sum their terms along with the rest."""
        shrinks, expands = [], []
        for part in projection.parts:
            shrink, expand = torch.empty(0, part.inputs), torch.empty(part.outputs, 0)
            if weights.has(name := _tensor(part, "lora_A")):
                # Patterns name a module as its own family does, which may not be as we do.
                module = weights.stored_name(name).removesuffix(".lora_A.weight")
                module = module.removeprefix("base_model.model.")
                rank = adapter.config.rank(module)
                shrink = weights.take(name, rank, part.inputs)
                expand = weights.take(_tensor(part, "lora_B"), part.outputs, rank)
                expand = expand.float() * adapter.config.scale(module)
            shrinks.append(shrink[:, part.columns].float())
            expands.append(expand[part.rows])
        stacked = [
            m.to(self._model.dtype) for m in (torch.cat(shrinks), torch.block_diag(*expands))
        ]
        self._model.weight_bytes += sum(matrix.nbytes for matrix in stacked)
        return _Term(*map(self._model.backend.pack, stacked))


def _tensor(part: Part, factor: str) -> str:
    return renamed(f"{part.name}.{factor}.weight")
