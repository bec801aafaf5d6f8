"""The rows that a batch's samples have in the dataset's long tables, such as its labels.

A write to one row of a million cannot be found by looking at the table, only by looking at the
rows that are read.
"""

import bisect
import ctypes
import itertools
import math
import zlib
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

from autotune.loaders.contents import SPOTS
from autotune.loaders.describe import length_of
from autotune.loaders.index_plan import Entry
from autotune.loaders.reachable import attributes_of, container_base

_UNSIGNED: dict[int, Any] = {1: "B", 2: "H", 4: "I", 8: "Q"}
_POINTER = ctypes.sizeof(ctypes.c_void_p)
_ITEMS_OFFSET = list.__basicsize__ - 2 * _POINTER  # in a PyListObject
MAX_TABLES = 8
MAX_WHOLE_ROWS, MAX_WHOLE_BYTES = 2**20, 2**25


class SampleRows:
    def __init__(self, loader: DataLoader, tables: dict[str, Any] | None = None) -> None:
        self._dataset, self._is_batched = loader.dataset, loader.batch_sampler is not None
        self._lengths: dict[int, int | None] = {}
        is_wrapper = issubclass(type(self._dataset), Subset | ConcatDataset)
        self._own_length = (
            0 if is_wrapper or not self._is_batched else length_of(self._dataset) or 0
        )
        self.tables = dict(itertools.islice((tables or {}).items(), MAX_TABLES))
        self._sums = [(_length(table), _checksum_for(table)) for table in self.tables.values()]

    def positions(self, entry: Entry) -> dict[int, list[int]]:
        """By the length of the dataset that they are positions in."""
        found: dict[int, list[int]] = {}
        with suppress(Exception):  # keys that are no positions
            indices = list(map(int, entry)) if self._is_batched else [int(entry)]
            self._descend(self._dataset, indices, found)
        return found

    def _descend(self, dataset: Any, indices: list[int], found: dict[int, list[int]]) -> None:
        if id(dataset) not in self._lengths:
            self._lengths[id(dataset)] = length_of(dataset)
        if length := self._lengths[id(dataset)]:
            found[length] = found.get(length, []) + indices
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
        if not self._sums:
            return ()
        is_direct = self._own_length and type(entry) is list and entry and type(entry[0]) is int
        positions, sums = {self._own_length: entry} if is_direct else self.positions(entry), []
        for length, checksum in self._sums:
            try:
                sums.append(checksum(positions[length]) if length in positions else 0)
            except (IndexError, TypeError):  # it has shrunk, or holds rows of another kind
                sums.append(-1)
        return tuple(sums)


def whole_checksums(tables: dict[str, Any]) -> dict[str, int]:
    """Of all rows, for the tables that are small enough to read in some 50 ms."""
    sums = {}
    for path, table in itertools.islice(tables.items(), MAX_TABLES):
        base = container_base(table)
        with suppress(Exception):
            if type(table) is np.ndarray and table.nbytes <= MAX_WHOLE_BYTES:
                sums[path] = zlib.crc32(table.tobytes())
            elif base and base.__len__(table) <= MAX_WHOLE_ROWS:
                ids = map(id, dict.values(table)) if base is dict else None
                sums[path] = hash(tuple(ids) if ids else _ListAddresses(table).view.tobytes())
    return sums


def _length(table: Any) -> int:
    return (container_base(table) or type(table)).__len__(table)


def _checksum_for(table: Any) -> Callable[[list[int]], int]:
    base = container_base(table)
    if type(table) is torch.Tensor:
        some = _spots(table.detach())
        return lambda rows: zlib.crc32(some[rows].reshape(-1).view(torch.uint8).numpy().data)
    if base is None and table.ndim == 1 and table.dtype.char in "bBhHiIlLqQfd?":
        with suppress(
            TypeError, ValueError
        ):  # equal bits, as integers, and without NumPy's overhead
            view = memoryview(table).cast("B").cast(_UNSIGNED[table.itemsize])
            return lambda rows: hash(itemgetter(*rows)(view))
    if base is None:
        spots = _spots(table)
        return lambda rows: zlib.crc32(spots[rows].tobytes())
    get: Callable[[int], Any] = partial(dict.get if base is dict else list.__getitem__, table)
    first = next(iter(dict.values(table)), None) if base is dict else get(0)
    if type(first) is dict:
        return lambda rows: hash(tuple(map(id, chain(*map(dict.values, map(get, rows))))))
    if type(first) is list or attributes_of(first):
        return lambda rows: hash(tuple(map(_members, map(get, rows))))
    if base is dict:
        return lambda rows: hash(tuple(map(id, map(get, rows))))
    return _ListAddresses(table).checksum


class _ListAddresses:
    """Reads a list's own array of pointers. Taking a member would write to its reference count,
    and so copy a page that this process shares with the workers."""

    def __init__(self, table: list[object]) -> None:
        self._table, self._items = table, ctypes.c_size_t.from_address(id(table) + _ITEMS_OFFSET)
        self._place = (self._items.value, list.__len__(table))
        pointers = (ctypes.c_char * (self._place[1] * _POINTER)).from_address(self._place[0])
        self.view = memoryview(pointers).cast("B").cast("P")  # until the list is resized

    def checksum(self, rows: list[int]) -> int:
        take = itemgetter(*rows)
        is_in_place = (self._items.value, list.__len__(self._table)) == self._place
        return hash(take(self.view)) if is_in_place else -1


def _spots(array: Any) -> Any:
    """A view with a few values of each row."""
    if math.prod(array.shape[1:]) <= SPOTS:
        return array
    each = SPOTS if array.ndim == 2 else 3
    return array[(slice(None), *(slice(None, None, -(-size // each)) for size in array.shape[1:]))]


def _members(row: object) -> tuple[int, ...]:
    members = row if type(row) is list else attributes_of(row).values()
    return id(row), *map(id, itertools.islice(members, SPOTS))
