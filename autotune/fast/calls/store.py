"""Arrays by key, in one file that any number of processes read and append to. Linux only.

The file is a header, a table of keys and offsets, and the entries. An entry is a checksum, a note
in JSON and the array's bytes, so nothing in it runs. Nothing is overwritten or evicted.
"""

from __future__ import annotations

import json
import math
import os
import secrets
import struct
import weakref
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from autotune.machine.limits import free_memory
from autotune.platform import files, procfs, system
from autotune.platform.signal_errors import raise_if_from_a_handler, suppress
from autotune.schema.units import MIB

MAGIC, VERSION = b"loader-autotune/store\n\0\0", 1
COUNTS = (
    "entries",
    "source_bytes",
    "hits",
    "new",
    "full",
    "too_recent",
    "damaged",
    "microseconds",  # of CPU time, that the entries' calls took
    "bytes",  # of their results
)
_HEADER = struct.Struct(f"<24s4q{len(COUNTS)}q")  # then: version, slots, capacity, end
_HEADER_BYTES = 256
_SLOT = struct.Struct("<2Q")  # half of a key, and where its entry is
_ENTRY = struct.Struct("<4Q")  # the other half, the checksum, and the bytes of the note and array
_PROBES = 16  # slots in which a key may lie
_NOTE_BYTES = 480  # at most
_HALF = 2**64
KEPT_FREE = 0.3  # of the memory that was free as the store was made
LOOK_EVERY = 32 * MIB  # written, at the memory that is free


class Header(NamedTuple):
    version: int
    slots: int
    capacity: int
    end: int
    counts: dict[str, int]


def header_in(content: bytes) -> Header | None:
    """None for what is no store, or a damaged one."""
    if len(content) < _HEADER.size:
        return None
    magic, version, slots, capacity, end, *counts = _HEADER.unpack_from(content)
    is_sound = magic == MAGIC and 0 < slots <= 2**24 and _start(slots) <= end < 2**60
    return (
        Header(version, slots, capacity, end, dict(zip(COUNTS, counts, strict=True)))
        if is_sound
        else None
    )


def _start(slots: int) -> int:
    return _HEADER_BYTES + _SLOT.size * (slots + _PROBES)


def format_file(descriptor: int, capacity: int) -> None:
    slots = min(2**22, max(2**14, capacity // 2**14))
    os.ftruncate(descriptor, _start(slots))
    os.pwrite(
        descriptor,
        _HEADER.pack(MAGIC, VERSION, slots, capacity, _start(slots), *[0] * len(COUNTS)),
        0,
    )


class CallStore:
    """Takes the descriptor over. A store that `is_kept` outlives the job, and anything may happen
    to its file: it is never mapped, and checks its sums."""

    def __init__(self, descriptor: int, is_kept: bool, least_free: int = 0, run: int = 0) -> None:
        self.run = run or (secrets.randbits(32) if is_kept else 1)  # the same in its workers
        self._descriptor, self.is_kept, self._least_free = descriptor, is_kept, least_free
        weakref.finalize(self, files.close_in, os.getpid(), descriptor)
        self._slots, self._mapped = self.header().slots, [memoryview(b"")]  # the largest last
        self.counts: Counter[str] = Counter()  # of this process, until `save_counts`
        self.is_full = False  # as far as this process knows
        self._room = self._capacity = 0  # that this process has given it, and last saw in all

    def __reduce__(self) -> tuple[object, ...]:
        """For a worker that is spawned."""
        return _reopen, (os.getpid(), self._descriptor, self.is_kept, self._least_free, self.run)

    def _read(self, length: int, offset: int) -> bytes:
        content = os.pread(self._descriptor, length, offset)
        procfs.leave_out(len(content))  # or the read would seem to use a file that nobody knows
        return content

    def header(self) -> Header:
        if (header := header_in(self._read(_HEADER.size, 0))) is None:
            raise OSError(0, "its header is damaged")
        return header

    def _save(self, header: Header) -> None:
        os.pwrite(self._descriptor, _HEADER.pack(MAGIC, *header[:4], *header.counts.values()), 0)

    def resize(self, capacity: int, is_added: bool = False) -> None:
        with files.locked(self._descriptor):
            header, self._room = self.header(), capacity + self._room * is_added
            self._save(header := header._replace(capacity=capacity + header.capacity * is_added))
            if not self.is_kept and header.capacity > os.fstat(self._descriptor).st_size:
                os.ftruncate(self._descriptor, header.capacity)

    def grow_to(self, room: int) -> None:
        """Beside what other ranks have added."""
        if room > self._room:
            self.resize(room - self._room, is_added=True)

    def _find(self, key: int) -> tuple[int, int]:
        """Where its slot is, or an empty one, or 0; and where its entry is, or 0."""
        mark, first = key % _HALF, _HEADER_BYTES + _SLOT.size * (key % self._slots)
        window = self._read(_SLOT.size * _PROBES, first)
        for number, (own, offset) in enumerate(_SLOT.iter_unpack(window)):
            if own == mark or not offset:
                return first + number * _SLOT.size, offset
        return 0, 0

    def get(self, key: int) -> tuple[np.ndarray, Any] | None:
        """An array, which is the store's own if it is read-only, and the note put with it."""
        try:
            if not (offset := self._find(key)[1]):
                return None
            start = self._read(_ENTRY.size + _NOTE_BYTES, offset)
            rest, checksum, note_bytes, length = _ENTRY.unpack_from(start)
            text = start[_ENTRY.size :][:note_bytes]
            kind, shape, note = json.loads(text)
            if rest == key // _HALF and np.dtype(kind).kind in "biufc":
                array = self._array(shape, kind, length, offset + _ENTRY.size + note_bytes)
                if checksum == self._sum(text, array):
                    return array, note
        except (OSError, ValueError, TypeError, OverflowError, MemoryError, struct.error):
            raise_if_from_a_handler()
        self.counts["damaged"] += 1
        return None

    def _array(self, shape: list[int], kind: str, length: int, offset: int) -> np.ndarray:
        if length != math.prod(shape) * np.dtype(kind).itemsize:
            raise ValueError
        end = offset + length
        if end > len(self._mapped[-1]) and not (self.is_kept or system.limits_addresses()):
            with suppress(OSError):
                self._mapped.append(files.map_to_read(self._descriptor))
        if end <= len(mapped := self._mapped[-1]):
            return np.ndarray(shape, kind, mapped[offset:end])
        array = np.empty(shape, kind)
        content = array.reshape(-1).view(np.uint8).data
        procfs.leave_out(read := os.preadv(self._descriptor, [content], offset))
        if read != length:
            raise ValueError
        return array

    def _sum(self, text: bytes, array: np.ndarray) -> int:
        return xxh3_64_intdigest(array, xxh3_64_intdigest(text)) if self.is_kept else 0  # type: ignore[arg-type]

    def put(self, key: int, array: np.ndarray, note: object, source_bytes: int) -> bool:
        """`array` is contiguous. False if it does not fit."""
        text = json.dumps([array.dtype.str, array.shape, note]).encode()
        start = _ENTRY.pack(key // _HALF, self._sum(text, array), len(text), array.nbytes) + text
        try:
            if len(text) > _NOTE_BYTES or not (offset := self._reserve(len(start) + array.nbytes)):
                raise OSError
            pieces = [start, array.reshape(-1).view(np.uint8)]
            files.write_at(self._descriptor, pieces, offset, not self.is_kept)
            with files.locked(self._descriptor):  # only now can anybody find it
                if slot := self._find(key)[0]:
                    os.pwrite(self._descriptor, _SLOT.pack(key % _HALF, offset), slot)
        except OSError:
            raise_if_from_a_handler()
            self.is_full = len(text) <= _NOTE_BYTES
            self.counts["full"] += 1
            return False
        self.counts.update(new=1, entries=1, source_bytes=source_bytes, bytes=array.nbytes)
        return True

    def _reserve(self, length: int) -> int:
        with files.locked(self._descriptor):
            header = self.header()
            end = header.end + length
            if self._least_free and end // LOOK_EVERY > header.end // LOOK_EVERY:
                if free_memory()[0] < self._least_free:
                    self._save(header := header._replace(capacity=header.end))
            self._capacity = header.capacity
            if end > header.capacity:
                return 0
            self._save(header._replace(end=end))
            return header.end

    def save_counts(self, tally: CallStore | None = None) -> None:
        """`tally` is a store with no room, which counts for one of this one's users."""
        counts, self.counts = self.counts, Counter()
        if not counts:
            return
        if tally:
            tally.counts = counts
            tally.save_counts()
        with suppress(OSError), files.locked(self._descriptor):
            header = self.header()
            self.is_full &= header.capacity <= self._capacity
            totals = {name: min(2**62, old + counts[name]) for name, old in header.counts.items()}
            self._save(header._replace(counts=totals))


def _reopen(pid: int, descriptor: int, *arguments: Any) -> CallStore | None:
    try:
        return CallStore(files.open_held_by(pid, descriptor), *arguments)
    except OSError:
        raise_if_from_a_handler()
        return None


def lookups(counts: dict[str, int]) -> int:
    return sum(counts[name] for name in ("hits", "new", "full", "too_recent"))
