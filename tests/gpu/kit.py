"""`make gpu-kit`: the wheels that a machine with torch and transformers lacks for `make gpu-check`.

That machine needs no network. It has Linux, and its Python need not be this one.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path, PurePosixPath

ROOT = Path(__file__).resolve().parents[2]
KIT = ROOT / "build" / "gpu-kit"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
LIMIT_BYTES = 60 * 2**20
_FOR_TESTS = ["hypothesis", "psutil", "pytest", "pytest-timeout", "pytest-xdist", "loguru"]
_THERE = {"torch", "transformers", "huggingface-hub", "numpy", "safetensors", "tokenizers"}
# pip takes only the tags that it is given.
_GLIBCS = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 40))]
_LIBRARY = re.compile(r"\.so(\.\d+)*$")
_LOADED_BY_NAME = re.compile(r"\.cpython-[^/]*\.so$|/libplugin_UCX\.so$|\.libs/ucx/")


def requirements():
    """Those whose own requirements are all in the kit too."""
    own = PROJECT["dependencies"]
    return [line for line in own if re.split(r"[^\w-]", line)[0] not in _THERE] + _FOR_TESTS


def cut_down_to_ucx(wheel, target):
    """NIXL's wheel, less its other backends and the libraries that only they link against."""
    with zipfile.ZipFile(wheel) as whole:
        names = [
            n for n in whole.namelist() if not n.startswith("nixl_ep") and ".scripts/" not in n
        ]
        spare = {n for n in names if _LIBRARY.search(n) and not _LOADED_BY_NAME.search(n)}
        unread = [name for name in names if _LIBRARY.search(name) and name not in spare]
        while unread:  # a library holds the file name of each that it needs
            code = whole.read(unread.pop())
            unread += (needed := [n for n in spare if _linked_as(n).encode() in code])
            spare -= set(needed)
        with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as cut:
            for name in (name for name in names if name not in spare):
                data = whole.read(name)
                if name.endswith(".dist-info/RECORD"):
                    kept = {name.encode() for name in names if name not in spare}
                    data = b"".join(r for r in data.splitlines(True) if r.split(b",")[0] in kept)
                cut.writestr(whole.getinfo(name), data)


def _linked_as(name):
    return PurePosixPath(name).name.partition(".so")[0] + ".so"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="that machine's version")
    parser.add_argument("--cuda", default="13", choices=["12", "13"], help="that of its torch")
    parser.add_argument("--machine", default="x86_64", choices=["x86_64", "aarch64"])
    wanted = parser.parse_args()

    def download(folder, *arguments):
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
        command += ["--constraint", ROOT / "constraints.txt", "--python-version", wanted.python]
        command += [f"--platform={glibc}_{wanted.machine}" for glibc in _GLIBCS]
        if subprocess.run([*command, "--dest", folder, *arguments]).returncode:
            raise SystemExit("pip could not fetch the kit")

    shutil.rmtree(KIT, ignore_errors=True)
    download(KIT, *requirements())
    # These ask for torch, and NIXL for its build for every CUDA.
    download(KIT / "alone", "--no-deps", "nixl", "compressed-tensors")
    with tempfile.TemporaryDirectory() as folder:
        download(folder, "--no-deps", f"nixl-cu{wanted.cuda}")
        (wheel,) = Path(folder).iterdir()
        cut_down_to_ucx(wheel, KIT / "alone" / wheel.name)
    (KIT / "kit.json").write_text(json.dumps(vars(wanted)))
    size = sum(path.stat().st_size for path in KIT.rglob("*.whl"))
    print(f"{KIT} holds {size / 2**20:.0f} MiB, for Python {wanted.python} and CUDA {wanted.cuda}")
    if size > LIMIT_BYTES:
        raise SystemExit(f"That is more than {LIMIT_BYTES // 2**20} MiB")


if __name__ == "__main__":
    main()
