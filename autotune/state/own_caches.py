"""Notices a read's write to a sample that the dataset caches. A worker's cache would forget it."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np
import torch

from autotune.loaders.patches import Patch, Replacement
from autotune.platform.signal_errors import suppress
from autotune.state.libraries import names_of
from autotune.state.probes import holder_of, name_in
from autotune.state.values import FEW, digest
from autotune.state.walk import ReadWalk

MOST_VALUES = 2**22  # in an array that is watched


class CachedSamples:
    """`written` are the paths that reads are known to write."""

    def __init__(self, walk: ReadWalk, written: Collection[str]) -> None:
        self._seen: dict[int, tuple[str, object, int]] = {}
        caches = {holder_of(path) for path in written}
        self.patches: list[Patch] = [
            (probe.source, partial(self._recorder, path))
            for probe in walk.probes
            if probe.kind == "reference" and probe.place.is_users
            if (path := probe.place.path) in caches and name_in(path) not in walk.code.passed_on
        ]

    def _recorder(self, path: str, held: object) -> object:
        return _Recorder(held, partial(self._note, path)) if type(held) in (dict, list) else held

    def _note(self, path: str, sample: object) -> None:
        members = sample.values() if type(sample) is dict else sample
        is_short = type(sample) in (dict, list, tuple) and len(members) <= FEW  # type: ignore[arg-type]
        for part in members if is_short else [sample]:  # type: ignore[attr-defined]
            if id(part) not in self._seen and _is_watched(part):
                with suppress(Exception):
                    self._seen[id(part)] = path, part, digest(part)

    def edited(self) -> list[str]:
        """The paths of the caches, since the last call."""
        seen, self._seen = self._seen.values(), {}
        return sorted({path for path, part, then in seen if digest(part) != then})


def _is_watched(part: Any) -> bool:
    if issubclass(type(part), np.ndarray | torch.Tensor):
        return type(part) is not np.memmap and np.prod(part.shape) <= MOST_VALUES
    is_image = "PIL.Image" in names_of(type(part))
    return is_image and not vars(part).get("tile") and part.width * part.height <= MOST_VALUES


class _Recorder(Replacement):
    __slots__ = ("_note",)

    def __init__(self, original: object, note: Callable[[object], None]) -> None:
        self.original, self._note = original, note

    def _noted(self, sample: object) -> object:
        self._note(sample)
        return sample

    def __getitem__(self, key: object) -> object:
        return self._noted(self.original[key])

    def __setitem__(self, key: object, sample: object) -> None:
        self.original[key] = self._noted(sample)

    def get(self, *arguments: object) -> object:
        return self._noted(self.original.get(*arguments))

    def setdefault(self, *arguments: object) -> object:
        return self._noted(self.original.setdefault(*arguments))

    def __contains__(self, key: object) -> bool:
        return key in self.original

    def __len__(self) -> int:
        return len(self.original)
