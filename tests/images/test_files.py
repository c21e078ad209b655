"""Ordinary files, broken ones, and fetching from servers of the test's own."""

import asyncio
import base64
import struct
import zlib
from urllib.parse import quote_from_bytes

import pytest
import trustme
from PIL import ExifTags, Image, PngImagePlugin

from batonkv.common.errors import ImageError, RequestError, StartupError
from batonkv.images import fetching
from batonkv.images.files import check_size, decoded, file_in
from batonkv.images.settings import ImageSettings
from support.image_hosts import host
from support.vision import file_of, noise

RED, WHITE, BLUE = (255, 0, 0), (255, 255, 255), (0, 0, 255)
PNG = file_of(noise(0))


def halves(left, right, mode="RGB"):
    picture = Image.new(mode, (32, 16), left)
    picture.paste(Image.new(mode, (16, 16), right), (16, 0))
    return picture


def turned(kind):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    return file_of(halves(RED, BLUE).rotate(90, expand=True), kind, exif=exif)


def paletted(kind):
    picture = halves(0, 1, "P")
    picture.putpalette([*RED, 0, 0, 0])
    return file_of(picture, kind, transparency=1)


def animated(kind):
    return file_of(halves(RED, BLUE), kind, save_all=True, append_images=[halves(BLUE, RED)])


def much_edited():
    (notes := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", "<li/>" * 2**19, zip=True)
    return file_of(halves(RED, BLUE), pnginfo=notes)


CLEAR = halves((*RED, 255), (0, 0, 0, 0), "RGBA")
ORDINARY = {
    "transparent PNG": (file_of(CLEAR), RED, WHITE),
    "transparent WebP": (file_of(CLEAR, "WEBP"), RED, WHITE),
    "grey PNG with alpha": (file_of(halves((0, 255), (0, 0), "LA")), (0, 0, 0), WHITE),
    "16-bit PNG": (file_of(halves(128 * 257, 65535, "I;16")), (128,) * 3, WHITE),
    "1-bit PNG": (file_of(halves(0, 1, "1")), (0, 0, 0), WHITE),
    "PNG with megabytes of metadata": (much_edited(), RED, BLUE),
    "CMYK JPEG": (file_of(halves(RED, BLUE).convert("CMYK"), "JPEG"), RED, BLUE),
    **{f"palette {kind}": (paletted(kind), RED, WHITE) for kind in ("PNG", "GIF")},
    **{f"turned {kind}": (turned(kind), RED, BLUE) for kind in ("JPEG", "PNG", "WEBP")},
    **{f"animated {kind}": (animated(kind), RED, BLUE) for kind in ("GIF", "WEBP", "MPO")},
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_file_looks_as_in_a_viewer(name):
    file, left, right = ORDINARY[name]
    picture = decoded(file)
    assert (picture.mode, picture.size) == ("RGB", (32, 16))
    assert picture.getpixel((4, 8)) == pytest.approx(left, abs=6)
    assert picture.getpixel((28, 8)) == pytest.approx(right, abs=6)


def test_a_data_url_may_be_wrapped_unpadded_or_quoted():
    for payload in base64.encodebytes(PNG), base64.urlsafe_b64encode(PNG).rstrip(b"="):
        assert file_in(f"data:image/jpeg;charset=utf-8;BASE64,{payload.decode()}") == PNG
    assert file_in(f"data:,{quote_from_bytes(PNG)}") == PNG


@pytest.mark.parametrize("side", [7100, 10_000, 60_000])
@pytest.mark.filterwarnings("error")
def test_too_many_pixels_are_refused_by_the_header_alone(side):
    header = b"IHDR" + struct.pack(">II", side, side) + PNG[24:29]
    file = PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:60]
    with pytest.raises(ImageError, match="past --max-image-pixels"):
        check_size(file, ImageSettings().max_image_pixels)


def test_a_thin_line_is_refused_before_a_processor_can_stretch_it():
    check_size(file_of(noise(0, (2, 400))), 1000)
    for size in (2, 401), (401, 2):
        with pytest.raises(ImageError, match="aspect ratio past 200"):
            check_size(file_of(noise(0, size)), 1000)


@pytest.mark.parametrize(
    ("file", "problem"),
    [
        *((file, "not a PNG") for file in (b"", file_of(noise(0), "TIFF"))),
        *((PNG[:size], "damaged") for size in (20, 999)),
    ],
    ids=["empty", "TIFF", "cut in its header", "cut"],
)
def test_a_broken_file_says_how(file, problem):
    with pytest.raises(ImageError, match=problem):
        decoded(file)


def fetched(url, *domains, hold=lambda size: None):
    fetcher = fetching.Fetcher(ImageSettings(list(domains)).hosts())
    result = asyncio.run(fetcher.fetch([url], hold))[url]
    return result if isinstance(result, bytes) else str(result)


def test_only_allowed_hosts_are_called_also_by_a_redirect():
    with host("127.0.0.1", PNG) as near, host("127.0.0.2", PNG) as far:
        onward, port = f"{near.url}/to?{far.url}/a.png", near.server_port
        assert "no --allowed-media-domains" in fetched(f"{near.url}/a.png")
        assert "'localhost' is not in" in fetched(f"http://localhost:{port}/", "127.0.0.1")
        for url in far.url, far.url.replace("//", "//127.0.0.1@"):
            assert "'127.0.0.2' is not in --allowed-media-domains" in fetched(url, "127.0.0.1")
        assert not near.paths
        assert "'127.0.0.2' is not in" in fetched(onward, "127.0.0.1")
        assert near.paths and not far.paths
        assert fetched(onward, "127.0.0.1, 127.0.0.2") == PNG
        assert fetched(f"http://LocalHost:{port}/to?/b.png", "LOCALHOST") == PNG


def test_an_https_host_must_have_a_trusted_certificate(monkeypatch, tmp_path):
    (authority := trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.crt")
    with host("127.0.0.1", PNG, authority) as server:
        assert "certificate verify failed" in fetched(server.url, "127.0.0.1")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.crt"))
        assert fetched(server.url, "127.0.0.1") == PNG


@pytest.mark.parametrize(
    ("path", "problem"),
    [
        ("/absent", "answered 404"),
        ("/loop", "redirected more than 5 times"),
        ("/to?ftp://127.0.0.1/a.png", "not a valid data:, http: or https: URL"),
        ("/endless", "past 1 MiB"),
        ("/slow", "took more than 0.2 s"),
    ],
)
def test_a_fetch_is_bounded(monkeypatch, path, problem):
    monkeypatch.setattr(fetching, "_MAX_BYTES", 1 << 20)
    monkeypatch.setattr(fetching, "_MAX_SECONDS", 0.2 if path == "/slow" else 60)
    with host("127.0.0.1", PNG) as server:
        assert problem in fetched(server.url + path, "127.0.0.1")


@pytest.mark.parametrize(
    "url", ["", "a.png", "file://127.0.0.1/a.png", "http://127.0.0.1:x/", "http://127.0.0.1:99999/"]
)
def test_what_is_no_web_address_is_not_fetched(url):
    assert isinstance(fetched(url, "127.0.0.1"), str)


def test_fetched_bytes_count_against_the_routers_queue():
    def full(size):
        raise RequestError("full", status=429)

    with host("127.0.0.1", PNG) as server, pytest.raises(RequestError, match="full"):
        fetched(f"{server.url}/endless", "127.0.0.1", hold=full)


@pytest.mark.parametrize("domain", ["https://example.com", "*.example.com", "example.com:80"])
def test_an_allowed_domain_must_be_a_host(domain):
    with pytest.raises(StartupError, match="is not a host"):
        ImageSettings([domain]).hosts()
