"""Judges what reads write to the state that they use: workers would write to copies of it.

A write is harmless if reading the same samples again repeats it, as with a handle that is opened
on first use, a cache, or a transform's last parameters. Counters and records are not.
"""

import itertools
import math
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from autotune.loaders.reachable import container_base
from autotune.state.libraries import names_of
from autotune.state.other_code import attributes_in_the_script, named_elsewhere
from autotune.state.probes import holder_of, is_within, name_in, outermost
from autotune.state.snapshot import FREE_SECONDS, Snapshot
from autotune.state.trace import Inputs, Tracer
from autotune.state.values import FEW, is_plain, some_members
from autotune.state.walk import Reads, ReadWalk

MOST_SECONDS = 0.05  # for one value's digest, of which a judge takes about ten
_CACHE_WORDS = ("cache", "memo")
_ABSENT = object()
Unloaded = dict[str, str]  # by path, what a value looks like before the first read


class WriteJudge:
    """Make it before the first read, and call `observe` after each group of reads."""

    def __init__(self, loader: Reads, is_at_the_start: bool = True) -> None:
        self._is_at_the_start = is_at_the_start
        self._look = lambda: Snapshot(ReadWalk(loader, in_a_fork=True), most_seconds=MOST_SECONDS)
        self.first = self.last = self._look()
        self._lengths = _lengths(self.last)
        self._values = self._first_values = self.last.summaries(only_users=True)
        self._written: Counter[str] = Counter()  # in how many groups
        self._filled: Counter[str] = Counter()  # the same, for what holds those
        self._grown: Counter[str] = Counter()
        self._repeated: set[str] = set()  # written differently by the same reads
        self._carried: set[str] = set()  # replaced, where a read may have used the old value
        self._counters: set[str] = set()  # inside libraries
        self.paths: set[str] = set()  # all that was written, inside libraries too

    def observe(self, read_again: Callable[[], object]) -> None:
        """`read_again` repeats those reads, under the same seeds."""
        self.paths.update(self.last.changes())
        once = self._look()
        values, lengths = once.summaries(only_users=True), _lengths(once)
        self._written.update(differing := _differing(self._values, values))
        self._filled.update(set(map(holder_of, differing)))
        # By name, since the old value may have been a class's default.
        known = {p.rpartition(".")[2] for p, old in self._values.items() if old is not None}
        carried = known & once.walk.code.carried
        self._carried.update(path for path in differing if path.rpartition(".")[2] in carried)
        numbers = {p: value for p, value in once.summaries().items() if type(value) in (int, float)}
        grown = [
            path
            for path in records_in(once.walk)
            if lengths[path] > self._lengths.get(path, math.inf) and path in values
        ]
        grown += _noted_in(self.last.walk, once.walk, differing)
        # What the first reads fill once is an index. Any other growth is noted twice.
        self._grown.update(grown * (1 if self._is_at_the_start else 2))
        self._is_at_the_start = False
        tracer = Tracer(once.walk, static_data=True)
        with tracer.opened(), tracer.tracing(inputs := Inputs()):
            read_again()
        self._repeated.update(inputs.written_tables())
        self.paths.update(changed := once.changes())
        self._counters.update(numbers.keys() & changed)
        self.last = self._look()
        self._values, self._lengths = self.last.summaries(only_users=True), _lengths(self.last)
        self._repeated.update(_differing(values, self._values))
        self.paths.update(self._written, self._repeated)

    @property
    def scratch(self) -> list[str]:
        """The paths that every read overwrites, and those inside libraries."""
        own = {probe.place.path for probe in self.last.walk.probes if probe.place.is_users}
        return [
            path
            for path in sorted(self.paths)
            if (self._written[path] > 1 and is_plain(self._values.get(path, _ABSENT)))
            or (path not in own and not path.endswith("cache_info()"))
        ]

    @property
    def made_a_generator(self) -> bool:
        return len(self.last.walk.generators) > len(self.first.walk.generators)

    def lasting(self, is_a_cache: bool = False, ignored: Sequence[str] = ()) -> list[str]:
        """What the program would miss if workers did the reads. The outermost paths only."""
        records = [path for path, groups in self._grown.items() if groups > 1 and not is_a_cache]
        return outermost(
            [*self._repeated, *self._carried, *(p for p in records if not is_within(p, ignored))]
        )

    @property
    def history(self) -> list[str]:
        """What may explain it, where a second read gives another sample."""
        return [*self._counters, *(path for path, groups in self._written.items() if groups > 1)]

    @property
    def only_overwrites(self) -> bool:
        """Whether reads left nothing but values that the next read replaces."""
        return all(
            groups > 1 and is_plain(self._values.get(path, _ABSENT))
            for path, groups in self._written.items()
        )

    @property
    def loaded_once(self) -> Unloaded:
        """What the first reads have set up for all others. Empty if they keep anything else."""
        kept = outermost(
            path
            for path, groups in self._written.items()
            if not (groups > 1 and is_plain(self._values.get(path, _ABSENT)))
        )
        if self.made_a_generator or any(self._filled[holder_of(path)] > 1 for path in kept):
            return {}
        return {path: repr(self._first_values.get(path)) for path in kept}

    def used_by_the_script(self, also_set_once: bool, ignored: Sequence[str] = ()) -> list[str]:
        """Attributes that reads set to a plain value, and that the running script looks at."""
        plain = {
            path: path.rpartition(".")[2]
            for path, groups in self._written.items()
            if (groups > 1 or also_set_once) and not is_within(path, ignored)
            if is_plain(value := self._values.get(path, _ABSENT)) and value != os.getpid()
        }
        named = attributes_in_the_script(self.last.walk.code.codes) if plain else set()
        return [path for path, name in plain.items() if name in named and "." in path]

    def filled_for_the_script(self, ignored: Sequence[str] = ()) -> list[str]:
        """Containers and arrays that reads write to: those that they never look into, and caches
        that other code of the user's names."""
        old, new = self.first.walk.containers_and_buffers, self.last.walk.containers_and_buffers
        filled = {
            path: new[path]
            for written, groups in self._written.items()
            if (path := holder_of(written)) in new and not is_within(path, ignored)
            if groups > 1 or new[path] is old.get(path)
        }
        code = self.last.walk.code
        only_written = code.users_names - code.looked_into
        records = [path for path in filled if name_in(path) in only_written]
        caches = {path: one for path, one in filled.items() if not holds_handles(one)}
        return records or (named_elsewhere(caches, code.codes) if caches else [])


def is_any_unloaded(walk: ReadWalk, unloaded: Unloaded) -> bool:
    now = Snapshot(walk, most_seconds=FREE_SECONDS).summaries(only_users=True) if unloaded else {}
    return any(repr(now.get(path)) == then for path, then in unloaded.items())


def _lengths(state: Snapshot) -> dict[str, int]:
    return {path: container_base(c).__len__(c) for path, c in state.walk.containers.items()}


def _differing(one: Mapping[str, object], other: Mapping[str, object]) -> list[str]:
    return [p for p in one.keys() | other.keys() if one.get(p, _ABSENT) != other.get(p, _ABSENT)]


def records_in(walk: ReadWalk) -> list[str]:
    return [path for path, one in walk.containers.items() if _is_record(path, one)]


def _noted_in(before: ReadWalk, after: ReadWalk, paths: Sequence[str]) -> list[str]:
    """Those of the paths that are long tables of small values, and were written in place."""
    old, new = before.containers_and_buffers, after.containers_and_buffers
    found = []
    for path in paths:
        table: Any = new.get(path, _ABSENT)
        if id(table) != id(old.get(path)) or _is_a_cache(path):
            continue
        if issubclass(type(table), np.ndarray | torch.Tensor):
            found += [path] * (table.ndim and len(table) > FEW >= math.prod(table.shape[1:]))
        elif container_base(table) and container_base(table).__len__(table) > FEW:
            found += [path] * all(type(m) in (int, float, bool, str) for m in some_members(table))
    return found


def _is_a_cache(path: str) -> bool:
    return any(word in path.lower() for word in _CACHE_WORDS)


def _is_record(path: str, container: Any) -> bool:
    """Whether it holds notes on samples, where a cache would hold samples or handles."""
    if _is_a_cache(path):
        return False
    if container_base(container) is not dict:
        return all(
            map(is_plain, itertools.islice(container_base(container).__iter__(container), 4))
        )
    newest = next(reversed(dict.values(container)), None)
    members = newest if type(newest) is tuple else (newest,)
    return all(is_plain(member) and type(member) is not bytes for member in members)


def holds_handles(value: object) -> bool:
    """They are of no use to the rest of the program, which only closes them."""
    kinds = set(map(type, some_members(value) if container_base(value) else [value]))
    closed = (kind for kind in kinds if "PIL.Image" not in names_of(kind))
    return np.memmap in kinds or any(hasattr(kind, "close") for kind in closed)
