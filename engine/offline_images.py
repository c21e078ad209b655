"""Images in `LLM`, which reads them and runs the tower in its caller's time."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

from ..common.errors import ImageError, RequestError
from ..scheduling.generation import Generations
from ..scheduling.scheduler import Scheduler
from ..text.checked import bad_field
from ..text.images import ImagesNeeded
from ..text.request_builder import Prompt, RequestBuilder
from .execution.images import Vision

T = TypeVar("T")


class OfflineImages:
    def __init__(self, vision: Vision | None, scheduler: Scheduler, generations: Generations):
        self._vision, self._gate, self._generations = vision, scheduler.images, generations

    def compute_one(self) -> None:
        """The most urgent that is missing, while the steps in flight go on."""
        for sequence, index in self._gate.missing().values() if self._vision else ():
            if self._vision and (generation := self._generations.owner(sequence.id)):
                image, file = sequence.images[index], generation.request.images[index].file
                try:
                    self._vision.keep(image, self._vision.encode(image, file).result(), self._gate)
                except ImageError as error:
                    raise RequestError(f"image {index + 1} cannot be used: {error}") from None
                return


def reading_images(builder: RequestBuilder, build: Callable[..., T], *arguments: Any) -> T:
    """Calls one of the builder's methods, and reads any images that it needs."""
    try:
        return build(builder, *arguments)
    except ImagesNeeded as needed:
        with ThreadPoolExecutor(1) as thread:  # the caller's may have a loop, as a notebook's has
            pictures = thread.submit(asyncio.run, needed.read()).result()
    return build(replace(builder, pictures=pictures), *arguments)


def with_its_images(
    builder: RequestBuilder, prompt: str | list[int], given: object
) -> str | list[int] | Prompt:
    """`given` may hold `"multi_modal_data": {"image": …}`, with one image or a list of them."""
    if not (media := given.get("multi_modal_data") if isinstance(given, dict) else None):
        return prompt
    if not isinstance(media, dict) or media.keys() != {"image"} or not isinstance(prompt, str):
        raise bad_field("multi_modal_data", 'may hold only "image", beside a prompt of text')
    images = media["image"] if isinstance(media["image"], list | tuple) else [media["image"]]
    urls = [_url_of(image, "multi_modal_data.image") for image in images]
    if not urls:
        return prompt
    return reading_images(builder, RequestBuilder.prompt_with, prompt, urls)


def with_urls(value: Any) -> Any:
    """Messages whose parts of the type `image_pil` have become those of `image_url`."""
    if isinstance(value, list):
        return list(map(with_urls, value))
    if isinstance(value, dict) and value.get("type") == "image_pil":
        return {"type": "image_url", "image_url": _url_of(value.get("image_pil"), "image_pil")}
    if isinstance(value, dict) and "content" in value:
        return value | {"content": with_urls(value["content"])}
    return value


def _url_of(image: object, param: str) -> str:
    from PIL.Image import Image

    from ..images.files import data_url_of

    if not isinstance(image, str | Image):
        raise bad_field(param, f"must be a PIL image or a URL, not {type(image).__name__}")
    return image if isinstance(image, str) else data_url_of(image)
