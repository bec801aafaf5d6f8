"""Tables that are too large to digest for every batch, and that reads only index.

During reads a recorder takes the table's place, so it is known exactly which rows they used.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from autotune.loaders.patches import Replacement, Slot
from autotune.loaders.reachable import container_base
from autotune.platform.signal_errors import raise_if_from_a_handler, suppress
from autotune.state.values import as_array, digest

ABSENT, UNREADABLE = 0, -1  # in place of a row's digest


class Table:
    def __init__(self, value: Any, path: str, slots: list[Slot]) -> None:
        self.value, self.path, self.slots = value, path, slots
        self.number = zlib.crc32(path.encode(errors="replace"))  # the same in every process
        self._rows = as_array(value) if issubclass(type(value), torch.Tensor) else value
        self._rows = np.asarray(value) if issubclass(type(value), np.ndarray) else self._rows

    def digest_of(self, key: Any) -> int:
        """Of all that the row holds now."""
        try:
            row = self._rows[key.numpy() if type(key) is torch.Tensor else key]
        except LookupError:
            return ABSENT
        except Exception:
            raise_if_from_a_handler()
            return UNREADABLE
        with suppress(Exception):
            return digest(row)
        return UNREADABLE


def can_be_table(value: object) -> bool:
    """A subclass's own indexing may do anything."""
    return type(value) in (list, tuple, dict, np.ndarray, np.memmap, torch.Tensor)


def outline_of(table: Any) -> object:
    """What a read can learn of it without taking a row."""
    return len(table) if container_base(table) else (tuple(table.shape), table.dtype)


class RowRecorder(Replacement):
    """`note` gets the table and the key of each row, or `...` for any other use."""

    __slots__ = ("_note", "_table")

    def __init__(self, table: Table, note: Callable[[Table, object], None]) -> None:
        self.original, self._table, self._note = table.value, table, note

    def __getitem__(self, key: Any) -> object:
        self._note(self._table, key)
        return self.original[key]

    def __len__(self) -> int:
        return len(self.original)

    def __contains__(self, member: object) -> bool:
        self._note(self._table, member if type(self.original) is dict else ...)
        return member in self.original

    def get(self, key: object, default: object = None) -> object:
        self._note(self._table, key)
        return self.original.get(key, default)

    def __iter__(self) -> Any:
        self._note(self._table, ...)
        return iter(self.original)

    def __getattr__(self, name: str) -> object:
        value = getattr(self.original, name)
        if name not in ("shape", "dtype"):
            self._note(self._table, ...)
        return value
