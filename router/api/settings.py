"""How the public API behaves, whatever the model."""

import re
from dataclasses import dataclass

from ...common.errors import StartupError
from .upload import MAX_BODY_BYTES


@dataclass(frozen=True)
class ApiSettings:
    api_keys: tuple[str, ...] = ()  # any one of them opens the API
    allowed_origins: tuple[str, ...] = ()
    root_path: str = ""  # the prefix under which a proxy shows the routes
    node_headers: bool = True  # whether replies name the nodes that served them
    keep_alive_seconds: float = 5.0
    max_body_bytes: int = MAX_BODY_BYTES
    upload_patience_s: float = 30.0


def parse_origins(values: list[str]) -> tuple[str, ...]:
    """Each value is an origin, several with commas between, or a JSON list, as vLLM takes."""
    listed = ",".join(value[1:-1] if value.startswith("[") else value for value in values)
    origins = [part.rstrip("/") for part in re.findall(r'[^\s,"]+', listed)]
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][\w+.-]*://[^/]+", origin):
            raise StartupError(f"--allowed-origins {origin} is not * or like https://example.com")
    return tuple(origins)
