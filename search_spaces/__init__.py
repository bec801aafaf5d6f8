"""Which DataLoader settings may be tried: `SearchSpace` and its presets."""

from search_spaces.space import PRESETS, SearchSpace

__all__ = ["PRESETS", "SearchSpace"]
