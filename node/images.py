"""Getting the images that a node has to compute: from their routers, and through the tower."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from ..common.errors import ImageError
from ..protocol.images import Image
from ..protocol.messages import Failure, ImageFile, ImageWanted
from ..scheduling.sequence import Sequence, State
from .core import NodeCore

if TYPE_CHECKING:
    from ..engine.execution.images import Vision

log = logging.getLogger(__name__)

_AT_ONCE = 2  # one in the tower and one on its way, which bounds the files in memory and on a link
_PATIENCE_S = 10.0  # then a router that does not answer holds up no other's images


@dataclass
class _Wanted:
    sequence: Sequence
    asked_at: float
    image: Image


class ImageDesk:
    def __init__(
        self,
        core: NodeCore,
        vision: "Vision",
        ask: Callable[[ImageWanted], None],
        on_change: Callable[[], None],
    ) -> None:
        self._core, self._vision, self._ask, self._on_change = core, vision, ask, on_change
        self._gate, self._loop = core.scheduler.images, asyncio.get_running_loop()
        self._wanted: dict[ImageWanted, _Wanted] = {}
        self._in_tower: set[bytes] = set()

    def update(self) -> None:
        """Call it after planning, which is what finds an image missing."""
        now = self._loop.time()
        self._wanted = {m: w for m, w in self._wanted.items() if w.sequence.state is not State.DONE}
        awaited = (w for w in self._wanted.values() if now - w.asked_at < _PATIENCE_S)
        busy = self._in_tower | {wanted.image.digest for wanted in awaited}
        for digest, (sequence, index) in self._gate.missing().items():
            if len(busy) >= _AT_ONCE:
                return
            key = None if digest in busy else self._key_of(sequence)
            if key and (message := ImageWanted(key, index)) not in self._wanted:
                self._wanted[message] = _Wanted(sequence, now, sequence.images[index])
                busy.add(digest)
                self._ask(message)

    def take(self, sent: ImageFile) -> None:
        wanted = self._wanted.pop(ImageWanted(sent.key, sent.index), None)
        if wanted and wanted.image.digest not in self._in_tower:
            self._in_tower.add(wanted.image.digest)
            encoding = asyncio.wrap_future(self._vision.encode(wanted.image, sent.file))
            encoding.add_done_callback(partial(self._encoded, sent.key, sent.index, wanted.image))

    def _encoded(self, key: str, index: int, image: Image, encoding: asyncio.Future[Any]) -> None:
        self._in_tower.remove(image.digest)
        if not (error := encoding.exception()):
            self._vision.keep(image, encoding.result(), self._gate)
            self._core.meter.record_tower(self._vision.rows, self._vision.seconds)
        elif key in self._core.prefill.jobs:
            self._core.prefill.cancel(key)  # its decode node will try, and can answer
        elif isinstance(error, ImageError):
            message = f"image {index + 1} cannot be used: {error}"
            self._core.decode.fail(key, Failure("invalid", message, code="invalid_image"))
        else:  # as when it is out of memory, which another node may not be
            log.error("the vision tower failed", exc_info=error)
            self._core.decode.fail(key, Failure("unable", "the vision tower failed"))
        self._on_change()

    def _key_of(self, sequence: Sequence) -> str | None:
        """None if it has ended, and only a step in flight still has it."""
        if generation := self._core.decode.generations.owner(sequence.id):
            return generation.key
        jobs = self._core.prefill.jobs.items()
        return next((key for key, job in jobs if job.sequence is sequence), None)
