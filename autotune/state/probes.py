"""One look at one value that reads use, and the path by which a finding names it."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any, Literal, NamedTuple

PROBE_SECONDS = 1e-7


class Place(NamedTuple):
    path: str  # such as `dataset.transform.size`
    is_users: bool = True  # False inside a library's object, whose bookkeeping is its own affair
    depth: int = 0

    def inner(self, step: str) -> Place:
        return Place(f"{self.path}{step}".lstrip("."), self.is_users, self.depth + 1)


class Probe(NamedTuple):
    place: Place
    read: Callable[[], object]
    # A reference is compared by identity, and the others by equality.
    kind: Literal["reference", "content", "length", "addresses", "attributes"]
    is_shared: bool = False  # in memory that forked processes share
    seconds: float = PROBE_SECONDS
    source: Any = None  # the value that is digested, the namespace, or a reference's slot


def is_within(path: str, others: Collection[str]) -> bool:
    return any(
        path.startswith(other) and path[len(other) :][:1] in ("", ".", "[", "{") for other in others
    )


def outermost(paths: Iterable[str]) -> list[str]:
    kept: list[str] = []
    for path in sorted(set(paths)):
        kept += [] if is_within(path, kept[-4:]) else [path]
    return kept


def holder_of(path: str) -> str:
    """Without the subscripts at its end."""
    return re.sub(r"(\[[^]]*\])+$", "", path)


def name_in(path: str) -> str:
    """The last one."""
    return holder_of(path).rpartition(".")[2]
