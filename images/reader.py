"""A request's image URLs to what its prompt needs to know of each."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256
from typing import Any, TypeVar

from PIL import Image

from ..common.errors import ImageError
from .fetching import Fetcher, Hold
from .files import check_size, decoded, file_in
from .lineages import Spell
from .processor import ImageProcessor
from .settings import ImageSettings

T = TypeVar("T")

_REMEMBERED_FILES, _REMEMBERED_SIZES = 16_384, 256
_THREADS = 2
# Of the processor's work, only the resizing decides the tokens.
_ONLY_SHAPES = {"resample": Image.Resampling.NEAREST, "do_rescale": False, "do_normalize": False}


@dataclass(frozen=True)
class Picture:
    file: bytes
    digest: bytes
    text: str  # stands for it in a prompt
    grid: tuple[int, int] | None


Pictures = Mapping[str, Picture | ImageError]  # by URL


class ImageReader:
    """It has threads of its own, and a request uses one at a time, so none holds up the others."""

    def __init__(self, processor: ImageProcessor, spell: Spell, settings: ImageSettings) -> None:
        lineage = processor.lineage
        self.settings, self.token_id, self.token = settings, lineage.token, spell(lineage.token)
        self.placeholder, self.frame = spell(lineage.placeholder), lineage.frame(spell)
        self._processor, self._spell = processor, spell
        self._fetcher = Fetcher(settings.hosts())
        self._threads = ThreadPoolExecutor(_THREADS, "images")
        # A conversation brings all its images again with each turn.
        self._sizes: dict[bytes, tuple[int, int]] = {}
        self._layout = lru_cache(_REMEMBERED_SIZES)(self._lay_out)

    async def read(self, urls: Mapping[str, bool], hold: Hold = lambda size: None) -> Pictures:
        """Each URL says whether the request can do without it.

        If it cannot do without one that fails, the rest are left unread.
        """
        remote = [url for url in urls if url[:5].lower() != "data:"]
        files = await self._fetcher.fetch(remote, hold)
        results: dict[str, Any] = {url: files.get(url, url) for url in urls}
        for stage in self._checked_file, self._picture:  # every header before any pixel
            for url, result in results.items():
                if not isinstance(result, ImageError):
                    result = results[url] = await self._try(stage, result)
                if isinstance(result, ImageError) and not urls[url]:
                    return {url: result}
        return results

    async def _try(self, stage: Callable[[Any], T], given: object) -> T | ImageError:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, stage, given)
        except ImageError as error:
            return error

    def _checked_file(self, given: str | bytes) -> bytes:
        file = file_in(given) if isinstance(given, str) else given
        check_size(file, self.settings.max_image_pixels)
        return file

    def _picture(self, file: bytes) -> Picture:
        digest = sha256(file).digest()
        if not (size := self._sizes.get(digest)):
            if len(self._sizes) >= _REMEMBERED_FILES:
                self._sizes.clear()
            size = self._sizes[digest] = decoded(file).size  # so that no node gets a damaged one
        return Picture(file, digest, *self._layout(size))

    def _lay_out(self, size: tuple[int, int]) -> tuple[str, tuple[int, int] | None]:
        lineage = self._processor.lineage
        processed = self._processor(Image.new("RGB", size), **_ONLY_SHAPES)
        return lineage.text(processed, self._spell), lineage.grid(processed)
