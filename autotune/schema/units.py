"""Sizes, durations and counts, as a report writes them."""

MIB = 2**20
GIB = 2**30


def format_bytes(count: float) -> str:
    if count < 1024:
        return f"{count:.0f} B"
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
