"""`batonkv simulate`."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ..checkpoint.cache_layout import cache_layout
from ..checkpoint.config import DTYPE_BYTES
from ..checkpoint.opening import ModelSettings, open_model
from ..common.errors import StartupError
from ..protocol.groups import Groups
from ..router.settings import Disaggregation
from .groups import with_flag_groups
from .measuring import MAX_TOKENS, ReportFlags, TraceFlags
from .plan import model_sizes

if TYPE_CHECKING:
    from ..bench.simulator.fleet import Layout
    from ..bench.trace import Trace

_MAX_NODES = 4096
_MAX_FLEET_BLOCKS = 10**8


@dataclass(frozen=True)
class FleetFlags:
    nodes: Annotated[
        int | None, Option(min=1, max=_MAX_NODES, help="Nodes with both roles. Default: 8.")
    ] = None
    prefill: Annotated[int | None, Option(min=0, max=_MAX_NODES, help="Prefill nodes.")] = None
    decode: Annotated[int | None, Option(min=1, max=_MAX_NODES, help="Decode nodes.")] = None
    cache_tokens: Annotated[int, Option(min=1, help="KV room in each node.")] = 400_000
    disaggregate: Annotated[Disaggregation, Option(help="When to use a prefill node.")] = "auto"


@dataclass(frozen=True)
class ChatFlags:
    """Each is a field of `Chats`."""

    rate: Annotated[float, Option(min=1e-3, help="Without TRACE: requests a second.")] = 4.0
    prefix_tokens: Annotated[
        int, Option(min=0, max=MAX_TOKENS, help="Without TRACE: length of a system prompt.")
    ] = 2048
    prefixes: Annotated[
        int, Option(min=1, max=10**4, help="Without TRACE: different system prompts.")
    ] = 4
    prompt_tokens: Annotated[
        int, Option(min=1, max=MAX_TOKENS, help="Without TRACE: mean new tokens in a turn.")
    ] = 3000
    output_tokens: Annotated[
        int, Option(min=1, max=MAX_TOKENS, help="Without TRACE: mean length of a reply.")
    ] = 300
    turns: Annotated[
        float, Option(min=1, max=100, help="Without TRACE: mean turns in a conversation.")
    ] = 3.0
    seed: Annotated[int, Option(help="Without TRACE: for the generated one.")] = 0


@with_flag_groups
def simulate(
    path: Annotated[
        Path | None,
        Argument(metavar="[TRACE]", help="JSON lines in Mooncake's format. Default: generated."),
    ] = None,
    *,
    fleet: FleetFlags,
    profile: Annotated[Path | None, Option(help="A JSON file of step and link costs.")] = None,
    model: Annotated[
        str | None, Option(help="Keep windows and recurrent states as this model does.")
    ] = None,
    sweep: Annotated[bool, Option("--sweep", help="Try each prefill:decode split.")] = False,
    baselines: Annotated[bool, Option(help="Also try round-robin and prefix-only routing.")] = True,
    replaying: TraceFlags,
    chats: ChatFlags,
    report: ReportFlags,
) -> None:
    """Replay a trace over a simulated fleet, on the production scheduler and placement."""
    from ..bench.simulator.profile import DEFAULT_PROFILE, read_profile
    from ..bench.simulator.study import Study

    if report.plot and not sweep:
        raise StartupError("--plot draws a sweep, so it needs --sweep")
    report.check_plot()
    costs = read_profile(profile) if profile else DEFAULT_PROFILE
    trace = _trace(path, replaying, chats)
    layout = replace(_layout(fleet, trace.block_size), groups=_groups(model, trace.block_size))
    study = Study(trace, layout, costs, report.targets)
    replays = (
        study.over_splits if sweep else study.against_baselines if baselines else study.alone
    )()
    if report.json:
        print(json.dumps(study.as_json(replays)))
    else:
        study.show(replays)
    if report.plot:
        from ..bench.plots import plot_latency

        title = f"Simulated: {trace.name}. Profile: {costs.source}"
        points = [(result.split, result.latency) for result in replays]
        plot_latency(report.plot, title, "Prefill:decode nodes", points, report.targets)


def _trace(path: Path | None, flags: TraceFlags, chats: ChatFlags) -> "Trace":
    from ..bench.trace import Chats, generate_trace, read_trace

    if path is None:
        shape = Chats(requests=flags.requests or 2000, **asdict(chats))
        return generate_trace(shape, flags.block_size or 512).faster(flags.speed)
    if chats != ChatFlags():
        raise StartupError("flags marked 'Without TRACE' cannot change a trace; try --speed")
    return read_trace(path, flags.block_size).first(flags.requests).faster(flags.speed)


def _groups(model: str | None, block_size: int) -> Groups:
    if model is None:
        return ()
    checkpoint = open_model(model, ModelSettings(), "config")
    value_bytes = DTYPE_BYTES[checkpoint.resolve_dtype("auto")]
    return cache_layout(model_sizes(checkpoint).shape, block_size, value_bytes).groups


def _layout(fleet: FleetFlags, block_size: int) -> "Layout":
    from ..bench.simulator.fleet import Layout

    split = fleet.prefill is not None, fleet.decode is not None
    if any(split) and (fleet.nodes or not fleet.decode):
        raise StartupError("give either --nodes N, or --prefill N with --decode N")
    prefill, decode = fleet.prefill or 0, fleet.decode or fleet.nodes or 8
    blocks = fleet.cache_tokens // block_size
    if not 0 < blocks * (prefill + decode) <= _MAX_FLEET_BLOCKS:
        raise StartupError(
            f"--cache-tokens {fleet.cache_tokens} must give each node a block of {block_size} "
            f"tokens, and the fleet at most {_MAX_FLEET_BLOCKS:,} blocks"
        )
    return Layout(prefill, decode, fleet.cache_tokens, fleet.disaggregate)
