"""The command's flags."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from ..bench import base_url
from ..flags import API_KEY_VARIABLE
from ..groups import with_flag_groups


@with_flag_groups
def batch(
    source: Annotated[Path, Argument(metavar="IN.jsonl", help="One request a line.")],
    target: Annotated[Path, Argument(metavar="OUT.jsonl", help="One result a line.")],
    *,
    url: Annotated[str, Option(help="The server.")] = "http://127.0.0.1:8000",
    api_key: Annotated[str | None, Option(envvar=API_KEY_VARIABLE)] = None,
    ca_file: Annotated[
        Path | None, Option(help="Trust this authority for https, in place of the system's.")
    ] = None,
    priority: Annotated[
        int,
        Option(min=-(2**63), max=2**63 - 1, help="For lines without one. Lower goes first."),
    ] = 100,
    concurrency: Annotated[int, Option(min=1, max=10_000, help="Requests at once.")] = 64,
    timeout: Annotated[float, Option(min=1e-3, help="Seconds for one request.")] = 3600.0,
    patience: Annotated[
        float, Option(min=0, help="Seconds to wait for a server that is down.")
    ] = 900.0,
    retry_failed: Annotated[
        bool, Option("--retry-failed", help="Run again the lines that failed before.")
    ] = False,
) -> None:
    """Run a file in OpenAI's batch format, or what is left of it. Exits with 1 if a line fails."""
    from .run import run_batch
    from .sender import Server

    server = Server(base_url(url), api_key, ca_file, priority, timeout, patience)
    if run_batch(source, target, server, concurrency, retry_failed).failed:
        raise Exit(1)
