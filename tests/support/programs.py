"""The real programs that tests run. As a script, it brings them from conda-forge, without root."""

import asyncio
import os
import shutil
import sys
from pathlib import Path

import pytest

TOOLS = Path(__file__).resolve().parents[2] / ".tools"
PACKAGES = {  # by the program that each brings
    "redis-server": "redis-server >=7",
    "helm": "kubernetes-helm >=3.14",
    "etcd": "etcd >=3.4",
    "kube-apiserver": "kubernetes-server >=1.30",
    "prometheus": "prometheus >=2.34",
}
REAL_PACKAGES = {  # only with --real
    "npm": "nodejs >=20",
    "traefik": "traefik >=3",
    "weed": "seaweedfs >=4.18",
}


def unavailable(reason):
    """Skip the test, unless this is CI, where nothing may go untested."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def program(name):
    path = shutil.which(name, path=TOOLS / name / "bin") or shutil.which(name)
    return path or unavailable(f"{name} is not installed; `make test` fetches it from conda-forge")


async def fetch(name, package):
    import rattler

    platform = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], [package], virtual_packages=platform)
    await rattler.install(records, TOOLS / name, show_progress=sys.stderr.isatty())


async def fetch_missing(packages):
    for name, package in packages.items():
        if not (TOOLS / name / "bin" / name).exists():
            try:
                await fetch(name, package)
            except Exception as error:  # the tests that need it say so themselves
                print(f"could not fetch {package}: {error}", file=sys.stderr)


if __name__ == "__main__":
    asyncio.run(fetch_missing(PACKAGES | (REAL_PACKAGES if "--real" in sys.argv else {})))
    sys.stderr.flush()
    os._exit(0)  # rattler's threads can crash an interpreter that shuts down under them
