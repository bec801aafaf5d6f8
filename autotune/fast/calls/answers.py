"""What the file of each library uses to answer a call."""

from __future__ import annotations

import io
import math
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import thread_time
from typing import Any, NamedTuple
from zipfile import ZipExtFile

import numpy as np
from xxhash import xxh3_128_intdigest

from autotune.fast.calls.store import CallStore
from autotune.platform.signal_errors import suppress
from autotune.state import file_events
from autotune.state.files import UNTRUSTED, settled_signature_of, signature_of
from autotune.state.values import is_plain

WORTH_A_HIT = 3e-5, 4e-10  # a call must take these seconds, and so many for each byte it gives
VARIANTS = 4  # of one call on one input, at most
Packed = tuple[np.ndarray, object]  # an array, and a note that JSON can hold


class Source(NamedTuple):
    """A call's input."""

    identity: object
    bytes: int
    file: str | int | None = None  # a path or a descriptor, which must be the same afterwards
    content: Any = None  # where there is no file

    def part(self, parts: int) -> Source:
        """One of so many, for the count of the files' own bytes."""
        return self._replace(bytes=self.bytes // max(1, parts))


class Lookup(NamedTuple):
    found: Packed | None
    key: int | None = None  # under which a result may be kept,
    label: object = None  # with this as the first part of its note


def content(buffer: Any) -> Source:
    """Of bytes, or of a contiguous array."""
    form = (buffer.dtype.str, buffer.shape) if isinstance(buffer, np.ndarray) else ()
    return Source((xxh3_128_intdigest(buffer), form), memoryview(buffer).nbytes, None, buffer)


def zip_member(file: Any) -> Source | None:
    """It is left at any position."""
    if type(file) is ZipExtFile:
        with suppress(Exception):  # the decoder will meet it
            file.seek(0)
            return content(file.read())
    return None


def is_simple(value: object) -> bool:
    """Whether its `repr` says all about it."""
    if type(value) in (tuple, list):
        return all(map(is_simple, value))  # type: ignore[call-overload]
    if type(value) is slice:
        return is_simple((value.start, value.stop, value.step))
    return is_plain(value) or value is ...


def is_numeric(array: object) -> bool:
    return (
        type(array) is np.ndarray
        and array.dtype.kind in "biufc"
        and array.dtype.metadata is None
        and array.flags.c_contiguous
        and array.size > 0
    )


def packed_array(array: Any) -> Packed | None:
    return (array, None) if is_numeric(array) and _comes_back_as_it_is(array) else None


def _comes_back_as_it_is(array: np.ndarray) -> bool:
    """The stride of a side of one may be any, and two types may have one name."""
    strides = tuple(array.itemsize * math.prod(array.shape[n + 1 :]) for n in range(array.ndim))
    is_named = np.dtype(array.dtype.str).type is array.dtype.type
    return array.flags.writeable and array.strides == strides and is_named


def key_of(name: str, source: Source, arguments: object) -> int:
    return xxh3_128_intdigest(ascii((name, source.identity, arguments)).encode())


def is_worth_a_hit(seconds: float, size: int) -> bool:
    return seconds > WORTH_A_HIT[0] + WORTH_A_HIT[1] * size


class Answers:
    """Of one process."""

    def __init__(self, store: CallStore) -> None:
        self.store, self.is_open = store, False  # during the reads of a batch
        self.decoded: set[object] = set()  # the shapes of what this batch has decoded
        self.looks_inside_images = False  # the user's code does, and may hand their cores to C
        self.saved_seconds = self.storing_seconds = 0.0  # spent on the calls that it has kept
        self.stored: Counter[str] = Counter()  # bytes, by the name of the call

    def file(self, file: str | os.PathLike[str] | int) -> Source | None:
        """None for one that is missing, or too new to be told from its next version."""
        if not isinstance(file, int):
            file_events.tell("read", file := os.fspath(file))  # a hit does not open it
        signature = settled_signature_of(file, waits=False)  # type: ignore[arg-type]
        if signature == UNTRUSTED:
            self.store.counts["too_recent"] += 1
            return None
        # A device's number may change as the machine starts.
        return Source(signature[:4], signature[0], file) if signature and signature[0] else None

    def opened_file(self, file: object) -> Source | None:
        """None for a reader of anything but a file's own bytes, such as an archive's member."""
        is_plain_file = type(file) is io.BufferedReader and type(file.raw) is io.FileIO
        return self.file(file.fileno()) if is_plain_file and not file.closed else None  # type: ignore[attr-defined]

    def answer(
        self,
        name: str,
        source: Source | None,
        arguments: object,
        call: Callable[[], Any],
        pack: Callable[[Any], Packed | None] = packed_array,
        unpack: Callable[[np.ndarray, Any], Any] = lambda array, note: array,
        variant: object = None,
    ) -> Any:
        """`arguments` are all else that the result depends on, the library's version too. A
        `variant` is an argument that may be drawn at random."""
        if source is None or not is_simple((arguments, variant)):
            return call()
        found, key, label = self.find(name, source, arguments, repr(variant))
        if found:
            return unpack(np.require(found[0], requirements=("A", "W", "O")), found[1])
        if key is None:
            return call()
        result, seconds = self.timed(source, call)
        if seconds is not None and (packed := pack(result)):
            array, note = packed
            if is_worth_a_hit(seconds, array.nbytes):
                size = source.bytes * (variant is None)
                self.keep(name, key, array, (label, note), seconds, size)
        return result

    def find(self, name: str, source: Source, arguments: object, variant: str) -> Lookup:
        """Each run keeps the first variant that it meets, so an edited script gains too."""
        store = self.store
        for number in range(VARIANTS):
            key = key_of(name, source, (arguments, number))
            if not (found := store.get(key)):
                return Lookup(None, key, (variant, store.run))
            (own, run), note = found[1]
            if own == variant:
                store.counts["hits"] += 1
                return Lookup((found[0], note))
            if run == store.run:
                break
        return Lookup(None)

    def timed(self, source: Source, call: Callable[[], Any]) -> tuple[Any, float | None]:
        """Runs a call that has missed. No time comes with a result that cannot be kept."""
        if self.store.is_full:
            self.store.counts["full"] += 1
            return call(), None
        with _held_open(source.file) as file:
            began = thread_time()
            result = call()
            seconds = thread_time() - began
            return result, seconds if is_unchanged(source._replace(file=file)) else None

    def keep(
        self,
        name: str,
        key: int,
        array: np.ndarray,
        note: object,
        seconds: float,
        source_bytes: int,
    ) -> bool:
        """`seconds` are what a hit will save."""
        began = thread_time()
        if is_kept := self.store.put(key, array, note, source_bytes):
            self.saved_seconds += seconds
            self.store.counts["microseconds"] += round(1e6 * seconds)
            self.storing_seconds += thread_time() - began
            self.stored[name] += array.nbytes
        return is_kept


def is_unchanged(source: Source) -> bool:
    return source.file is None or signature_of(source.file)[:4] == source.identity  # type: ignore[arg-type]


@contextmanager
def _held_open(file: str | int | None) -> Iterator[Any]:
    """A call may close its descriptor."""
    if not isinstance(file, int):
        yield file
        return
    twin = os.dup(file)
    try:
        yield twin
    finally:
        os.close(twin)
