"""Packing a model's layers into pages of one size, which gives its cache groups.

A *column* is as many layers as fill a page with one block of tokens. A page is cut by head into
*lanes*, which ranks share out. Where all layers are alike, there is one column and a lane a head.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from msgspec import structs

from ..protocol.groups import EVERY_BLOCK, Group, Groups, pages_a_block, pages_a_snapshot
from .config import ModelShape
from .layer_caches import Attended, LayerCache, Recurrent

STATE = -1  # in place of a column
_VERSION = 1  # a release that packs otherwise must not share KV with this one
_FLOAT_BYTES = 4
_WHOLE_SHARE = 8  # if every layer has a window, one in this many is kept whole, to be named


class Seat(NamedTuple):
    column: int
    offset: int  # in values, within one head's share of a page or of a state


@dataclass(frozen=True)
class CacheLayout:
    layers: tuple[LayerCache, ...]
    seats: dict[int, Seat]  # of the layers that store
    groups: Groups
    block_size: int
    lanes: int
    lane_values: int
    value_bytes: int
    own: range  # the layers that it has room for: all, or one stage's

    @property
    def is_plain(self) -> bool:
        """Keys and values of one shape, for every token and layer."""
        shapes = {
            structs.replace(each, window=None) if isinstance(each, Attended) else None
            for each in self.layers
        }
        shape = shapes.pop()
        return not (self.groups or shapes) and shape is not None and shape.is_plain

    @property
    def note(self) -> str:
        """For the fingerprint. The config's digest covers the layers themselves."""
        if self.is_plain:
            return ""
        groups = "".join(f", {group.kind} {group.pages}" for group in self.groups)
        return f"; pages v{_VERSION} of {self.lanes}x{self.lane_values}{groups}"

    def describe(self) -> str:
        """What each group takes, for people."""
        page, width = self.page_bytes(), 1
        parts = []
        for group in self.groups:
            size, tokens = group.pages * page, group.reach * self.block_size
            if group.kind == "state":
                parts.append(f"a state of {size:,} bytes a sequence")
            elif group.kind == "window":
                parts.append(f"{size // self.block_size:,} for each of the last {tokens:,}")
            else:
                width += group.pages
        return "; ".join([f"{width * page // self.block_size:,} bytes for every token", *parts])

    def page_bytes(self, ranks: int = 1) -> int:
        """On one rank."""
        return max(self.lanes // ranks, 1) * self.lane_values * self.value_bytes

    def of_stage(self, layers: range) -> "CacheLayout":
        """The same pages, each as large as the most that these layers have in any column.

        With a state they stay whole, since any one page of a snapshot may be all one stage's.
        """
        seats = {index: seat for index, seat in self.seats.items() if index in layers}
        if layers == self.own or pages_a_snapshot(self.groups) or not seats:
            return replace(self, seats=seats, own=layers)
        starts: dict[int, int] = {}
        for index, (column, offset) in sorted(seats.items()):
            seats[index] = Seat(column, offset - starts.setdefault(column, offset))
        multiple = math.lcm(*map(self._in_lane, seats))
        most = max(self._in_lane(i) * (seat.offset + self._values(i)) for i, seat in seats.items())
        return replace(self, seats=seats, own=layers, lane_values=-(-most // multiple) * multiple)

    def extents(self, kind: int, layers: range) -> list[tuple[int, int]]:
        """From and to which bytes these layers are in one lane of a page.

        The kinds of page are the columns, and then each of a snapshot's pages.
        """
        lane = run = self.lane_values * self.value_bytes
        column, unit, skipped = kind, self.value_bytes, 0
        if (page := kind - pages_a_block(self.groups)) >= 0:
            column, unit, skipped = STATE, _FLOAT_BYTES, page * lane
            run *= pages_a_snapshot(self.groups)
        there = [i for i, seat in self.seats.items() if seat.column == column and i in layers]
        if not there:
            return []
        first, last, heads = min(there), max(there), self._in_lane(there[0])
        start, stop = self.seats[first].offset, self.seats[last].offset + self._values(last)
        shares = (head * run // heads - skipped for head in range(heads))
        spans = ((max(at + start * unit, 0), min(at + stop * unit, lane)) for at in shares)
        return [span for span in spans if span[0] < span[1]]

    def _in_lane(self, index: int) -> int:
        """How many of that layer's heads."""
        layer = self.layers[index]
        assert isinstance(layer, Attended | Recurrent)
        return max(layer.heads // self.lanes, 1)

    def _values(self, index: int) -> int:
        """For one head."""
        layer = self.layers[index]
        assert isinstance(layer, Attended | Recurrent)
        return layer.head_values * (self.block_size if isinstance(layer, Attended) else 1)


def cache_layout(
    shape: ModelShape,
    block_size: int,
    value_bytes: int,
    ranks: int = 1,
    whole_windows: bool = False,
) -> CacheLayout:
    layers = shape.layer_caches()
    heads = {layer.heads for layer in layers if isinstance(layer, Attended | Recurrent)}
    # Ranks that outnumber one layer's heads, but not another's, hold lanes that all differ.
    lanes = math.lcm(math.gcd(*heads), ranks if len(heads) > 1 else 1)
    in_lane = {count: max(count // lanes, 1) for count in heads}

    # By reach and heads: each layer's values in one lane.
    alike: dict[tuple[int, int], dict[int, int]] = defaultdict(dict)
    for index, layer in enumerate(layers):
        if isinstance(layer, Attended):
            window, reach = layer.window, EVERY_BLOCK
            if window and window < shape.max_position_embeddings and not whole_windows:
                reach = max(-(-(window - 1) // block_size), 1)
            alike[reach, layer.heads][index] = in_lane[layer.heads] * layer.head_values * block_size
    states = {i: layer for i, layer in enumerate(layers) if isinstance(layer, Recurrent)}
    multiple = math.lcm(*in_lane.values()) * (_FLOAT_BYTES if states else 1)
    lane_values = -(-_best_lane(alike) // multiple) * multiple

    seats, reaches = dict[int, Seat](), list[int]()
    for (reach, count), sizes in sorted(alike.items(), reverse=True):
        for column in _columns(sizes, lane_values):
            seats |= {i: Seat(len(reaches), at // in_lane[count]) for i, at in column.items()}
            reaches.append(reach)
    groups = [
        Group("full" if reach == EVERY_BLOCK else "window", reaches[1:].count(reach), reach)
        for reach in dict.fromkeys(reaches[1:])
    ]
    if states:
        (count,) = {layer.heads for layer in states.values()}
        *offsets, floats = accumulate((layer.head_values for layer in states.values()), initial=0)
        seats |= {i: Seat(STATE, at) for i, at in zip(states, offsets, strict=True)}
        pages = -(-in_lane[count] * floats * _FLOAT_BYTES // (lane_values * value_bytes))
        groups.append(Group("state", pages, reach=1))
    sizes_of_page = block_size, lanes, lane_values, value_bytes
    return CacheLayout(layers, seats, tuple(groups), *sizes_of_page, own=range(len(layers)))


def _best_lane(alike: dict[tuple[int, int], dict[int, int]]) -> int:
    """The largest that wastes least. Padding would cost every sequence shorter than a window."""
    totals = [sum(sizes.values()) for sizes in alike.values()]
    whole = [sum(sizes.values()) for (reach, _), sizes in alike.items() if reach == EVERY_BLOCK]
    least = max(size for sizes in alike.values() for size in sizes.values())
    most = max(whole, default=sum(totals) // _WHOLE_SHARE)
    sums = {total for sizes in alike.values() for total in accumulate(sizes.values())}
    return min(
        sorted({least, *(total for total in sums if least <= total <= most)}, reverse=True),
        key=lambda lane: lane * sum(len(_columns(sizes, lane)) for sizes in alike.values()),
    )


def _columns(sizes: dict[int, int], lane_values: int) -> list[dict[int, int]]:
    """The layers of each, with their offsets."""
    columns, used = list[dict[int, int]](), lane_values
    for layer, size in sizes.items():
        if used + size > lane_values:
            columns.append({})
            used = 0
        columns[-1][layer], used = used, used + size
    return columns
