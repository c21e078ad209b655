"""What each release promised, as `python -m support.release` wrote it down."""

import json
from pathlib import Path

RECORDS = Path(__file__).parents[2] / "release"
RELEASES = sorted(path.parent.name for path in RECORDS.glob("*/models.json"))


def read(release, part):
    return json.loads((RECORDS / release / f"{part}.json").read_text())


def write(release, part, entries):
    """One entry a line."""
    lines = (
        f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}"
        for key, value in entries.items()
    )
    (RECORDS / release).mkdir(exist_ok=True)
    (RECORDS / release / f"{part}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
