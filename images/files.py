"""Image files to plain RGB pictures, the way up that a viewer shows them."""

import base64
import binascii
from contextlib import suppress
from io import BytesIO
from urllib.parse import unquote_to_bytes

from PIL import Image, ImageOps, PngImagePlugin, UnidentifiedImageError

from ..common.errors import ImageError

_FORMATS = "PNG", "JPEG", "WEBP", "GIF"
_MAX_ASPECT = 200  # some processors stretch the short side, which makes gigabytes of a thin line

# An editor's history can take a PNG's metadata past Pillow's 1 MiB, and it then refuses the file.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 16 << 20)


def file_in(data_url: str) -> bytes:
    """Its media type is not read, since the file says what it is."""
    header, _, payload = data_url.partition(",")
    data = unquote_to_bytes(payload)
    try:
        return base64.urlsafe_b64decode(data + b"==") if "base64" in header.lower() else data
    except binascii.Error:
        raise ImageError("its base64 is cut short") from None


def data_url_of(picture: Image.Image) -> str:
    file = BytesIO()
    _plain(picture.copy()).save(file, "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def check_size(file: bytes, max_pixels: int) -> None:
    """Reads only the header."""
    width, height = _opened(file).size
    if width * height > max_pixels:
        raise ImageError(f"its {width} x {height} pixels are past --max-image-pixels {max_pixels}")
    if max(width, height) > _MAX_ASPECT * min(width, height):
        raise ImageError(f"its {width} x {height} pixels have an aspect ratio past {_MAX_ASPECT}")


def decoded(file: bytes) -> Image.Image:
    """Of an animation, the first frame."""
    picture = _opened(file)
    try:
        return _plain(picture)
    except Exception as error:  # each format's decoder has errors of its own
        raise ImageError(f"its file is damaged: {error}") from None


def _opened(file: bytes) -> Image.Image:
    try:
        return Image.open(BytesIO(file), formats=_FORMATS)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ImageError("its pixels are far past --max-image-pixels") from None
    except UnidentifiedImageError:
        raise ImageError("it is not a PNG, JPEG, WebP or GIF file") from None
    except Exception as error:
        raise ImageError(f"its file is damaged: {error}") from None


def _plain(picture: Image.Image) -> Image.Image:
    picture.load()
    with suppress(Exception):  # cameras write odd tags, which are no reason to refuse the pixels
        ImageOps.exif_transpose(picture, in_place=True)
    if picture.mode.startswith("I;16"):  # converting would turn all but the darkest grey white
        picture = picture.point(lambda grey: grey / 257)
    if picture.has_transparency_data:  # what lies under it is often black, as is the ink
        paper = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(paper, picture.convert("RGBA"))
    return picture.convert("RGB")
