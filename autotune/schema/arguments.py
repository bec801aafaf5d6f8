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


def parse_space(
    space: object, static_data: object = False, keep_dir: object = None
) -> search_spaces.SearchSpace:
    more: dict[str, object] = (
        {"static_data": True} if parse_switch(static_data, "static_data") else {}
    )
    more |= {} if keep_dir is None else {"keep_dir": keep_dir}
    try:
        parsed = search_spaces.SearchSpace.of(space)
        more |= {"call_cache": True} if keep_dir or parsed.keep_dir else {}
        return search_spaces.SearchSpace.of({**dict(parsed), **more}) if more else parsed
    except ValueError as error:
        raise TuneError(f"Invalid search space: {error}") from None
