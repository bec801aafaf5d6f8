"""Where a call store lives: in memory for one job, or in the folder of `--keep`."""

from __future__ import annotations

import errno
import os
import shutil
import weakref
from pathlib import Path

from autotune.fast import store_file
from autotune.fast.calls.store import KEPT_FREE, VERSION, CallStore, format_file, header_in
from autotune.machine.limits import free_memory
from autotune.platform import files
from autotune.schema.units import GIB

KEPT_NAME = "loader-autotune-{}.store"  # with the format's version
KEPT_BYTES, KEPT_SHARE = 100 * GIB, 0.5  # unless the user sets a limit: this, or of what is free
GROWTH = 4  # times its first capacity, for which a store in memory has keys

_open: weakref.WeakValueDictionary[tuple[int, str], CallStore] = weakref.WeakValueDictionary()


def private_store(capacity: int, name: str = "own") -> CallStore:
    descriptor = files.memory_file(f"{files.OWN_PREFIX}calls-{name}")
    format_file(descriptor, GROWTH * capacity)
    store = CallStore(descriptor, False, int(KEPT_FREE * free_memory()[0]))
    store.resize(capacity)
    return store


def store_of_the_job(capacity: int, job: str | None) -> CallStore:
    """One for all loaders of this process and, given the `job`'s name, all its ranks here."""
    if store := _open.get((os.getpid(), "")):
        return store
    if job is None:
        store = private_store(capacity)
    else:
        with files.named_lock(name := f"{files.OWN_PREFIX}calls-{job}"):
            if (descriptor := store_file.find(name)) is None:
                store = private_store(capacity, job)
            else:
                store = CallStore(descriptor, False, int(KEPT_FREE * free_memory()[0]))
                store.resize(capacity, is_added=True)
    _open[os.getpid(), ""] = store
    return store


def kept_store(folder: str, limit: int | None) -> CallStore:
    """Jobs of other machines may use the folder too, if its file system has locks."""
    if store := _open.get((os.getpid(), folder)):
        return store
    path = Path(folder, KEPT_NAME.format(VERSION))
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        status = os.fstat(descriptor)
        if status.st_uid != os.geteuid():
            raise PermissionError(errno.EACCES, f"{path} belongs to another user")
        room = status.st_size + shutil.disk_usage(folder).free
        capacity = limit or min(KEPT_BYTES, int(KEPT_SHARE * room))
        with files.locked(descriptor):
            if header_in(os.pread(descriptor, 4096, 0)) is None:
                os.ftruncate(descriptor, 0)
                format_file(descriptor, capacity)
        store = _open[os.getpid(), folder] = CallStore(os.dup(descriptor), is_kept=True)
    finally:
        os.close(descriptor)
    store.resize(capacity)
    return store
