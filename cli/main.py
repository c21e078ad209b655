"""The `batonkv` command. Each subcommand imports what it needs only when it runs."""

import sys
from importlib.metadata import version
from typing import Annotated, Any
from urllib.parse import urlsplit

import typer
from typer import Argument, Option
from typer.main import get_command

from ..cluster.discovery import Discovery, StaticDiscovery
from ..common.errors import StartupError
from ..common.garbage import collect_seldom
from ..protocol.cluster import Role
from ..protocol.connection import SECRET_VARIABLE
from .batch.command import batch
from .bench import bench
from .check import check
from .compat.rewriting import rewritten
from .compat.translations import Flags
from .extras import import_extra
from .flags import (
    EngineFlags,
    ModelFlags,
    NodeCounts,
    NodeFlags,
    PortFlags,
    ProcessFlags,
    RankFlags,
    RouterFlags,
)
from .groups import with_flag_groups
from .logs import print_error
from .model_flags import for_each_model
from .plan import plan
from .simulate import simulate

Model = Annotated[
    str, Argument(metavar="MODEL", help="A folder, a bucket, or a name on the Hugging Face hub.")
]
MoreModels = Annotated[
    list[str] | None, Argument(metavar="[MODEL]...", help="More models, each with its own nodes.")
]
OwnFlags = Annotated[
    list[str] | None,
    Option("--model-flags", help="'MODEL --flag value ...': flags for one model. Repeatable."),
]
RouterFlagsOfNode = Annotated[
    str, Option(help="'--flag value ...' for the routers that learn the model from this node.")
]
Namespace = Annotated[
    str | None, Option("--kubernetes-namespace", help="Default: the namespace of this pod.")
]

_MORE_FLAGS = "--config FILE.yaml gives flags from a file. vLLM's spellings of flags work too."

app = typer.Typer(
    help="Serve a large language model from one KV cache that spans a fleet of nodes.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={
        "token_normalize_func": lambda token: token.replace("_", "-"),
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
    },
)


@app.callback(invoke_without_command=True)
def overview(
    context: typer.Context,
    show_version: Annotated[bool, Option("--version", help="Show the version.")] = False,
) -> None:
    if context.invoked_subcommand is None:
        print(f"batonkv {version('batonkv')}" if show_version else context.get_help())


@app.command(epilog=_MORE_FLAGS)
@with_flag_groups
def serve(
    model: Model,
    more_models: MoreModels = None,
    *,
    counts: NodeCounts,
    model_flags: OwnFlags = None,
    sample_chat: Annotated[
        bool, Option("--sample-chat", help="When ready, show one chat and a curl line.")
    ] = False,
    source: ModelFlags,
    process: ProcessFlags,
    engine: EngineFlags,
    node: NodeFlags,
    router: RouterFlags,
) -> None:
    """Run a router and its nodes on this machine."""
    from .supervisor.launcher import launch

    groups = counts, source, process, engine, node, router
    models = for_each_model([model, *(more_models or [])], model_flags or [], groups)
    if node.node_rank:  # the router is on the first machine
        from .run_node import run_node

        _, source, process, engine, node, _ = models[model]
        run_node("both", model, source, process, engine, node, PortFlags())
    else:
        launch(models, process, router, sample_chat=sample_chat)


def _add_node_command(name: str, role: Role, summary: str) -> None:
    @app.command(name, help=summary, epilog=_MORE_FLAGS, hidden=role == "both")
    @with_flag_groups
    def command(
        model: Model,
        source: ModelFlags,
        process: ProcessFlags,
        engine: EngineFlags,
        node: NodeFlags,
        ports: PortFlags,
        router_flags: RouterFlagsOfNode = "",
    ) -> None:
        from .run_node import run_node

        run_node(role, model, source, process, engine, node, ports, router_flags)


_add_node_command("prefill", "prefill", "Run one node that computes prompts for other nodes.")
_add_node_command("decode", "decode", "Run one node that generates tokens.")
_add_node_command("node", "both", "Run one node with both roles.")


@app.command("rank", hidden=True)
@with_flag_groups
def follow(
    model: Model,
    source: ModelFlags,
    process: ProcessFlags,
    engine: EngineFlags,
    node: NodeFlags,
    place: RankFlags,
) -> None:
    """Run one of a node's ranks. The node starts these itself."""
    from .run_node import run_follower

    run_follower(model, source, process, engine, node, place)


@app.command("router", epilog=_MORE_FLAGS)
@with_flag_groups
def route(
    model: Model,
    more_models: MoreModels = None,
    *,
    model_flags: OwnFlags = None,
    node: Annotated[list[str] | None, Option(help="A node's URL. Repeat it for each.")] = None,
    kubernetes_selector: Annotated[
        str | None, Option(help="Use the ready pods with these labels as nodes.")
    ] = None,
    namespace: Namespace = None,
    source: ModelFlags,
    process: ProcessFlags,
    router: RouterFlags,
) -> None:
    """Run one router."""
    discovery = _discovery(node, kubernetes_selector, namespace)
    from .run_router import run_router

    groups = source, process, router
    models = for_each_model([model, *(more_models or [])], model_flags or [], groups)
    run_router(models, discovery, process, router)


app.command()(batch)
app.command()(bench)
app.command()(simulate)
app.command()(plan)
app.command()(check)


@app.command(hidden=True)
def fill_secret(name: str, keys: list[str], namespace: Namespace = None) -> None:
    """Give a random value to each key that a Kubernetes Secret lacks. The chart runs this."""
    import asyncio

    import_extra("kubernetes", "fill-secret")
    from ..cluster import kubernetes

    asyncio.run(kubernetes.fill_secret(name, keys, namespace))


def _discovery(urls: list[str] | None, selector: str | None, namespace: str | None) -> Discovery:
    if bool(urls) == bool(selector):
        raise StartupError("name the nodes, with --node URL for each or with --kubernetes-selector")
    if not selector:
        return StaticDiscovery(frozenset(map(_node_url, urls or ())))
    import_extra("kubernetes", "--kubernetes-selector")
    from ..cluster.kubernetes import KubernetesDiscovery

    return KubernetesDiscovery(selector, namespace)


def _node_url(url: str) -> str:
    import httpx

    if "@" in url:
        raise StartupError(f"--node takes no password; nodes share {SECRET_VARIABLE}")
    try:
        parts = urlsplit(url)
        host = httpx.URL(url).host.encode("idna")  # as the router's connections will
        if parts.scheme == "http" and host and parts.port != 0 and parts.path in "/":
            return f"http://{parts.netloc}"
    except (ValueError, httpx.InvalidURL):
        pass
    raise StartupError(f"--node {url} must look like http://HOST:PORT")


def main() -> None:
    _run(sys.argv[1:])


def main_as_vllm(arguments: list[str]) -> None:
    """The `vllm` command of the image that stands in for vLLM's."""
    if arguments[:1] != ["serve"]:
        print_error("this `vllm` is batonkv, and has only `vllm serve`; see `batonkv --help`")
        sys.exit(2)
    _run(arguments, defaults={"host": "0.0.0.0", "as-vllm": True})


def _run(given: list[str], defaults: Flags | None = None) -> None:
    collect_seldom()
    try:
        group: Any = get_command(app)
        arguments = rewritten(given, group.commands, defaults)
        sys.exit(group(arguments, prog_name="batonkv", standalone_mode=False))
    except StartupError as error:
        message = str(error)
    except typer.Abort:
        sys.exit(130)
    except Exception as error:
        if not hasattr(error, "format_message"):  # usage errors have no public base in every Typer
            raise
        message = error.format_message()
    print_error(message)
    sys.exit(2)
