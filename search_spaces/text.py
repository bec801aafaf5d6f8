"""Reading files and values the way people write them."""

from __future__ import annotations

import difflib
import json
import math
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError

MAX_SPACE_BYTES = 2**15  # parsing TOML can take a time that grows with the square of this
MAX_SIZE_BITS = 1000
MAX_DEPTH = 16


def read_document(path: Path, parse: Callable[[str], object], max_bytes: int) -> object:
    """Parse a file in any Unicode encoding. Raises ValueError with the cause."""
    try:
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise ValueError(f"cannot be read ({error.strerror})") from None
    if len(raw) > max_bytes:
        limit = f"{max_bytes >> 20} MiB" if max_bytes >> 20 else f"{max_bytes >> 10} KiB"
        raise ValueError(f"is larger than the limit of {limit}")
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError:
        raise ValueError("is not Unicode text; save it as UTF-8") from None
    if not text.strip():
        raise ValueError("is empty")
    too_deep = ValueError(f"is nested deeper than the limit of {MAX_DEPTH} levels")
    try:
        document = parse(re.sub("\r\n?", "\n", text))
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ValueError(f"is cut short or malformed: {error}") from None
    if _deeper_than(document, MAX_DEPTH):
        raise too_deep
    return document


def _deeper_than(value: object, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    members = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_deeper_than(member, levels - 1) for member in members)


def parse_bytes(size: object) -> int:
    """Bytes from a number, "8 GB" (decimal), or "8GiB" and "8G" (binary, as SLURM reads it)."""
    if (
        isinstance(size, int) and size.bit_length() > MAX_SIZE_BITS
    ):  # it may have too many digits to print
        raise ValueError('that is more than any machine has; give a size such as "8GiB"')
    found = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d\d?)?)\s*([kmgt]?)(i?b?)", str(size).strip().lower())
    if found:
        number, prefix, unit = found.groups()
        power = "kmgt".index(prefix) + 1 if prefix else 0
        if 1 <= (count := float(number) * (1000 if unit == "b" else 1024) ** power) < math.inf:
            return int(count)
    raise ValueError(f'{size!r:.60} is not a size; give a positive number of bytes, or "8GiB"')


def parse_limit(size: object) -> int:
    """Of memory. Nothing fits in less than a mebibyte, so such a number lacks its unit."""
    if (count := parse_bytes(size)) < 2**20:
        raise ValueError(
            f'{size!r:.60} is {count:,} bytes, too few for any loader; give a unit, as in "8GiB"'
        )
    return count


def read_folder(given: object) -> object:
    """One that need not exist yet."""
    if not isinstance(given, str | os.PathLike):
        return given
    path = Path(given).expanduser()
    if file := next((one for one in (path, *path.parents) if os.path.isfile(one)), None):
        raise ValueError(f"{file} is a file; name a folder")
    return os.fspath(given)


def unknown_name(kind: str, name: object, valid: Iterable[str]) -> str:
    """The message for a name that is not among the valid ones, with the nearest that is."""
    names = list(valid)
    nearest = difflib.get_close_matches(str(name).lower(), names, n=1, cutoff=0.5)
    advice = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(names)}"
    return f"unknown {kind} {name!r}; {advice}"


def explain(error: ValidationError) -> str:
    """The first problem that pydantic found, on one line."""
    problem = error.errors()[0]
    place = ".".join(map(str, problem["loc"]))
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] not in ("value_error", "missing"):
        message += f", not {problem['input']!r:.60}"
    return f"{place}: {message}" if place else message
