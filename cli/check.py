"""The `check` command."""

from dataclasses import replace
from importlib.util import find_spec
from typing import Annotated

from typer import Argument, Exit, Option

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.files import ModelFiles, read_json
from ..checkpoint.opening import open_model
from ..checkpoint.parallelism import Parallelism
from ..checkpoint.pooling import Pooling
from ..checkpoint.quantization import QuantizationName
from ..checkpoint.speculation import Speculation, fetch_drafter, read_speculation
from ..common.errors import StartupError
from .flags import ModelFlags, SpeculativeConfig
from .groups import with_flag_groups
from .logs import one_line
from .parallel_flags import ShapeFlags


@with_flag_groups
def check(
    model: Annotated[str, Argument(metavar="MODEL", help="A folder, bucket or hub name.")],
    *,
    shape: ShapeFlags,
    quantization: Annotated[
        QuantizationName | None,
        Option("--quantization", "-q", metavar="NAME", help="As the nodes' flag."),
    ] = None,
    speculative_config: SpeculativeConfig = None,
    source: ModelFlags,
) -> None:
    """Say whether a model will be served, and how, without its weights."""
    if not find_spec("torch"):
        raise StartupError("check needs torch, which the nodes' image has and the router's lacks")
    folder = ModelFiles(model, source.revision, source.download_dir).fetch("config.json")
    read_json(folder / "config.json")  # a model that cannot be found is an error, not an answer
    speculation = read_speculation(speculative_config)
    draft_folder = fetch_drafter(speculation, source, "config") if speculation else None
    try:
        ranks = shape.shape()
        rows = _engine_rows(open_model(model, source, "config"), ranks, quantization)
        checkpoint = replace(open_model(model, source, "tokenizer"), draft_folder=draft_folder)
        rows |= _text_rows(checkpoint) | _image_rows(checkpoint)
        if speculation and not checkpoint.pooling:
            rows |= _drafter_rows(speculation, checkpoint, ranks)
    except StartupError as reason:
        _print({"Served": "no", "Because": str(reason)})
        raise Exit(1) from None
    _print({"Served": "yes"} | rows)


def _engine_rows(
    checkpoint: Checkpoint, ranks: Parallelism, quantization: QuantizationName | None
) -> dict[str, str]:
    from ..models.registry import blueprint_of

    if checkpoint.pooling:
        return _pooling_rows(checkpoint, checkpoint.pooling, ranks)
    blueprint = blueprint_of(checkpoint, quantization=quantization)
    blueprint.check_ranks(ranks)
    stages = [str(len(layers)) for layers in ranks.stages(blueprint.uses.shape)]
    reason, dtype = blueprint.why_not_tuned, checkpoint.resolve_dtype("auto")
    weights = f"rounded to {blueprint.rounding}" if blueprint.rounding else checkpoint.quantization
    return {
        "Architecture": checkpoint.architecture,
        "Tier": f"{blueprint.tier} ({reason})" if reason else blueprint.tier,
        **({"Weights": str(weights)} if weights else {}),
        **({"Stages": f"{', '.join(stages)} layers"} if len(stages) > 1 else {}),
        "Context": f"{checkpoint.resolve_max_model_len(None):,} tokens",
        "KV a token": f"{blueprint.uses.shape.kv_bytes_per_token(dtype):,} bytes in {dtype}",
    }


def _drafter_rows(
    speculation: Speculation, checkpoint: Checkpoint, ranks: Parallelism
) -> dict[str, str]:
    from ..engine.proposers.loading import checked_drafter
    from ..models.registry import blueprint_of

    if not (drafter := checked_drafter(speculation, checkpoint, blueprint_of(checkpoint), ranks)):
        return {}
    kv_bytes = drafter.shape.kv_bytes_per_token(checkpoint.resolve_dtype("auto"))
    return {"Drafter": f"{drafter.name}; {kv_bytes:,} KV bytes a token"}


def _pooling_rows(checkpoint: Checkpoint, pooling: Pooling, ranks: Parallelism) -> dict[str, str]:
    from ..models.pooling.registry import pooling_blueprint

    (blueprint := pooling_blueprint(checkpoint)).check_ranks(ranks)
    steps = [*pooling.modes, *["dense"] * len(pooling.dense)]
    steps += [pooling.activation] * pooling.activates
    return {
        "Architecture": checkpoint.architecture,
        "Tier": blueprint.tier + f" ({blueprint.why_not_tuned})" * bool(blueprint.why_not_tuned),
        "Context": f"{pooling.usual_tokens:,} tokens",
        "Can": " and ".join(pooling.tasks),
        "Vector": f"{pooling.width:,} values ({', '.join(steps) or 'logits'})",
    }


def _text_rows(checkpoint: Checkpoint) -> dict[str, str]:
    from ..text.tokenizer import Tokenizer

    trusted = checkpoint.options.trust_remote_code
    if checkpoint.pooling:
        Tokenizer.load(checkpoint.tokenizer_folder, trust_remote_code=trusted, generates=False)
        return {}
    formats = Tokenizer.load(checkpoint.tokenizer_folder, trust_remote_code=trusted).formats
    if not formats.template:
        return {"Chat": "no template; completions work, and chats need --chat-template"}
    doubt = " (a guess: the template's own format is not known)" if formats.is_guess else ""
    return {
        "Tool calls": formats.tool_call_parser + doubt,
        "Reasoning": formats.reasoning_parser or "none",
    }


def _image_rows(checkpoint: Checkpoint) -> dict[str, str]:
    from ..images.processor import open_processor

    if not checkpoint.raw_config.get("vision_config"):
        return {}
    return {"Images": "yes" if open_processor(checkpoint) else "no; only its text is served"}


def _print(rows: dict[str, str]) -> None:
    for name, value in rows.items():
        print(f"{name:14}{one_line(value)}")
