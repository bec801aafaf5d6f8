"""Which DataLoader settings may be tried: `SearchSpace` and its presets."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from search_spaces.space import SearchSpace

__all__ = ["SearchSpace"]


def __getattr__(name: str) -> object:
    """On first use, so that `autotune run` starts its program without waiting for pydantic."""
    if name not in __all__:
        raise AttributeError(f"module 'search_spaces' has no attribute {name!r}")
    return import_module("search_spaces.space").SearchSpace
