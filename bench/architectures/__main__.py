"""python -m batonkv.bench.architectures [MODEL_TYPE ...]"""

import json
import logging
import tempfile
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import transformers
import typer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ...checkpoint.checkpoint import Checkpoint
from ...common.errors import StartupError
from ...models.registry import blueprint_of
from .tiny import save_tiny_checkpoint
from .trial import Outcome, refusal, try_checkpoint


def main(
    model_types: Annotated[list[str] | None, typer.Argument(help="Default: all.")] = None,
    model_impl: Literal["auto", "transformers"] = "auto",
) -> None:
    """Print a line for each class. Exit with 1 if any is served wrongly."""
    if unknown := set(model_types or ()) - MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys():
        raise typer.BadParameter(f"transformers has no causal model of type {min(unknown)}")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.utils.logging.disable_progress_bar()
    classes = dict[str, str]()  # a few have several types
    for model_type in sorted(model_types or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, key=len):
        classes.setdefault(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type], model_type)
    verdicts = Counter[str]()
    for model_type in sorted(classes.values()):
        verdict, detail = _outcome(model_type, model_impl)
        verdicts[verdict] += 1
        print(f"{model_type:28}{verdict:9}{detail}", flush=True)
    counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
    print(f"transformers {transformers.__version__}, {len(classes)} classes: {counts}")
    raise typer.Exit(bool(verdicts["WRONG"]))


def _outcome(model_type: str, model_impl: str) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        try:
            save_tiny_checkpoint(model_type, Path(folder))
        except Exception as error:
            return _unbuilt(model_type, Path(folder), error)
        try:
            return try_checkpoint(Path(folder), model_impl)
        except Exception as error:  # it was let through start-up, and then failed
            return Outcome("WRONG", f"{type(error).__name__}: {' '.join(str(error).split())}")


def _unbuilt(model_type: str, folder: Path, error: Exception) -> Outcome:
    """With no tiny checkpoint, the class's default config may still be seen to be refused."""
    keys: dict[str, Any] = {"model_type": model_type}
    with suppress(Exception):  # a few have no defaults
        keys = transformers.CONFIG_MAPPING[model_type]().to_dict()
    keys["architectures"] = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]]
    (folder / "config.json").write_text(json.dumps(keys))
    try:
        blueprint_of(Checkpoint.open(folder))
    except StartupError as reason:
        return Outcome("refused", f"by its default config: {refusal(reason)}")
    return Outcome("unbuilt", f"{type(error).__name__}: {' '.join(str(error).split())}")


if __name__ == "__main__":
    typer.run(main)
