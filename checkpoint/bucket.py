"""Downloading a folder from S3 or Google Cloud Storage. A full cache needs no network."""

import json
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from fnmatch import fnmatchcase
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from ..common.errors import StartupError

log = logging.getLogger(__name__)

_ENDPOINT_VARIABLES = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "gs": ("GOOGLE_BASE_URL",),
}
SCHEMES = tuple(f"{scheme}://" for scheme in _ENDPOINT_VARIABLES)
_PART_BYTES = 16 << 20
_PARTS_AT_ONCE = 16


class _Object(NamedTuple):
    size: int
    e_tag: str | None


class BucketFolder:
    """As in the hub's cache, a snapshot is a folder of links to blobs, and has one listing's
    files. So a file that is replaced is downloaded again, and no other."""

    def __init__(self, url: str, revision: str | None = None, cache: str | None = None) -> None:
        from huggingface_hub.constants import HF_HUB_CACHE

        self._url = url.rstrip("/")
        variables = _ENDPOINT_VARIABLES[url.partition(":")[0]]
        endpoint = next(filter(None, map(os.environ.get, variables)), "")
        self._store = _connect(self._url, endpoint)
        place = _digest([self._url, endpoint])
        self._root = Path(os.path.expanduser(cache or HF_HUB_CACHE), "batonkv-buckets", place)
        saved = sorted(self._root.glob("listings/*.json"), key=os.path.getmtime)
        pinned = next((path for path in saved if path.stem == revision), None)
        self._objects = _read_listing(pinned) if pinned else self._list(saved)
        self._snapshot = self._root / "snapshots" / _digest(self._objects)

    def fetch(self, patterns: list[str]) -> Path:
        """The snapshot's folder, with every file that matches."""
        from filelock import FileLock

        names = [name for name in self._objects if any(fnmatchcase(name, p) for p in patterns)]
        for name in (name for name in names if not (self._snapshot / name).exists()):
            blob = self._root / "blobs" / _digest([name, self._objects[name]])
            try:
                for folder in blob.parent, self._snapshot, self._root / "listings":
                    folder.mkdir(parents=True, exist_ok=True)
                with FileLock(f"{blob}.lock"):  # nodes that share a cache share one download
                    if not blob.exists():
                        self._download(name, blob)
                    self._link(name, blob)
            except Exception as error:
                raise StartupError(f"cannot download {self._url}/{name}: {_why(error)}") from None
        return self._snapshot

    def _list(self, saved: list[Path]) -> dict[str, _Object]:
        try:
            found = self._store.list_with_delimiter()["objects"]
        except Exception as error:
            if not saved:
                raise StartupError(f"cannot list {self._url}: {_why(error)}") from None
            log.warning("cannot list %s, so its cached copy is used: %s", self._url, _why(error))
            return _read_listing(saved[-1])
        # A console's "new folder" is an object with no name.
        objects = {o["path"]: _Object(o["size"], o["e_tag"]) for o in found if o["path"]}
        if not objects:
            raise StartupError(f"{self._url} holds no files")
        with suppress(OSError):  # it is the latest again, after a rollback
            os.utime(self._root / "listings" / f"{_digest(objects)}.json")
        return objects

    def _download(self, name: str, blob: Path) -> None:
        size, unfinished = self._objects[name].size, blob.with_suffix(".part")
        log.info("downloading %s/%s, %.1f MiB", self._url, name, size / 2**20)
        with unfinished.open("wb") as file, ThreadPoolExecutor(_PARTS_AT_ONCE) as threads:
            copy = partial(self._copy_part, name, file.fileno())
            list(threads.map(copy, range(0, size, _PART_BYTES)))
            os.fsync(file.fileno())
        unfinished.replace(blob)

    def _copy_part(self, name: str, file: int, start: int) -> None:
        size, e_tag = self._objects[name]
        options: dict[str, object] = {"range": (start, min(start + _PART_BYTES, size))}
        options |= {"if_match": e_tag} if e_tag else {}  # never parts of two versions
        data = memoryview(self._store.get(name, options=options).bytes())
        while data:
            written = os.pwrite(file, data, start)
            data, start = data[written:], start + written

    def _link(self, name: str, blob: Path) -> None:
        listing = self._root / "listings" / f"{self._snapshot.name}.json"
        if not listing.exists():
            (draft := blob.with_suffix(".listing")).write_text(json.dumps(self._objects))
            draft.replace(listing)
        with suppress(FileExistsError):
            (self._snapshot / name).symlink_to(Path("..", "..", "blobs", blob.name))


def _connect(url: str, endpoint: str) -> Any:
    try:
        from obstore.store import from_url
    except ImportError:
        raise StartupError(f"{url} needs obstore, which comes with batonkv[buckets]") from None
    try:
        return from_url(
            url,
            client_options={"allow_http": endpoint.startswith("http://"), "timeout": "300s"},
            retry_config={"max_retries": 4, "retry_timeout": timedelta(minutes=10)},
        )
    except Exception as error:
        raise StartupError(f"cannot open {url}: {_why(error)}") from None


def _read_listing(path: Path) -> dict[str, _Object]:
    try:
        return {name: _Object(*each) for name, each in json.loads(path.read_bytes()).items()}
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}, so delete it: {_why(error)}") from None


def _digest(value: object) -> str:
    return sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _why(error: Exception) -> str:
    if type(error).__name__ == "PreconditionError":
        return "it was replaced meanwhile; start again once the upload is complete"
    return " ".join(str(error).split("\n\nDebug source")[0].split())[:500]
