"""One tenant, as the operator describes it."""

from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from ...protocol.generation import Request

_NAME = r"\A[A-Za-z0-9][A-Za-z0-9_.@-]*\Z"
_KEY = r"\A[!-~]+\Z"  # what a header carries unchanged
PATTERNS_IN_WORDS = {
    _NAME: "an ASCII letter or digit, then more of them or any of _.@-",
    _KEY: "printable ASCII with no space",
}
Name = Annotated[str, Meta(pattern=_NAME, max_length=63)]
Key = Annotated[str, Meta(pattern=_KEY)]
_MOST_URGENT = -(2**63)


class Tenant(Struct, frozen=True, forbid_unknown_fields=True):
    name: Name
    keys: tuple[Key, ...]
    weight: Annotated[float, Meta(ge=0.001, le=1e6)] = 1.0
    min_priority: Annotated[int, Meta(ge=_MOST_URGENT, le=2**63 - 1)] = 0
    tokens_per_minute: Annotated[int, Meta(ge=1, le=10**12)] | None = None
    models: frozenset[str] | None = None
    kv_group: Name | None = None

    def __repr__(self) -> str:
        return f"Tenant({self.name!r})"  # never the keys

    def confine(self, request: Request) -> Request:
        # A name has no colon, so no salt that a client chooses leads into another group.
        salt = f"tenant:{self.kv_group or self.name}:{request.cache_salt}"
        return replace(request, priority=max(request.priority, self.min_priority), cache_salt=salt)

    def may_use(self, model: str) -> bool:
        return self.models is None or model in self.models


# Whoever shows `--api-key`. No tenant in a file can have this name.
OPERATOR = Tenant("(api-key)", (), min_priority=_MOST_URGENT)
