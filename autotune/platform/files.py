"""Files with no name, and locks on files. Linux only."""

import ctypes
import errno
import mmap
import os
import socket
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from autotune.platform import huge_pages, procfs
from autotune.platform.signal_errors import raise_if_from_a_handler, suppress

OWN_PREFIX = "autotune-"  # of a file in memory that our processes mean to share
_CLOSE_ON_EXEC = 1  # Linux's number
_PIECES = 512  # that one system call takes
_WORTH_MAPPING = 2**16  # bytes

# A file's lock is the whole process's, and ends as any descriptor of that file is closed.
_turn = threading.RLock()


def memory_file(name: str) -> int:
    """Python builds for an old libc, such as conda's, lack `os.memfd_create`."""
    create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
    descriptor = create(name.encode(), _CLOSE_ON_EXEC) if create else -1
    if descriptor < 0:
        return unnamed_file(name, "/dev/shm")
    os.fchmod(descriptor, 0o600)
    return descriptor


def unnamed_file(name: str, folder: str) -> int:
    descriptor, path = tempfile.mkstemp(prefix=name, dir=folder)
    os.unlink(path)
    return descriptor


def write_at(descriptor: int, pieces: Sequence[Any], offset: int, is_in_memory: bool) -> None:
    """Each piece is contiguous. Raises OSError where there is no room."""
    views = [memoryview(piece).cast("B") for piece in pieces]
    length = sum(map(len, views))
    if is_in_memory and (length >= _WORTH_MAPPING or huge_pages.starts_within(offset, length)):
        with suppress(OSError):
            return huge_pages.write(descriptor, views, offset)
    for first in range(0, len(views), _PIECES):
        length = sum(map(len, some := views[first : first + _PIECES]))
        if os.pwritev(descriptor, some, offset) != length:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        offset += length


def open_held_by(pid: int, descriptor: int) -> int:
    """What it holds is unpickled, so no other user's file will do."""
    own = os.open(procfs.descriptor_path(descriptor, pid), os.O_RDWR)
    if os.fstat(own).st_uid != os.geteuid():
        os.close(own)
        raise PermissionError(errno.EACCES, "it belongs to another user")
    return own


def _renew_the_turn() -> None:
    """In a fork, whose other threads are gone."""
    global _turn
    _turn = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_the_turn)


def close_in(owner: int, *descriptors: int) -> None:
    """For a finaliser. A fork may have put other files in their places."""
    for descriptor in descriptors if os.getpid() == owner else ():
        with _turn:
            os.close(descriptor)


def map_to_read(descriptor: int, length: int = 0) -> memoryview:
    """Keep it for as long as the file is locked now and then: it has a descriptor of its own."""
    with _turn:
        return memoryview(mmap.mmap(descriptor, length, prot=mmap.PROT_READ))


@contextmanager
def locked(descriptor: int) -> Iterator[None]:
    """Against the other threads and processes of this machine. The kernel frees it if its holder
    is killed."""
    with _turn:
        try:
            os.lockf(descriptor, os.F_LOCK, 0)
        except OSError:  # Lustre and others have no locks unless they are mounted with them
            raise_if_from_a_handler()
            status = os.fstat(descriptor)
            with named_lock(f"{OWN_PREFIX}{status.st_dev}-{status.st_ino}"):
                yield
            return
        try:
            yield
        finally:
            os.lockf(descriptor, os.F_ULOCK, 0)


@contextmanager
def named_lock(name: str, patience: float = 5.0) -> Iterator[None]:
    """A bound address is a lock that no kill leaves behind. It accepts no connection."""
    deadline = time.monotonic() + patience
    with socket.socket(socket.AF_UNIX) as lock:
        while not lock.getsockname():
            with suppress(OSError):
                lock.bind(f"\0{name}")
                break
            if time.monotonic() > deadline:
                raise TimeoutError(errno.ETIMEDOUT, "another process holds its lock")
            time.sleep(0.001)
        yield
