"""A model's folder for transformers, which cannot read JSON that begins with a byte order mark."""

from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


@contextmanager
def unmarked(folder: Path) -> Iterator[Path]:
    """The folder itself, or links to its files with clean copies of those that have a mark."""
    if not (marked := set(filter(_has_mark, folder.glob("*.json")))):
        yield folder
        return
    with TemporaryDirectory(prefix="batonkv-") as copy:
        for path in folder.iterdir():
            if path in marked:
                Path(copy, path.name).write_bytes(path.read_bytes().removeprefix(BOM_UTF8))
            else:
                Path(copy, path.name).symlink_to(path.absolute())
        yield Path(copy)


def _has_mark(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(BOM_UTF8)) == BOM_UTF8
    except OSError:  # whoever needs it will say so
        return False
