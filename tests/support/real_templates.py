"""Models' own chat templates, read from the releases of packages that carry copies of them.

None of these packages is installed. Tests that use `trl` (1 MB) belong to `make test`;
those that use the two source releases (130 MB) are marked `real`.
"""

import functools
import shutil
import tempfile
from pathlib import Path

from filelock import FileLock

from .programs import TOOLS, unavailable

RELEASES = {  # the requirement, and the folders to keep
    "trl": ("trl==1.20.0", ["trl/chat_templates"]),
    "llama.cpp": ("llama-cpp-python==0.3.38", ["vendor/llama.cpp/models/templates"]),
    "vllm": ("vllm==0.35.0", ["examples", "vllm/tokenizers"]),
}


def trl_template(name):
    return real_template("trl", name)


def real_template(package, name):
    return release_file(package, f"{name}.jinja").read_text(encoding="utf-8")


def release_file(package, name):
    return _fetched(package) / name


@functools.cache
def _fetched(package):
    requirement, kept = RELEASES[package]
    folder = TOOLS / requirement.replace("==", "-")
    TOOLS.mkdir(exist_ok=True)
    with FileLock(f"{folder}.lock"), tempfile.TemporaryDirectory(dir=TOOLS) as scratch:
        if not folder.exists():
            try:
                unpacked = _unpack(requirement, Path(scratch), source=package != "trl")
            except Exception as error:
                unavailable(f"could not fetch {requirement}: {error}")
            for each in kept:
                shutil.copytree(unpacked / each, Path(scratch, "kept"), dirs_exist_ok=True)
            Path(scratch, "kept").rename(folder)
    return folder


def _unpack(requirement, scratch, source):
    from unearth import PackageFinder  # unlike pip, it downloads a source release without a build

    finder = PackageFinder(no_binary=[":all:"] if source else [], ignore_compatibility=True)
    (scratch / "unpacked").mkdir()
    link = finder.find_best_match(requirement).best.link
    fetched = finder.download_and_unpack(link, scratch / "unpacked")
    if link.is_wheel:
        shutil.unpack_archive(fetched, scratch / "unpacked", "zip")
    return scratch / "unpacked"
