"""Tools that a vendor's own servers run, such as web search. None is run here."""

import json
import logging
from collections.abc import Collection

import msgspec

log = logging.getLogger(__name__)

_MOST_KINDS_LOGGED = 100


class HostedTools:
    """An agent offers them in every request, so the log names each kind only once."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def leave_out(self, kinds: Collection[str]) -> None:
        new = sorted({kind[:64] for kind in kinds} - self._logged)[:_MOST_KINDS_LOGGED]
        if new and len(self._logged) < _MOST_KINDS_LOGGED:
            self._logged.update(new)
            log.warning("hosted tools are not offered to the model: %s", ", ".join(new))


def record_of(kind: str, details: object) -> str:
    """Text for what such a tool did, in a history that began on the vendor's servers."""
    return (
        f"[{kind}] {json.dumps(_readable(msgspec.to_builtins(details)), ensure_ascii=False)}"
        if details
        else f"[{kind}]"
    )


def _readable(value: object) -> object:
    if isinstance(value, list):
        return list(map(_readable, value))
    if not isinstance(value, dict):
        return value
    opaque = ("encrypted_", "image_url", *(["data"] if value.get("type") == "base64" else []))
    return {key: _readable(item) for key, item in value.items() if not key.startswith(opaque)}
