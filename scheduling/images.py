"""Keeping chunks to the images that the vision tower has been through. No clock or I/O.

A prompt is computed up to its first image that has no rows yet. Whoever drives the scheduler runs
the tower on what is `missing`, beside the steps. An image whose KV is cached is never missing.
"""

from collections.abc import Iterable
from operator import attrgetter

from ..protocol.images import Image
from .sequence import Sequence, State
from .settings import SchedulerSettings

_SPARE_ROWS = 16_384  # kept for images that nothing waits for, since a client may ask again


class ImageGate:
    def __init__(self, settings: SchedulerSettings) -> None:
        self.crowded = False  # an image lacks room in this step, so nothing may overtake it
        self._whole, self._budget = settings.whole_images, settings.max_num_batched_tokens
        self._rows: dict[bytes, int] = {}  # by digest, the least recently used first
        self._prompts: set[Sequence] = set()

    def problem(self, images: Iterable[Image]) -> str | None:
        """Why no step could ever compute them."""
        longest = max((end - start for image in images for start, end in image.runs), default=0)
        if self._whole and longest > self._budget:
            return f"an image of {longest} tokens needs --max-num-batched-tokens of at least that"
        return None

    def fit(self, sequence: Sequence, count: int) -> int:
        """How many of its next `count` tokens a chunk may hold."""
        start, end = sequence.planned, sequence.planned + count
        for image in (image for image in sequence.images if image.end > start):
            self._prompts.add(sequence)
            if image.digest not in self._rows:
                return max(min(image.start, end) - start, 0)
            self._rows[image.digest] = self._rows.pop(image.digest)
            for first, last in image.runs if self._whole else ():
                if first < end < last:
                    self.crowded |= first <= start
                    return max(first - start, 0)
        return count

    def least(self, sequence: Sequence) -> int:
        """How many of its next tokens cannot be parted."""
        start, images = sequence.planned, sequence.images if self._whole else ()
        runs = (run for image in images for run in image.runs)
        return next((last - start for first, last in runs if first <= start < last), 1)

    def missing(self) -> dict[bytes, tuple[Sequence, int]]:
        """The most urgent first, each with a sequence that has it, and its index there."""
        return {d: place for d, place in self._needed().items() if d not in self._rows}

    def add(self, image: Image) -> list[bytes]:
        """Its rows are at hand. Returns the digests of those that may be dropped."""
        self._rows[image.digest] = image.num_rows
        needed, dropped = self._needed(), []
        spare = {digest: rows for digest, rows in self._rows.items() if digest not in needed}
        excess = sum(spare.values()) - _SPARE_ROWS
        for digest in spare:
            if excess > 0:
                excess -= self._rows.pop(digest)
                dropped.append(digest)
        return dropped

    def _needed(self) -> dict[bytes, tuple[Sequence, int]]:
        self._prompts = {
            each
            for each in self._prompts
            if (each.state is State.RUNNING or each.steps_in_flight)
            and each.computed < each.images[-1].end
        }
        needed: dict[bytes, tuple[Sequence, int]] = {}
        for sequence in sorted(self._prompts, key=attrgetter("rank")):
            for index, image in enumerate(sequence.images):
                if image.end > sequence.computed:
                    needed.setdefault(image.digest, (sequence, index))
        return needed
