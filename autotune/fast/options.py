"""What the user has asked of the knobs of `fast`, beside turning them on."""

from __future__ import annotations

from typing import NamedTuple

from autotune.fast.capacity import cache_folder
from search_spaces import SearchSpace
from search_spaces.knobs import READ_KNOBS


class FastOptions(NamedTuple):
    """Pickled loaders hold these by position."""

    folder: str | None = None
    most_bytes: int | None = None
    threads: bool = False  # also where reads do not wait
    static_data: bool = False
    keep_dir: str | None = None
    keep_limit: int | None = None
    knobs: frozenset[str] = frozenset(READ_KNOBS)  # that may be used
    hit_cpu: float = 0.0  # of a sample, as measured where the call cache is full already


def open_knobs(space: SearchSpace) -> frozenset[str]:
    return frozenset(knob for knob in READ_KNOBS if getattr(space, knob) not in ("keep", (False,)))


def fast_options_of(space: SearchSpace) -> FastOptions:
    """For a space that opens no knob, those of a look at what all would gain."""
    return FastOptions(
        cache_folder(space.sample_cache_dir),
        None,
        space.read_threads not in ("auto", "keep"),
        space.static_data,
        cache_folder(space.keep_dir, "keep_dir"),
        space.keep_limit,
        open_knobs(space) or frozenset(READ_KNOBS),
    )


def opens_shortcuts(space: SearchSpace) -> bool:
    return any(getattr(space, knob) != "keep" for knob in READ_KNOBS)
