"""The file of a store. It has no name, so it goes with the last process that holds it."""

from __future__ import annotations

import os
from pathlib import Path

import psutil

from autotune.platform import files, procfs
from autotune.platform.signal_errors import suppress


def create(name: str, folder: str | None) -> int:
    return files.memory_file(name) if folder is None else files.unnamed_file(name, folder)


def find(name: str) -> int | None:
    """Among the files that this user's other processes have open."""
    for pid in filter(procfs.is_open_to_this_user, set(psutil.pids()) - {os.getpid()}):
        for descriptor in procfs.open_descriptors(pid):
            if name in procfs.target_of(descriptor, pid):
                with suppress(OSError):
                    return files.open_held_by(pid, descriptor)
    return None


def is_in_memory(folder: str | None) -> bool:
    if folder is None:
        return True
    path = Path(folder).resolve()
    mounts = [m for m in psutil.disk_partitions(True) if path.is_relative_to(m.mountpoint)]
    innermost = max(mounts[::-1], key=lambda mount: len(mount.mountpoint), default=None)
    return innermost is not None and innermost.fstype in ("tmpfs", "ramfs")
