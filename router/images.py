"""A router's images: reading a request's, and keeping their files until a node asks for one."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from msgspec.structs import replace

from ..common.errors import ProtocolError
from ..protocol.images import Image, without_files
from ..protocol.messages import Cancel, Generate, ImageFile, ImageWanted, Message, Prefill
from ..text.images import ImagesNeeded
from .api.workers import Place

if TYPE_CHECKING:
    from ..images.reader import Pictures

T = TypeVar("T")


async def with_images(place: Place, size: int, prepare: Callable[["Pictures | None"], T]) -> T:
    """A body of `size` bytes is prepared once to find its images, if it has any, and then again."""
    try:
        return await place.run(partial(prepare, None))
    except ImagesNeeded as needed:
        read = needed.read
    pictures = await read(lambda fetched: place.hold(size + fetched))
    return await place.run(partial(prepare, pictures))


class HeldFiles:
    """Those of the orders on one link."""

    def __init__(self, send: Callable[[Message], None]) -> None:
        self._send = send
        self._images: dict[str, tuple[Image, ...]] = {}

    def send(self, message: Message) -> None:
        """An order goes without its files."""
        if isinstance(message, Generate) and (images := message.request.images):
            self._images[message.key] = images
            request = replace(message.request, images=without_files(images))
            message = replace(message, request=request)
        elif isinstance(message, Prefill) and message.images:
            self._images[message.key] = message.images
            message = replace(message, images=without_files(message.images))
        elif isinstance(message, Cancel) and message.choice is None:
            self._images.pop(message.key, None)
        self._send(message)

    def answer(self, wanted: ImageWanted) -> None:
        if images := self._images.get(wanted.key):  # else it has been cancelled since
            if wanted.index >= len(images):
                raise ProtocolError("it asked for an image that its order does not have")
            self._send(ImageFile(wanted.key, wanted.index, images[wanted.index].file))
