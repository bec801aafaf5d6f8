"""Which knobs may move while a training runs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from autotune.errors import TuneError
from autotune.schema.arguments import parse_space

if TYPE_CHECKING:
    from search_spaces import SearchSpace

CHANGE_THE_TRAINING = ("batch_size", "persistent_workers", "in_order", "threads")


def opened_in(space: SearchSpace) -> list[str]:
    """The knobs that it opens, of those that would change a running training."""
    return [name for name in CHANGE_THE_TRAINING if getattr(space, name) != "keep"]


def live_space(space: object, remedy: str) -> SearchSpace:
    """Raises if it opens a knob that would change a running training."""
    parsed = parse_space(space)
    if opened := opened_in(parsed):
        raise TuneError(f"Changing {', '.join(opened)} would change a running training. {remedy}")
    return parsed
