import ast
import graphlib
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [
    *("common", "protocol", "checkpoint", "images", "text", "cache", "scheduling", "kernels"),
    *("layers", "models", "engine", "kvtransfer", "cluster", "prefill_node", "decode_node"),
    *("node", "router", "bench", "cli"),
]
PURE_CORES = [
    *("scheduling.scheduler", "scheduling.generation", "kvtransfer.holder", "kvtransfer.receiver"),
    *("node.core", "router.placement", "router.dispatch", "router.admission"),
]


def imported_layers(path):
    depth = len(path.relative_to(ROOT).parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level == depth:
            yield (node.module or node.names[0].name).split(".")[0]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            assert not node.module.startswith("batonkv"), f"{path} must import relatively"


@pytest.mark.parametrize("layer", LAYERS)
def test_a_folder_imports_only_from_those_above_it(layer):
    allowed = set(LAYERS[: LAYERS.index(layer) + 1])
    paths = list((ROOT / layer).rglob("*.py"))
    assert paths
    for path in paths:
        assert set(imported_layers(path)) <= allowed, path


def imported_files(path):
    """Also those that only the type checker, or only one function, imports."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            source = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            places = [source, *(source / alias.name for alias in node.names)]
            yield from (file for place in places if (file := place.with_suffix(".py")).exists())


def test_no_modules_import_each_other_in_a_circle():
    paths = [path for layer in LAYERS for path in (ROOT / layer).rglob("*.py")]
    graph = {path: set(imported_files(path)) for path in paths}
    assert ROOT / "router/run.py" in graph[ROOT / "router/fleet.py"]
    graphlib.TopologicalSorter(graph).prepare()


def test_every_folder_of_source_is_packaged():
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"][
        "packages"
    ]
    folders = {path.parent for layer in LAYERS for path in (ROOT / layer).rglob("*.py")}
    assert {".".join(("batonkv", *f.relative_to(ROOT).parts)) for f in folders} <= set(packages)


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        (["cli.main", "cli.supervisor.launcher", "cli.run_router", "router.fleet"], {"torch"}),
        (["cli.run_router", "router.app"], {"batonkv.router.tracing", "opentelemetry.sdk", "grpc"}),
        (["cli.run_router", "router.app"], {"batonkv.router.stored", "redis", "PIL"}),
        (["cli.main", "cli.supervisor.launcher"], {"httpx", "numpy"}),
        (["cli.run_node"], {"torch", "fastapi"}),
        (PURE_CORES, {"torch", "asyncio", "socket"}),
    ],
)
def test_what_must_stay_light_loads_nothing_heavy(modules, unwanted):
    code = f"import sys, {', '.join(f'batonkv.{name}' for name in modules)}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", code], text=True).split()
    assert not unwanted & set(loaded)
