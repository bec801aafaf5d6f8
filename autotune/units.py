"""Sizes and durations, to and from the way people write them."""

from __future__ import annotations

import re

from autotune.errors import TuneError

MIB = 2**20
GIB = 2**30


def parse_seconds(duration: object, name: str) -> float:
    """Seconds from a number, "90s", "2m", "500ms" or "1h"."""
    units = {"": 1, "s": 1, "sec": 1, "ms": 0.001, "m": 60, "min": 60, "h": 3600}
    found = re.fullmatch(r"(\d*\.?\d+(?:e[-+]?\d\d?)?)\s*([a-z]*)", str(duration).strip().lower())
    if not found or found[2] not in units or float(found[1]) == 0:
        raise TuneError(f'{name}={duration!r} is not a duration; give seconds above 0, or "2m".')
    return float(found[1]) * units[found[2]]


def format_bytes(count: float) -> str:
    if count >= GIB:
        return f"{count / GIB:.1f} GiB"
    return f"{count / MIB:.0f} MiB" if count >= MIB else f"{count / 1024:.0f} KiB"


def format_seconds(seconds: float) -> str:
    for unit, size, start in (("h", 3600, 7200), ("min", 60, 120), ("s", 1, 1), ("ms", 1e-3, 1e-4)):
        if seconds >= start:
            return f"{_rounded(seconds / size)} {unit}"
    return f"{_rounded(seconds * 1e6)} us"


def format_rate(per_second: float) -> str:
    return f"{per_second:.2g}" if per_second < 1 else _rounded(per_second)


def plural(count: float, noun: str) -> str:
    return f"{count:,g} {noun}" + ("" if count == 1 else "es" if noun.endswith("ch") else "s")


def _rounded(value: float) -> str:
    return f"{value:.1f}" if value < 9.95 else f"{value:,.0f}"
