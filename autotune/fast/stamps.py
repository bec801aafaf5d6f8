"""A number for each index, which changes with its row in the dataset's tables, such as its label.

Equal content gives equal stamps in any process, so ranks can share a store.
"""

from __future__ import annotations

import bisect
import itertools
import zlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from autotune.loaders.contents import SPOTS, as_array, is_plain, is_shared, summary_of
from autotune.loaders.describe import length_of
from autotune.loaders.reachable import attributes_of, container_base

MAX_TABLES = 8
ENDS = 256  # characters at each end of a text
_WEIGHTS = np.random.default_rng(0).integers(1, 2**31, 32 * SPOTS)


class Stamps:
    def __init__(self, dataset: object, tables: dict[str, Any]) -> None:
        self._dataset, self._length = dataset, length_of(dataset)
        self._tables: list[tuple[int, Any]] = []
        for table in itertools.islice(tables.values(), MAX_TABLES):
            with suppress(Exception):  # one that cannot be viewed as rows
                if base := container_base(table):
                    self._tables.append((base.__len__(table), table))
                elif (rows := _first_values(table)) is not None:
                    self._tables.append((len(rows), rows))

    def of(self, indices: Sequence[int]) -> list[int]:
        stamps = [0] * len(indices)
        if not self._tables:
            return stamps
        for length, (places, rows) in self._rows(indices).items():
            for table in (table for own, table in self._tables if own == length):
                for place, stamp in zip(places, _stamps(table, rows), strict=True):
                    stamps[place] = (31 * stamps[place] + stamp) % 2**62
        return stamps

    def _rows(
        self, indices: Sequence[int]
    ) -> dict[int | None, tuple[Sequence[int], Sequence[int]]]:
        """By the length of the dataset that they are in: places in `indices`, and their rows."""
        if not isinstance(self._dataset, Subset | ConcatDataset):
            return {self._length: (range(len(indices)), indices)}
        found: dict[int | None, Any] = {}
        for place, index in enumerate(indices):
            dataset: Any = self._dataset
            while isinstance(dataset, Subset | ConcatDataset):
                if isinstance(dataset, Subset):
                    dataset, index = dataset.dataset, int(dataset.indices[index])
                else:
                    part = bisect.bisect_right(dataset.cumulative_sizes, index)
                    index -= dataset.cumulative_sizes[part - 1] if part else 0
                    dataset = dataset.datasets[part]
            places, rows = found.setdefault(length_of(dataset), ([], []))
            places.append(place)
            rows.append(index)
        return found


def _first_values(table: Any) -> np.ndarray | None:
    """A view. None where looking at a row would read it from a disk."""
    array = as_array(table) if isinstance(table, torch.Tensor) else table
    if is_shared(table) and array[0].size > SPOTS and not isinstance(table, torch.Tensor):
        return None
    while array.ndim > 2:
        array = array[:, array.shape[1] // 2]
    return array[:, :SPOTS] if array.ndim == 2 else array[:, None]


def _stamps(table: Any, rows: Sequence[int]) -> list[int]:
    if type(table) is np.ndarray and not table.dtype.hasobject:
        some = np.ascontiguousarray(table[rows]).view(np.uint8)[:, : len(_WEIGHTS)]
        return (some @ _WEIGHTS[: some.shape[1]]).tolist()
    base = container_base(table)
    get = dict.get if base is dict else (base or np.ndarray).__getitem__
    return [stamp_of(get(table, row)) for row in rows]


def stamp_of(value: object) -> int:
    return zlib.crc32(repr(_glance(value, 3)).encode(errors="replace"))


def _glance(value: Any, depth: int) -> object:
    kind = type(value)
    if kind in (str, bytes) and len(value) > 2 * ENDS:
        return len(value), value[:ENDS], value[-ENDS:]
    if is_plain(value):
        return value
    if depth and kind is np.ndarray and value.dtype.hasobject:
        return _glance(list(value.flat[:SPOTS]), depth)
    if not depth or issubclass(kind, np.ndarray | torch.Tensor):
        return summary_of(value, 0)
    base = container_base(value)
    if base in (list, tuple):
        members = base.__iter__(value)
    else:
        members = dict.values(value if base is dict else attributes_of(value))
    return [_glance(member, depth - 1) for member in itertools.islice(members, 2 * SPOTS)]
