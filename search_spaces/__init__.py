"""Which DataLoader settings may be tried: `SearchSpace` and its presets."""

from search_spaces.space import SearchSpace

__all__ = ["SearchSpace"]
