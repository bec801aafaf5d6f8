"""Notices what a worker's copy of the dataset's own cache would forget: a read's write to a cached
sample, and a random draw that went into one."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from autotune.loaders.batches import leaves
from autotune.loaders.patches import Call, Patch, Replacement
from autotune.platform.signal_errors import suppress
from autotune.state.libraries import names_of
from autotune.state.probes import holder_of, name_in
from autotune.state.values import digest
from autotune.state.walk import ReadWalk

MOST_VALUES = 2**22  # in an array that is watched
MOST_MEMBERS, MOST_PARTS, LEVELS = 4096, 32, 4


class _Seen(NamedTuple):
    path: str  # of its cache
    sample: object
    digests: dict[str, int]


class CachedSamples:
    """`written` are the paths that reads are known to write. `states` gives the generators'."""

    def __init__(
        self, walk: ReadWalk, written: Collection[str], states: Callable[[], object]
    ) -> None:
        self._states = states
        self.with_draws: set[str] = set()  # the paths of caches
        self._seen: dict[int, _Seen] = {}
        self._last: dict[int, _Seen] = {}  # as the last batch left them, which spares a digest
        self._added: set[tuple[str, str]] = set()  # caches, and parts that reads add to samples
        caches = {holder_of(path) for path in written}
        self.patches: list[Patch] = [
            (probe.source, partial(self._recorder, path))
            for probe in walk.probes
            if probe.kind == "reference" and probe.place.is_users
            if (path := probe.place.path) in caches and name_in(path) not in walk.code.passed_on
        ]
        self.patches += [
            (
                probe.source,
                partial(Call, instead=partial(self._noting_the_result, probe.place.path)),
            )
            for probe in walk.probes
            if probe.kind == "reference" and probe.place.is_users
            if type(probe.read()) is functools._lru_cache_wrapper
        ]

    def _noting_the_result(
        self, path: str, function: Callable[..., object], /, *given: object, **named: object
    ) -> object:
        before = self._states()
        self._note(path, result := function(*given, **named), before)
        return result

    def _recorder(self, path: str, held: object) -> object:
        is_plain = type(held) in (dict, list)
        return _Recorder(held, partial(self._note, path), self._states) if is_plain else held

    def _note(self, path: str, sample: object, states_before_it: object = None) -> None:
        if states_before_it and states_before_it != self._states():
            self.with_draws.add(path)
        if id(sample) not in self._seen:
            known = self._last.get(id(sample))
            self._seen[id(sample)] = known or _Seen(path, sample, _digests_of(sample))

    def edited(self, read_again: Callable[[], object]) -> list[str]:
        """The paths of the caches, since the last call. A part that is added is no edit, unless
        the same reads change it again, as a count would."""
        seen, self._seen, edited, known = self._seen, {}, set[str](), len(self._added)
        self._last = {
            key: one._replace(digests=_digests_of(one.sample, 2 * MOST_PARTS))
            for key, one in seen.items()
        }
        for key, (path, _, then) in seen.items():
            now = self._last[key].digests
            edited.update([] if then.items() <= now.items() else [path])
            self._added.update((path, part) for part in now.keys() - then.keys())
        if edited or len(self._added) == known:
            return sorted(edited)
        read_again()
        return self.edited(lambda: None)


def _digests_of(sample: object, most: int = MOST_PARTS) -> dict[str, int]:
    found: dict[str, int] = {}
    for path, part in itertools.islice(leaves(sample, LEVELS), most):
        with suppress(Exception):
            found |= {path: digest(part)} if _is_watched(part) else {}
    return found


def _is_watched(part: Any) -> bool:
    if issubclass(type(part), np.ndarray | torch.Tensor):
        return type(part) is not np.memmap and math.prod(part.shape) <= MOST_VALUES
    if "PIL.Image" in names_of(type(part)):
        return not vars(part).get("tile") and part.width * part.height <= MOST_VALUES
    is_short = type(part) in (list, str, bytes) and len(part) <= MOST_MEMBERS
    return is_short or type(part) in (int, float, bool)


class _Recorder(Replacement):
    __slots__ = ("_at_the_miss", "_note", "_states")

    def __init__(
        self, original: object, note: Callable[..., None], states: Callable[[], object]
    ) -> None:
        self.original, self._note, self._states = original, note, states
        self._at_the_miss: object = None

    def _missed(self) -> None:
        self._at_the_miss = self._states()

    def _noted(self, sample: object) -> object:
        if sample is None:
            self._missed()
        self._note(sample)
        return sample

    def __getitem__(self, key: object) -> object:
        try:
            return self._noted(self.original[key])
        except KeyError:
            self._missed()
            raise

    def __setitem__(self, key: object, sample: object) -> None:
        self.original[key] = sample
        self._note(sample, self._at_the_miss)
        self._at_the_miss = None

    def get(self, *arguments: object) -> object:
        return self._noted(self.original.get(*arguments))

    def setdefault(self, *arguments: object) -> object:
        return self._noted(self.original.setdefault(*arguments))

    def __contains__(self, key: object) -> bool:
        if not (is_there := key in self.original):
            self._missed()
        return is_there

    def __len__(self) -> int:
        return len(self.original)
