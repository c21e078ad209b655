"""Running the vision tower beside the steps, and bringing its rows into them."""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...checkpoint.checkpoint import Checkpoint
from ...common.errors import ImageError
from ...images.lineages import Lineage
from ...images.processor import open_processor
from ...kernels.device import bind_thread, upload
from ...kernels.images import BothWays, ImageRows
from ...layers.loader import Target
from ...protocol.images import Image
from ...scheduling.images import ImageGate
from ...scheduling.step import Chunk, Step

if TYPE_CHECKING:
    from ...models.tower import Tower

log = logging.getLogger(__name__)


class Vision:
    """Only a node's first rank has the tower. The others get each step's rows from it."""

    def __init__(self, lineage: Lineage, tower: "Tower | None", target: Target) -> None:
        self.tower, self.attends_both_ways = tower, lineage.both_ways != "nowhere"
        self.digest = tower.digest if tower else ""
        self.images, self.rows, self.seconds = 0, 0, 0.0  # that the tower has done and taken
        self._lineage, self._target, self._device = lineage, target, target.backend.device
        self._kept: dict[bytes, Tensor] = {}  # by digest
        self._thread = ThreadPoolExecutor(1, "tower", bind_thread, (self._device,))

    def encode(self, image: Image, file: bytes) -> Future[Tensor]:
        """It may take seconds, in which streams must go on, so it is no part of a step."""
        return self._thread.submit(self._encode, image, file)

    def keep(self, image: Image, rows: Tensor, gate: ImageGate) -> None:
        self._kept[image.digest] = rows
        for digest in gate.add(image):
            del self._kept[digest]

    def rows_of(self, step: Step) -> ImageRows | None:
        if not any(chunk.images for chunk in step.chunks):
            return None
        rows, pieces, both_ways, first = list[int](), list[Tensor](), list[BothWays](), 0
        for chunk in step.chunks:
            for image, taken, start, end in _overlaps(chunk):
                row = first + start - chunk.start
                rows += range(row, row + end - start)
                if self.tower:
                    pieces.append(self._kept[image.digest][taken : taken + end - start])
                if self.attends_both_ways:
                    both_ways.append(BothWays(row, end - start))
            first += len(chunk.tokens)
        positions = None
        if any(image.grid for chunk in step.chunks for image in chunk.images):
            positions = self._indices([each for c in step.chunks for each in _positions(c)]).T
        embeds = rows and not self._target.shard.stage
        features = self._on_every_rank(pieces, len(rows)) if embeds else None
        everywhere = self._lineage.both_ways == "everywhere"
        return ImageRows(self._indices(rows), features, positions, both_ways, everywhere)

    def _encode(self, image: Image, file: bytes) -> Tensor:
        assert self.tower
        began = time.monotonic()
        rows = self.tower(file)
        if len(rows) != image.num_rows:
            raise ImageError(
                f"the tower gives {len(rows)} rows for its {image.num_rows} tokens; "
                "the model's config and its image processor's do not agree"
            )
        self.images, self.rows = self.images + 1, self.rows + len(rows)
        self.seconds += time.monotonic() - began
        return rows

    def _on_every_rank(self, pieces: list[Tensor], count: int) -> Tensor:
        shape = count, self._lineage.depth, self._lineage.config.text_config.hidden_size
        own = torch.cat(pieces) if pieces else torch.zeros(shape)
        return self._target.shard.sum(upload(own, self._target.dtype, self._device))

    def _indices(self, values: object) -> Tensor:
        return upload(values, torch.int64, self._device)


def load_vision(checkpoint: Checkpoint, target: Target, dummy: bool) -> Vision | None:
    """None if only text is served. Every rank calls it, and gets the same answer."""
    if not (processor := open_processor(checkpoint)):
        return None
    tower, shard = None, target.shard
    if shard.in_node == 0:
        from ...models.tower import Tower  # transformers' models are slow to load

        try:
            tower = Tower(checkpoint, processor, target.dtype, target.backend.device, dummy)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the class is other people's code
            log.debug("the tower did not load", exc_info=True)
            log.warning("only this model's text is served: its tower did not load: %s", error)
    loaded = shard.smallest(int(tower is not None or shard.in_node > 0))
    return Vision(processor.lineage, tower, target) if loaded else None


def _overlaps(chunk: Chunk) -> Iterator[tuple[Image, int, int, int]]:
    """Each stretch of an image in the chunk: the image, the first of its rows, from and to."""
    for image in chunk.images:
        before = 0
        for first, last in image.runs:
            if (start := max(first, chunk.start)) < (end := min(last, chunk.end)):
                yield image, before + start - first, start, end
            before += last - first


def _positions(chunk: Chunk) -> Iterator[tuple[int, int, int]]:
    """Time, row and column. Text goes on from the farthest corner of the image before it."""
    at, saved = chunk.start, 0
    for image in chunk.images:
        assert image.grid
        if image.end > at:
            yield from ((place - saved,) * 3 for place in range(at, min(image.start, chunk.end)))
            corner = image.start - saved
            for place in range(max(at, image.start), min(image.end, chunk.end)):
                row, column = divmod(place - image.start, image.grid[1])
                yield corner, corner + row, corner + column
            at = image.end
        saved += image.num_rows - max(image.grid)
    yield from ((place - saved,) * 3 for place in range(at, chunk.end))
