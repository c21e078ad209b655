"""What each rank holds of a matrix, by the class's own plan for tensor parallelism."""

import re
from typing import Any

from ...layers.linear import ALL, Part
from ...layers.sharding import Shard
from ...layers.weights import renamed
from .survey import Survey

_GATHERED = "colwise_gather_output", "colwise_rep"
_BY_INPUTS = "rowwise", "rowwise_split_input", "rowwise_rep"


class Split:
    """A matrix whose style is not one of these stays whole on every rank."""

    def __init__(self, network: Any, survey: Survey, shard: Shard) -> None:
        self._plan: dict[str, str] = dict(network.tp_plan) if shard.size > 1 else {}
        self._calls, self._shard = {call.module: call for call in survey.attention}, shard

    def part(self, name: str, outputs: int, inputs: int) -> Part:
        style, rows, columns = self._style(name), ALL, ALL
        if style in _BY_INPUTS:
            columns = self._shard.span(inputs)
        elif style in _GATHERED:
            rows = self._shard.span(outputs)
        elif style == "colwise":
            rows = self._rows(name, outputs)
        return Part(renamed(name), outputs, inputs, rows, columns)

    def keeps_heads_apart(self, projections: list[str]) -> bool:
        """Whether each rank's queries, keys and values are its own heads', up to their sum."""
        styles = list(map(self._style, projections))
        return self._shard.size == 1 or styles == ["colwise", "colwise", "colwise", "rowwise"]

    def gathers(self, name: str) -> bool:
        return self._style(name) in _GATHERED

    def exchanges(self, name: str) -> bool:
        """Whether the ranks' products are joined or summed."""
        return self._style(name) in _GATHERED + _BY_INPUTS

    def _style(self, name: str) -> str | None:
        return self._plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", name))

    def _rows(self, name: str, outputs: int) -> slice:
        """With more ranks than KV heads, each still needs a whole one."""
        call = self._calls.get(name.rpartition(".")[0])
        if not call or outputs not in (
            call.kv_heads * call.key_dim,
            call.kv_heads * call.value_dim,
        ):
            return self._shard.span(outputs)
        own, dim = self._shard.heads(call.kv_heads), outputs // call.kv_heads
        return slice(own.start * dim, own.stop * dim)
