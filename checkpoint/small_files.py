"""The files of a model's folder that are not weights, and that a router may read."""

from pathlib import Path

from .files import TOKENIZER_FILES, VOCABULARY_FILES

_OTHERS = ["*config*.json", "*template.json", "modules.json", "*/config.json", "*/*.jinja"]


def small_files(folder: Path, *, with_code: bool) -> set[Path]:
    patterns = [*TOKENIZER_FILES, *VOCABULARY_FILES, *_OTHERS, *["*.py"] * with_code]
    return {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
