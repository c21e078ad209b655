"""`batonkv bench`."""

import math
import secrets
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlsplit

import msgspec
from typer import Argument, Exit, Option

from ..common.errors import StartupError
from .flags import API_KEY_VARIABLE
from .groups import with_flag_groups
from .measuring import MAX_TOKENS, ReportFlags, TraceFlags

if TYPE_CHECKING:
    from ..bench.load.session import Run


@dataclass(frozen=True)
class LoadFlags:
    """One kind a command. A list is one run for each of its values."""

    preset: Annotated[
        str | None, Option(help="all, or a list of single, prefill, batch, chat and mixed.")
    ] = None
    concurrency: Annotated[
        str | None, Option(help="Conversations at once, or a list such as 1,4,16. Default: 8.")
    ] = None
    rate: Annotated[
        str | None, Option(help="Requests a second as Poisson arrivals, or a list.")
    ] = None
    trace: Annotated[Path | None, Option(help="Replay this trace in Mooncake's format.")] = None


@dataclass(frozen=True)
class ShapeFlags:
    """Each is a field of `Shape`."""

    turns: Annotated[int, Option(min=1, max=1000, help="Requests in a conversation.")] = 1
    prompt_tokens: Annotated[int, Option(min=1, max=MAX_TOKENS, help="New in each turn.")] = 256
    output_tokens: Annotated[int, Option(min=1, max=MAX_TOKENS, help="In each reply.")] = 128
    prefix_tokens: Annotated[
        int, Option(min=0, max=MAX_TOKENS, help="A shared start for each conversation.")
    ] = 0
    prefixes: Annotated[int, Option(min=1, max=10**4, help="Different shared starts.")] = 1


@with_flag_groups
def bench(
    url: Annotated[str, Argument(metavar="URL", help="The server, such as http://127.0.0.1:8000.")],
    *,
    load: LoadFlags,
    shape: ShapeFlags,
    replaying: TraceFlags,
    scale: Annotated[
        float, Option(min=1e-3, max=1000, help="Multiplies every prompt's length.")
    ] = 1.0,
    seed: Annotated[
        int | None, Option(help="Default: a new one, so that no earlier run's cache answers.")
    ] = None,
    model: Annotated[str | None, Option(help="Default: the first that the server lists.")] = None,
    api_key: Annotated[str | None, Option(envvar=API_KEY_VARIABLE)] = None,
    timeout: Annotated[float, Option(min=1e-3, help="Seconds for one request.")] = 900.0,
    ignore_eos: Annotated[
        bool, Option(help="Ask for replies of exactly their length, and fail any other.")
    ] = True,
    report: ReportFlags,
) -> None:
    """Measure any OpenAI-compatible server under load. Exits with 1 if a request fails."""
    import uvloop

    from ..bench.load.client import Server
    from ..bench.load.session import measure, show

    server = Server(base_url(url), model, api_key, timeout, ignore_eos)
    seed = secrets.randbelow(10**9) if seed is None else seed
    axis, runs = _runs(load, shape, replaying, scale, seed)
    report.check_plot()

    results = uvloop.run(measure(server, runs, report.targets))
    if report.json:
        document = {"url": server.url, "seed": seed, "targets": report.targets, "runs": results}
        print(msgspec.json.encode(document).decode())
    else:
        show(results, report.targets)
    if report.plot:
        from ..bench.plots import plot_latency

        points = [(result.load or result.workload, result.latency) for result in results]
        plot_latency(report.plot, server.url, axis, points, report.targets)
    if any(result.latency.failed for result in results):
        raise Exit(1)


def _runs(
    load: LoadFlags, lengths: ShapeFlags, replaying: TraceFlags, scale: float, seed: int
) -> tuple[str, list["Run"]]:
    """What varies from run to run, and the runs."""
    from ..bench.load.presets import PRESETS
    from ..bench.load.session import Run
    from ..bench.load.words import Words
    from ..bench.load.workloads import Shape, at_concurrency, at_rate, replay_trace
    from ..bench.trace import read_trace

    _refuse_unused(load, lengths, replaying)
    if load.trace:
        trace = read_trace(load.trace, replaying.block_size)
        trace = trace.first(replaying.requests).faster(replaying.speed)
        send = partial(replay_trace, trace=trace, seed=str(seed), scale=scale)
        return "Speed", [Run("trace", replaying.speed, len(trace.arrivals), send)]

    def words(label: object) -> Words:
        return Words(f"{seed}/{len(runs)}/{label}", scale)

    runs: list[Run] = []
    if load.preset is not None:
        for name in PRESETS if load.preset == "all" else map(str.strip, load.preset.split(",")):
            if (preset := PRESETS.get(name)) is None:
                raise StartupError(f"--preset {name!r} is not all or one of {', '.join(PRESETS)}")
            runs.append(Run(name, None, preset.requests, partial(preset.run, words=words(name))))
        return "Preset", runs

    def shape(default_conversations: float) -> Shape:
        wanted = replaying.requests / lengths.turns if replaying.requests else default_conversations
        return Shape(math.ceil(wanted), **vars(lengths))

    if load.rate is not None:
        for rate in _numbers("--rate", load.rate, float):
            work = shape(max(20 * rate / lengths.turns, 16))
            send = partial(at_rate, shape=work, words=words(rate), rate=rate, seed=seed)
            runs.append(Run(f"{rate:g}/s", rate, work.requests, send))
        return "Offered requests a second", runs
    for users in map(int, _numbers("--concurrency", load.concurrency or "8", int)):
        work = shape(4 * users)
        send = partial(at_concurrency, shape=work, words=words(users), users=users)
        runs.append(Run(f"{users} at once", users, work.requests, send))
    return "Conversations at once", runs


def _refuse_unused(load: LoadFlags, lengths: ShapeFlags, replaying: TraceFlags) -> None:
    if sum(value is not None for value in vars(load).values()) > 1:
        raise StartupError("give only one of --preset, --concurrency, --rate and --trace")
    if (load.trace or load.preset) and lengths != ShapeFlags():
        raise StartupError("a trace or a preset has its own lengths; only --scale changes them")
    if load.preset and replaying.requests:
        raise StartupError("a preset has its own number of requests")
    if not load.trace and replaying != TraceFlags(replaying.requests):
        raise StartupError("--speed and --block-size are for --trace")


def _numbers(flag: str, text: str, kind: type[float]) -> list[float]:
    with suppress(ValueError):
        values = [kind(part) for part in text.split(",")]
        if all(0 < value <= 100_000 for value in values):
            return values
    raise StartupError(f"{flag} {text} must be numbers above 0 and up to 100000, such as 1,4,16")


def base_url(url: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if "@" in parts.netloc:
            raise StartupError("the URL must not hold a password; use --api-key")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"
    raise StartupError(f"{url} must look like http://HOST:PORT")
