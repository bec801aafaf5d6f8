"""The functions and modules that the user's code leads to."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Collection
from typing import Any

from autotune.loaders.patches import (
    original_of,
)
from autotune.state.probes import PROBE_SECONDS, Place, Probe


def probe_of_definitions(getters: list[Callable[[], object]]) -> Probe:
    """As a notebook that reloads a module replaces them, or a script that patches a class."""
    first, seconds = [original_of(get()) for get in getters], len(getters) * PROBE_SECONDS

    def replaced() -> list[int]:
        pairs = zip(getters, first, strict=True)
        return [id(now) for get, old in pairs if (now := original_of(get())) is not old]

    return Probe(Place("the code of the reads", False), replaced, "addresses", False, seconds)


def imported(names: Collection[str], package: str) -> list[object]:
    """The modules that a function may mean, of those that are there."""
    packages = ["", *itertools.accumulate(package.split("."), "{}.{}".format)]
    paths = {f"{outer}.{name}".strip(".") for name in names for outer in packages}
    paths |= {name.partition(".")[0] for name in names}
    return [sys.modules[path] for path in sorted(paths & sys.modules.keys())]


def function_in(member: Any) -> object:
    kind = type(member := original_of(member))
    if kind in (staticmethod, classmethod):
        return member.__func__
    return (
        member.fget
        if kind is property
        else member.func
        if kind is functools.cached_property
        else member
    )
