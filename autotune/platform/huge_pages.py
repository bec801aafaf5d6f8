"""Writing to a file in memory that grows. Linux only.

Getting fresh pages costs several times the copy, unless they are huge ones. And `write` holds the
file's lock meanwhile, so workers would take turns.
"""

import ctypes
import errno
import functools
import mmap
import os
import time
from collections.abc import Callable

from autotune.platform.signal_errors import raise_if_from_a_handler

HUGE = 2**21  # bytes
_FIXED, _POPULATE_WRITE, _COLLAPSE = 0x10, 23, 25  # Linux's numbers
_SLOW = 0.02  # seconds, in which the kernel has made room for one
_TRIES = 3  # in a row that were slow or failed

_bad_tries = 0


@functools.cache
def _map_at() -> Callable[..., int]:
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.restype = ctypes.c_void_p
    call.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    return call


def starts_within(offset: int, length: int) -> range:
    """Of the huge pages that a write is the first to reach."""
    return range(offset + -offset % HUGE, offset + length, HUGE)


def write(descriptor: int, views: list[memoryview], offset: int) -> None:
    """Raises OSError past the file's end, where there is no room, and before Linux 5.14."""
    length, size = sum(map(len, views)), os.fstat(descriptor).st_size
    if offset + length > size:
        raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
    first = offset - offset % HUGE
    span = -(-(offset + length - first) // HUGE) * HUGE
    with mmap.mmap(-1, span + HUGE, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE) as memory:
        # A huge page needs an address that is as round as its offset.
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        skipped = -address % HUGE
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _FIXED
        if (
            _map_at()(address + skipped, span, access, flags, descriptor, first)
            != address + skipped
        ):
            raise OSError(ctypes.get_errno(), "it cannot be mapped")
        for start in starts_within(offset, length):
            if start + HUGE <= size and _bad_tries < _TRIES:
                _make_huge(memory, skipped + start - first)
        memory.seek(start := skipped + offset - first)
        # So that a lack of room is an error, and no signal.
        before = start % mmap.PAGESIZE
        memory.madvise(_POPULATE_WRITE, start - before, before + length)
        for view in views:
            memory.write(view)


def _make_huge(memory: mmap.mmap, start: int) -> None:
    """It keeps what other workers have written there."""
    global _bad_tries
    began = time.monotonic()
    try:
        memory.madvise(_POPULATE_WRITE, start, mmap.PAGESIZE)  # a mere hole is refused
        memory.madvise(_COLLAPSE, start, HUGE)
        _bad_tries = 0 if time.monotonic() - began < _SLOW else _bad_tries + 1
    except OSError:  # before Linux 6.1, or where memory lies in pieces
        raise_if_from_a_handler()
        _bad_tries += 1
