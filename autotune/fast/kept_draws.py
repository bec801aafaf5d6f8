"""Whether a read may put something random into a cache of the dataset's own.

A cut reads ahead of its turn, and reads again if that drew a number. The second read would find
the first one's value. The samples that are tried may draw nothing, so this goes by the code.
"""

from __future__ import annotations

import re
from collections import defaultdict
from functools import _lru_cache_wrapper
from types import CodeType, FunctionType
from typing import Any

from autotune.fast.handover import named_by
from autotune.fast.pipelines import pipelines_of
from autotune.platform.bytecode import words_in
from autotune.state.probes import name_in
from autotune.state.walk import ReadWalk
from autotune.state.writes import holds_handles

_DRAWS = re.compile(
    "rand|rng|choice|shuffle|permutation|uniform|normal_?$|gauss|multinomial|bernoulli|^sample$",
    re.IGNORECASE,
)


def keeper_of_draws(dataset: object, walk: ReadWalk) -> str:
    """The name of such a function, or empty. `walk` is from after some reads."""
    held: list[tuple[str, Any]] = [
        (name_in(probe.place.path), probe.read())
        for probe in walk.probes
        if probe.kind == "reference" and probe.place.is_users
    ]
    tables = walk.containers_and_buffers
    caches = {name_in(path) for path, table in tables.items() if not holds_handles(table)}
    keepers = {code for code in walk.code.codes if words_in(code).filled & caches}
    by_name: dict[str, set[CodeType]] = defaultdict(set)
    for code in walk.code.codes:
        by_name[code.co_name].add(code)
    for name, value in held:
        function = value.__wrapped__ if type(value) is _lru_cache_wrapper else value
        if type(function) is FunctionType and function.__code__ in walk.code.codes:
            by_name[name].add(function.__code__)
            keepers.update([function.__code__] * (function is not value))
    if not keepers:
        return ""
    pipelines = {
        id(site.holder if site.name == "__call__" else vars(site.holder)[site.name])
        for site in pipelines_of(dataset)
    }
    random = {name for name, value in held if id(value) in pipelines}
    for code in sorted(keepers, key=lambda code: code.co_name):
        if any(name in random or _DRAWS.search(name) for name in _names_from(code, by_name)):
            return code.co_name
    return ""


def _names_from(first: CodeType, by_name: dict[str, set[CodeType]]) -> set[str]:
    """With those of the functions that it names."""
    names, todo = set[str](), [first]
    while todo:
        new = named_by([todo.pop()]) - names
        names |= new
        todo += [callee for name in new for callee in by_name.get(name, ())]
    return names
