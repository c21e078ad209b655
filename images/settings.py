import re
from dataclasses import dataclass

from ..common.errors import StartupError

MAX_IMAGES, MAX_PIXELS = 64, 50_000_000  # the second is a phone's largest photograph
MOST_PIXELS = 89_000_000  # past it, Pillow warns of its own accord


@dataclass(frozen=True)
class ImageSettings:
    """What one request may bring."""

    allowed_media_domains: list[str] | None = None
    max_images: int = MAX_IMAGES
    max_image_pixels: int = MAX_PIXELS

    def hosts(self) -> frozenset[str]:
        """Each value is a host, or several with commas between."""
        hosts = re.findall(r"[^\s,]+", ",".join(self.allowed_media_domains or []).lower())
        for host in hosts:
            if not re.fullmatch(r"[\w.-]+|\[?[\da-f]*:[\da-f]*:[\da-f:.]*\]?", host):
                raise StartupError(
                    f"--allowed-media-domains {host} is not a host, such as example.com"
                )
        return frozenset(host.strip("[]").removesuffix(".") for host in hosts)
