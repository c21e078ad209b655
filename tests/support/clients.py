"""Other projects' API clients, each installed apart from this project's own packages."""

import os
import shutil
import subprocess
import sys

from filelock import FileLock

from .programs import TOOLS, unavailable

PATH = os.pathsep.join([str(TOOLS / "npm" / "bin"), os.environ["PATH"]])  # npm needs its node
NPM_PACKAGES = {  # by the program that each brings
    "codex": "@openai/codex@0.177.3",
    "claude": "@anthropic-ai/claude-code@2.1.358",
}
# They pin different releases of the `openai` package, so each has an environment of its own.
LIBRARIES = {
    "openai-agents": ["openai-agents==0.28.0"],
    "pydantic-ai": ["pydantic-ai-slim[openai,anthropic]==2.82.0"],
    "langchain": ["langchain==1.7.1", "langchain-openai==1.8.11", "langchain-anthropic==1.9.3"],
    "rotel": ["rotel==0.0.1a15"],  # an OpenTelemetry collector
    "litellm": ["litellm==1.114.2"],
}
ADDITIONS = {  # each with what it needs that this project lacks
    "sentence-transformers": [
        "sentence-transformers==6.3.0",
        *("scikit-learn", "scipy", "joblib", "cloudpickle", "threadpoolctl", "narwhals"),
    ],
}


def npm_program(name):
    return npm_package(NPM_PACKAGES[name]).parents[1] / ".bin" / name


def npm_package(package, *flags):
    """The folder of a package, which is given as `@SCOPE/NAME@VERSION`."""
    npm = shutil.which("npm", path=PATH) or unavailable(
        "npm is missing; `make test-real` fetches it"
    )
    name, _, version = package.rpartition("@")
    folder = TOOLS / f"{name.partition('/')[2]}-{version}"
    flags += "--no-audit", "--no-fund", f"--prefix={folder}"
    _install(folder, [npm, "install", *flags, package])
    return folder / "node_modules" / name


def python_with(library):
    requirements = LIBRARIES[library]
    folder = TOOLS / f"{library}-{requirements[0].rpartition('==')[2]}"
    python = folder / "bin" / "python"
    create = [sys.executable, "-m", "venv", "--without-pip", folder]
    pip = [sys.executable, "-m", "pip", "--python", python, "install"]
    _install(folder, create, [*pip, *requirements])
    return python


def beside_ours(library):
    """A folder for `sys.path`. The library runs on this project's own torch and transformers."""
    requirements = ADDITIONS[library]
    folder = TOOLS / f"{library}-{requirements[0].rpartition('==')[2]}"
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", f"--target={folder}"]
    _install(folder, [*pip, *requirements])
    return folder


def _install(folder, *commands):
    TOOLS.mkdir(exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if (folder / "installed").exists():
            return
        for command in commands:
            done = subprocess.run(
                command, capture_output=True, text=True, env=os.environ | {"PATH": PATH}
            )
            if done.returncode:
                unavailable(f"could not install {folder.name}: {done.stderr[-2000:]}")
        (folder / "installed").touch()
