"""The state that a cached read depends on, and whether the script has changed it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from autotune.fast.checksums import checksums
from autotune.fast.stamps import Stamps
from autotune.loaders.describe import length_of
from autotune.loaders.read_state import ReadState, is_within
from autotune.loaders.read_walk import Reach

REACH = Reach(probes=1500, width=32)


@dataclass
class DatasetAlone:
    """The collate_fn runs for every batch, so its state does not matter."""

    dataset: Any
    collate_fn: Any = None


def state_of(dataset: object) -> ReadState:
    return ReadState(DatasetAlone(dataset), with_shared=True, reach=REACH)


class DatasetState:
    """`harmless` are the paths that reads themselves write, such as a handle."""

    def __init__(self, dataset: object, harmless: Sequence[str]) -> None:
        self._dataset, self._harmless = dataset, harmless
        self._written: set[str] = set()
        self._sums: dict[str, int] = {}
        self._walk()

    def _walk(self) -> None:
        self.now = state_of(self._dataset)
        walk = self.now.walk
        self.generators = walk.generators
        self._tables = {p: t for p, t in walk.tables.items() if not is_within(p, self._harmless)}
        self.stamps = Stamps(self._dataset, self._tables)

    def changes(self) -> list[str]:
        """Since the last look. It takes some microseconds."""
        return [path for path in self.now.changes() if not is_within(path, self._harmless)]

    def rewritten_tables(self) -> list[str]:
        """Since the last call. It reads them whole."""
        walk, harmless = self.now.walk, self._harmless
        long = {p: c for p, c in walk.containers.items() if len(c) > REACH.width}
        every = {**long, **walk.foreign_tables, **walk.tables, **walk.buffers}
        tables = {p: t for p, t in every.items() if not is_within(p, harmless)}
        rows = length_of(self._dataset) or 0
        before, self._sums = self._sums, checksums(tables, walk.entered, rows)
        self._sums["the length of the dataset"] = rows
        return [path for path, total in self._sums.items() if before.get(path, total) != total]

    def reads_left_no_trace(self, side_by_side: bool = False) -> bool:
        """Call it after reads. False if skipping them would lose a write, or if they made a
        generator, whose draws nobody has watched."""
        if not (written := self.now.changes(only_users=True)):
            return True
        known = len(self.generators)
        if not self._written.issuperset(written):
            self._written.update(written)
            self._walk()
        is_harmless = not side_by_side and all(is_within(p, self._harmless) for p in written)
        return is_harmless and len(self.generators) <= known

    def values(self) -> dict[str, object]:
        """The user's numbers, texts and arrays, by path."""
        summaries = self.now.summaries(only_users=True).items()
        return {
            path: value
            for path, value in summaries
            if value is not None and not isinstance(value, type)
            if not is_within(path, self._harmless)
        }
