"""Where callers of `LLM` import its errors from."""

from ..common.errors import RequestError, StartupError

__all__ = ["RequestError", "StartupError"]
