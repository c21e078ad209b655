"""Optional libraries."""

import importlib

from ..common.errors import StartupError


def import_extra(name: str, flag: str, extra: str | None = None) -> None:
    """The extra that brings the module `name` has the same name, unless one is given."""
    try:
        importlib.import_module(name)
    except ImportError:
        message = f"{flag} needs {name}, which comes with batonkv[{extra or name}]"
        raise StartupError(message) from None
