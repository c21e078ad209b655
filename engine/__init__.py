"""The model and its step loop. Knows no network."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..text.pooling import PoolingParams
    from .llm import LLM
    from .offline import SamplingParams
    from .offline_adapters import LoRARequest

__all__ = ["LLM", "LoRARequest", "PoolingParams", "SamplingParams"]


def __getattr__(name: str) -> object:
    """Imported on first use, so that `engine.settings` can be read without loading torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import llm

    return getattr(llm, name)
