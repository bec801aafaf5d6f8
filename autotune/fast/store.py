"""Records by index, in one file that any number of processes read and append to. Linux only.

The file is a header, then the offset of each index's record, then the records. Nothing is ever
overwritten or evicted. It is read through a mapping, unless addresses are limited.
"""

from __future__ import annotations

import os
import struct
import weakref
from collections.abc import Sequence
from enum import IntEnum

from autotune.fast import store_file
from autotune.machine.limits import free_memory
from autotune.platform import files, procfs, system
from autotune.platform.signal_errors import raise_if_from_a_handler, suppress
from autotune.schema.units import MIB

ALIGNMENT = 16
NEVER = 1  # in place of an offset: reading this index is not repeatable
KEPT_FREE = 0.3  # of the memory that was free as the store was made
LOOK_EVERY = 32 * MIB  # written, at the memory that is free
_ENTRY = struct.Struct("qqq8x")  # before each record: its index, its stamp and its length
_HEADER_BYTES = 128

Pieces = Sequence[bytes | memoryview]  # of a record, whose length is a multiple of the alignment


class Field(IntEnum):
    END = 0
    CAPACITY = 1
    LEAST_FREE = 2  # bytes of memory, below which it stops growing; 0 on a disk
    IS_FULL = 3
    HELD = 4
    HITS = 5
    MISSES = 6
    EPOCH = 7
    DROPPED = 8  # why, as a number that its users agree on


class SampleStore:
    def __init__(self, descriptor: int, slots: int) -> None:
        self._descriptor, self.slots = descriptor, slots
        weakref.finalize(self, files.close_in, os.getpid(), descriptor)
        self._size, start = os.fstat(descriptor).st_size, _HEADER_BYTES + 8 * slots
        self._bytes = files.map_to_read(descriptor, start if system.limits_addresses() else 0)
        self.header = self._bytes[:_HEADER_BYTES].cast("q")
        self._offsets = self._bytes[_HEADER_BYTES:start].cast("q")

    @classmethod
    def open(
        cls, key: str, slots: int, capacity: int, folder: str | None = None, ranks: int = 1
    ) -> SampleStore:
        """Ranks that give the same key get the same store, to which each adds its capacity."""
        name, start = f"autotune-samples-{key}", _aligned(_HEADER_BYTES + 8 * slots)
        if ranks == 1:
            return cls._create(name, slots, start, capacity, folder, 1)
        with files.named_lock(name):
            if (descriptor := store_file.find(name)) is None:
                return cls._create(name, slots, start, capacity, folder, ranks)
            store = cls(descriptor, slots)
        store.add(CAPACITY=capacity)
        return store

    @classmethod
    def _create(
        cls, name: str, slots: int, start: int, capacity: int, folder: str | None, ranks: int
    ) -> SampleStore:
        descriptor = store_file.create(name, folder)
        try:
            os.ftruncate(descriptor, max(start, capacity * ranks))
            os.pwrite(descriptor, bytes(start), 0)  # so that a full disk cannot refuse an offset
            store = cls(os.dup(descriptor), slots)
        finally:
            os.close(descriptor)
        least = int(KEPT_FREE * free_memory()[0]) if store_file.is_in_memory(folder) else 0
        store.add(END=start, CAPACITY=capacity, LEAST_FREE=least)
        return store

    def __reduce__(self) -> tuple[object, ...]:
        """For a worker that is spawned."""
        return _reopen, (os.getpid(), self._descriptor, self.slots)

    def get(self, index: int, stamp: int) -> memoryview | None:
        """None unless a whole record was put with this stamp."""
        offset = self._offsets[index]
        if not NEVER < offset <= self.header[Field.END] - _ENTRY.size:
            return None
        own_index, own_stamp, length = _ENTRY.unpack(self._read(offset, _ENTRY.size))
        if own_index != index or own_stamp != stamp:
            return None
        return self._read(offset + _ENTRY.size, length)

    def has_another(self, index: int, stamp: int) -> bool:
        return self._offsets[index] > NEVER and self.get(index, stamp) is None

    def _read(self, offset: int, length: int) -> memoryview:
        if offset < len(self._bytes):
            return self._bytes[offset : offset + length]
        procfs.leave_out(length)  # or the read would seem to use a file that nobody knows
        return memoryview(os.pread(self._descriptor, length, offset))

    def is_refused(self, index: int) -> bool:
        return self._offsets[index] == NEVER

    def refuse(self, index: int) -> None:
        with suppress(OSError):
            self._point(index, NEVER)

    @property
    def is_full(self) -> bool:
        return bool(self.header[Field.IS_FULL])

    def put(self, records: Sequence[tuple[int, int, Pieces]]) -> None:
        """Each is an index, a stamp and the record. What does not fit is left out."""
        lengths = [sum(map(len, pieces)) for *_, pieces in records]
        try:
            offset, count = self._reserve(lengths)
            pieces: list[bytes | memoryview] = []
            for (index, stamp, own), length in zip(records[:count], lengths, strict=False):
                pieces += (_ENTRY.pack(index, stamp, length), *own)
            files.write_at(self._descriptor, pieces, offset, bool(self.header[Field.LEAST_FREE]))
            new = 0
            for (index, *_), length in zip(records[:count], lengths, strict=False):
                new += not self._offsets[index]
                self._point(index, offset)  # only now can anybody find it
                offset += _ENTRY.size + length
            self.add(HELD=new)
        except OSError:
            raise_if_from_a_handler()
            self.add(IS_FULL=1)

    def _reserve(self, lengths: list[int]) -> tuple[int, int]:
        """Where to write, and how many of the records."""
        with files.locked(self._descriptor):
            start = end = self.header[Field.END]
            limit, count = min(self.header[Field.CAPACITY], self._size), 0
            while count < len(lengths) and end + _ENTRY.size + lengths[count] <= limit:
                end, count = end + _ENTRY.size + lengths[count], count + 1
            least = self.header[Field.LEAST_FREE]
            is_due = least and end // LOOK_EVERY > start // LOOK_EVERY
            if count < len(lengths) or (is_due and free_memory()[0] < least):
                self._set(Field.IS_FULL, 1)
            self._set(Field.END, end)
        return start, count

    def _point(self, index: int, offset: int) -> None:
        os.pwrite(self._descriptor, struct.pack("q", offset), _HEADER_BYTES + 8 * int(index))

    def add(self, **amounts: int) -> None:
        """To fields of the header."""
        with suppress(OSError), files.locked(self._descriptor):
            for name, amount in amounts.items():
                self._set(Field[name], self.header[Field[name]] + amount)

    def drop(self, why: int) -> None:
        with suppress(OSError):
            self._set(Field.DROPPED, why)

    def _set(self, field: Field, value: int) -> None:
        os.pwrite(self._descriptor, struct.pack("q", value), 8 * field)


def _aligned(count: int) -> int:
    return count + -count % ALIGNMENT


def _reopen(pid: int, descriptor: int, slots: int) -> SampleStore | None:
    try:
        return SampleStore(files.open_held_by(pid, descriptor), slots)
    except OSError:
        raise_if_from_a_handler()
        return None
