"""Recurrent layers: the gated delta rule and Mamba-2. `kernels/hybrid.py` has their maths."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from msgspec.structs import replace
from torch import Tensor

from ..checkpoint.hybrid import HybridConfig
from ..kernels.hybrid import RecurrentLayer
from ..kernels.hybrid_choice import hybrid_kernels, planar_columns
from .linear import ALL, Part, Pass, Projection
from .loader import Loader


class RecurrentMixer:
    """Each rank has some of the key heads, with all that belongs to them."""

    def __init__(self, loader: Loader, config: HybridConfig, name: str) -> None:
        reader = _Reader(loader, config, name)
        read = reader.delta_rule if reader.whole.delta_rule else reader.mamba
        self._in, self._rates, self._layer = read()
        inputs = reader.whole.value_heads * reader.whole.value_dim
        out = Part(f"{name}.out_proj", config.hidden_size, inputs, ALL, loader.shard.span(inputs))
        self._out = loader.projection(out, has_bias=config.recurrent_bias)
        self._ops, self._shard = hybrid_kernels(loader.backend), loader.shard

    def __call__(self, x: Tensor, kv: tuple[Tensor, Tensor], step: Pass) -> Tensor:
        (states, tails), (_, batch, project), layer = kv, step, self._layer
        inputs = project(x, self._in)
        rates = project(x, self._rates) if self._rates else inputs
        mixed = self._ops.convolve(inputs, layer, tails, batch)
        scanned = self._ops.scan(mixed, rates, layer, states, batch)
        return self._shard.sum(project(self._ops.gated_norm(scanned, inputs, layer), self._out))


_Read = tuple[Projection, Projection | None, RecurrentLayer]


class _Reader:
    def __init__(self, loader: Loader, config: HybridConfig, name: str) -> None:
        whole = config.recurrence
        assert whole
        self._loader, self._config, self._name, self.whole = loader, config, name, whole
        heads = len(loader.shard.heads(whole.heads))
        self._own = replace(whole, heads=heads, value_heads=heads * whole.values_a_key)

    def delta_rule(self) -> _Read:
        """The rates have a product of their own, which like a router is never quantised."""
        r, project = self._own, self._loader.projection
        in_x, members = [*r.widths, r.widths[2]], r.values_a_key
        if self._loader.weights.has(f"{self._name}.in_proj_qkvz.weight"):  # head after head
            inputs = self._parts("in_proj_qkvz", [sum(in_x)])
            rates = self._parts("in_proj_ba", [2 * members])
            strides = torch.tensor([sum(in_x)] * 4 + [2 * members] * 2)
            first = planar_columns(in_x, [members] * 2, 1)
            columns = first + torch.arange(r.heads)[:, None] * strides
        else:
            inputs = self._parts("in_proj_qkv", r.widths) + self._parts("in_proj_z", in_x[3:])
            rates = self._parts("in_proj_b", [members]) + self._parts("in_proj_a", [members])
            columns = planar_columns(in_x, [members] * 2, r.heads)
        gains = self._loader.floats(f"{self._name}.norm.weight", r.value_dim).repeat(r.value_heads)
        layer = self._layer(columns[:, [0, 1, 2, 3, 5, 4]], [0, 1, 2], None, gains)
        return project(*inputs), project(*rates, use="router"), layer

    def mamba(self) -> _Read:
        """It stores gates, values, keys, queries and rates, in that order."""
        r = self._own
        widths = [r.widths[2], *reversed(r.widths), r.values_a_key]
        parts = self._parts("in_proj", widths)
        inputs = self._loader.projection(*parts, has_bias=self._config.recurrent_bias)
        columns = planar_columns(widths, [], r.heads)[:, [3, 2, 1, 0, 4, 4]]
        skips, gains = self._share("D", r.values_a_key), self._share("norm.weight", r.widths[2])
        return inputs, None, self._layer(columns, [2, 1, 0], skips, gains)

    def _layer(
        self, columns: Tensor, order: list[int], skips: Tensor | None, gains: Tensor
    ) -> RecurrentLayer:
        """`order` has the places of queries, keys and values in the stored convolution."""
        r, take, name = self._own, self._loader.weights.take, f"{self._name}.conv1d"
        channels, device = self.whole.heads * sum(r.widths), self._loader.backend.device
        spans = self._spans([r.widths[place] for place in order])

        def by_head(stored: Tensor) -> Tensor:
            pieces = [stored[spans[place]].unflatten(0, (r.heads, -1)) for place in order]
            return torch.cat(pieces, dim=1).to(device, torch.float32)

        has_bias = self._config.convolution_bias
        speeds = self._share("A_log", r.values_a_key).exp()
        return RecurrentLayer(
            r,
            columns.to(device, torch.int32).contiguous(),
            by_head(take(f"{name}.weight", channels, 1, r.taps)[:, 0]).mT.contiguous(),
            by_head(take(f"{name}.bias", channels) if has_bias else torch.zeros(channels)),
            self._share("dt_bias", r.values_a_key),
            speeds,
            torch.zeros_like(speeds) if skips is None else skips,
            gains,
            self._config.rms_norm_eps,
        )

    def _spans(self, widths: Sequence[int]) -> list[slice]:
        """This rank's piece of each section, where a section has so many rows for each head."""
        own = self._loader.shard.heads(self.whole.heads)
        starts = accumulate((self.whole.heads * width for width in widths), initial=0)
        return [
            slice(start + own.start * width, start + own.stop * width)
            for start, width in zip(starts, widths, strict=False)
        ]

    def _parts(self, matrix: str, widths: Sequence[int]) -> list[Part]:
        shape = self.whole.heads * sum(widths), self._config.hidden_size
        spans = self._spans(widths) if self._loader.shard.size > 1 else [ALL]
        return [Part(f"{self._name}.{matrix}", *shape, rows, ALL) for rows in spans]

    def _share(self, tensor: str, width: int) -> Tensor:
        whole = self._loader.floats(f"{self._name}.{tensor}", self.whole.heads * width)
        return whole[self._spans([width])[0]].clone()
