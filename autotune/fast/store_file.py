"""The file of a sample store. It has no name, so it goes with the last process that holds it."""

from __future__ import annotations

import errno
import os
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

PATIENCE = 2.0  # seconds, for another rank that is making the file


def create(name: str, folder: str | None) -> int:
    if folder is None:
        descriptor = os.memfd_create(name)
        os.fchmod(descriptor, 0o600)
        return descriptor
    descriptor, path = tempfile.mkstemp(prefix=name, dir=folder)
    os.unlink(path)
    return descriptor


def open_held_by(link: str) -> int:
    """From /proc. Samples are unpickled, so no other user's file will do."""
    descriptor = os.open(link, os.O_RDWR)
    if os.fstat(descriptor).st_uid != os.geteuid():
        os.close(descriptor)
        raise PermissionError(errno.EACCES, "it belongs to another user")
    return descriptor


def find(name: str) -> int | None:
    """Among the files that this user's other processes have open."""
    for pid in psutil.pids():
        with suppress(OSError):
            if pid != os.getpid() and os.stat(f"/proc/{pid}").st_uid == os.geteuid():
                for link in Path(f"/proc/{pid}/fd").iterdir():
                    with suppress(OSError):
                        if name in os.readlink(link):
                            return open_held_by(str(link))
    return None


@contextmanager
def one_rank_at_a_time(name: str) -> Iterator[None]:
    """A bound address is a lock that no kill leaves behind. It accepts no connection."""
    deadline = time.monotonic() + PATIENCE
    with socket.socket(socket.AF_UNIX) as lock:
        while time.monotonic() < deadline:
            with suppress(OSError):
                lock.bind(f"\0{name}")
                break
            time.sleep(0.005)
        yield


def is_in_memory(folder: str | None) -> bool:
    if folder is None:
        return True
    mounts = [
        m
        for m in psutil.disk_partitions(True)
        if Path(folder).resolve().is_relative_to(m.mountpoint)
    ]
    return max(mounts[::-1], key=lambda mount: len(mount.mountpoint)).fstype in ("tmpfs", "ramfs")
