"""The rows that a batch's samples have in the dataset's long tables, such as its labels.

A write to one row of a million cannot be found by looking at the table, only by looking at the
rows that are read.
"""

import bisect
import itertools
import zlib
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, DataLoader, Subset

from autotune.loaders.contents import SPOTS, is_plain
from autotune.loaders.describe import length_of
from autotune.loaders.index_plan import Entry
from autotune.loaders.reachable import attributes_of, container_base

MAX_TABLES = 8
MAX_WHOLE_ROWS, MAX_WHOLE_BYTES = 2**20, 2**25


class SampleRows:
    def __init__(self, loader: DataLoader, tables: dict[str, Any] | None = None) -> None:
        self._dataset, self._is_batched = loader.dataset, loader.batch_sampler is not None
        self._lengths: dict[int, int | None] = {}
        self.tables = dict(itertools.islice((tables or {}).items(), MAX_TABLES))

    def positions(self, entry: Entry) -> dict[int, list[int]]:
        """By the length of the dataset that they are positions in."""
        found: dict[int, list[int]] = defaultdict(list)
        with suppress(Exception):  # keys that are no positions
            self._descend(
                self._dataset, list(map(int, entry if self._is_batched else [entry])), found
            )
        return found

    def _descend(self, dataset: Any, indices: list[int], found: dict[int, list[int]]) -> None:
        if id(dataset) not in self._lengths:
            self._lengths[id(dataset)] = length_of(dataset)
        if length := self._lengths[id(dataset)]:
            found[length] += indices
        if issubclass(type(dataset), Subset):
            self._descend(dataset.dataset, [int(dataset.indices[i]) for i in indices], found)
        elif issubclass(type(dataset), ConcatDataset):
            ends, parts = dataset.cumulative_sizes, defaultdict(list)
            for index in indices:
                part = bisect.bisect_right(ends, index)
                parts[part].append(index - (ends[part - 1] if part else 0))
            for part, own in parts.items():
                self._descend(dataset.datasets[part], own, found)

    def checksums(self, entry: Entry) -> tuple[int, ...]:
        """One for each table. Equal in a fork for as long as neither side writes to those rows."""
        positions = self.positions(entry) if self.tables else {}
        return tuple(_checksum(table, positions) for table in self.tables.values())


def whole_checksums(tables: dict[str, Any]) -> dict[str, int]:
    """Of all rows, for the tables that are small enough to read in some 50 ms."""
    sums = {}
    for path, table in itertools.islice(tables.items(), MAX_TABLES):
        base = container_base(table)
        with suppress(Exception):
            if base is None and table.nbytes <= MAX_WHOLE_BYTES:
                sums[path] = zlib.crc32(table.tobytes())
            elif base and base.__len__(table) <= MAX_WHOLE_ROWS:
                rows = dict.values(table) if base is dict else list.__iter__(table)
                sums[path] = hash(tuple(map(id, rows)))
    return sums


def _checksum(table: Any, positions: dict[int, list[int]]) -> int:
    with suppress(Exception):  # positions that the table does not have
        base = container_base(table)
        if not (rows := positions.get(base.__len__(table) if base else len(table))):
            return 0
        if base is None:
            return zlib.crc32(_spots(table)[rows].tobytes())
        get = dict.get if base is dict else list.__getitem__
        return hash(tuple(map(_row, map(get, itertools.repeat(table), rows))))
    return 0


def _spots(array: np.ndarray) -> np.ndarray:
    """A view with a few values of each row."""
    if array[0].size <= SPOTS:
        return array
    each = SPOTS if array.ndim == 2 else 3
    return array[(slice(None), *(slice(None, None, -(-size // each)) for size in array.shape[1:]))]


def _row(row: Any) -> object:
    kind = type(row)
    if kind is int or is_plain(row):
        return row if row == row else None
    members: Iterable[object] = row if kind is tuple or kind is list else ()
    if not members and kind is not np.ndarray:
        members = dict.values(row) if kind is dict else attributes_of(row).values()
    first = itertools.islice(members, SPOTS)
    return id(row), *[member if type(member) is float else id(member) for member in first]
