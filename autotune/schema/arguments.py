"""Durations, sizes and spaces, from the way people write them."""

from __future__ import annotations

import re

import search_spaces
from autotune.errors import TuneError
from search_spaces.text import parse_limit


def parse_seconds(duration: object, name: str) -> float:
    """Seconds from a number, "90s", "2m", "500ms" or "1h"."""
    units = {"": 1, "s": 1, "sec": 1, "ms": 0.001, "m": 60, "min": 60, "h": 3600}
    found = re.fullmatch(r"(\d*\.?\d+(?:e[-+]?\d\d?)?)\s*([a-z]*)", str(duration).strip().lower())
    if not found or found[2] not in units or float(found[1]) == 0:
        raise TuneError(f'{name}={duration!r} is not a duration; give seconds above 0, or "2m".')
    return float(found[1]) * units[found[2]]


def parse_memory_limit(limit: object) -> int | None:
    try:
        return None if limit is None else parse_limit(limit)
    except ValueError as error:
        raise TuneError(f"memory_limit: {error}.") from None


def parse_switch(value: object, name: str) -> bool:
    if type(value) is not bool:
        raise TuneError(f"{name} takes True or False, not {value!r}.")
    return value


def parse_space(space: object, static_data: object = False) -> search_spaces.SearchSpace:
    words = {"static_data": True} if parse_switch(static_data, "static_data") else {}
    try:
        return search_spaces.SearchSpace.of(space).model_copy(update=words)
    except ValueError as error:
        raise TuneError(f"Invalid search space: {error}") from None
