"""Checksums of all that a dataset's tables hold, however deep, for a look once an epoch."""

from __future__ import annotations

import pickle
import zlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from autotune.loaders import rng
from autotune.loaders.contents import as_array, is_ordinary, is_shared
from autotune.loaders.reachable import attributes_of, container_base, is_users
from autotune.schema.units import MIB

BYTES, BYTES_A_ROW = 64 * MIB, 128  # that are read of all tables together
MAPPED_BYTES = 8 * MIB  # a larger mapped array is data on a disk


class _Sum:
    def __init__(self, left: int) -> None:
        self.total, self.left = 0, left

    def write(self, content: Any) -> None:
        part = pickle.PickleBuffer(content).raw()[: self.left]
        self.total, self.left = zlib.crc32(part, self.total), self.left - len(part)
        if not self.left:
            raise EOFError


class _Summer(pickle.Pickler):
    """A pickler walks plain containers at the speed of C. What it writes is never loaded."""

    def __init__(self, total: _Sum, table: object, watched: Collection[int]) -> None:
        super().__init__(total, 5)
        self._table, self._watched, self.fast = table, watched, True

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if value is tuple:
            return NotImplemented
        if (id(value) in self._watched and value is not self._table) or rng.is_generator(value):
            return tuple, ()
        if kind is np.memmap or (kind is np.ndarray and is_shared(value)):
            return tuple, (value.tobytes() if value.nbytes <= MAPPED_BYTES else None,)
        if issubclass(kind, torch.Tensor):
            is_readable = is_ordinary(value) and value.dtype is not torch.bfloat16
            return tuple, (as_array(value) if is_readable else id(value),)
        if callable(value) and (issubclass(kind, type) or not attributes_of(value)):
            return tuple, (repr(type(value)), getattr(value, "__qualname__", None))
        if is_users(kind.__module__) and not container_base(value):
            return tuple, (attributes_of(value),)
        try:
            _, *parts = value.__reduce_ex__(5)
        except Exception:  # a handle
            return tuple, ()
        return tuple, ([list(part) if hasattr(part, "__next__") else part for part in parts],)


def checksums(tables: Mapping[str, object], watched: Collection[int], rows: int) -> dict[str, int]:
    """`watched` are the ids of objects that are looked at anyway, and may be written by reads."""
    sums, left = {}, BYTES + BYTES_A_ROW * rows
    for count, (path, table) in enumerate(tables.items()):
        share = left if count == len(tables) - 1 else max(1, left // 2)
        total = _Sum(share)
        with suppress(Exception):  # at the limit, or in a circle: what came before still counts
            _Summer(total, table, watched).dump(table)
        sums[path], left = total.total, max(2, left - share + total.left)
    return sums
