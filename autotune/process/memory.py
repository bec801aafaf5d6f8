"""The memory that a process and its descendants hold, each byte counted once."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil

from autotune.machine.clock import SYSTEM_CLOCK, Clock
from autotune.platform import procfs
from autotune.platform.files import OWN_PREFIX

COUNTING_SECONDS = 0.5


def private_bytes(process: psutil.Process) -> int:
    """What would be freed if the process ended, apart from shared memory and file caches.

    For a forked worker this is its share of the tree's PSS that its parent did not have already.
    """
    with suppress(KeyError):
        kib = procfs.memory_totals(process.pid)
        # A mapped file's pages are dirty too, until they are written back.
        clean = kib["Private_Clean"] + kib["Shared_Clean"] // 2
        of_files = kib.get("Pss_Shmem", 0) + max(0, kib.get("Pss_File", 0) - clean)
        return max(0, kib["Private_Dirty"] - of_files) * 1024
    try:
        return process.memory_full_info().uss
    except (psutil.Error, AttributeError, OSError):
        return anonymous_bytes(process)


def total_private_bytes(
    processes: Sequence[psutil.Process],
    seconds: float = COUNTING_SECONDS,
    clock: Clock = SYSTEM_CLOCK,
) -> int:
    """A count takes time for every page that a fork inherited. After `seconds`, those that were
    counted stand for all. The youngest come first, since helpers start before workers."""
    counted: list[int] = []
    deadline = clock.now() + seconds
    for process in reversed(processes):
        counted.append(private_bytes(process))
        if clock.now() >= deadline:
            break
    return sum(counted) * len(processes) // max(1, len(counted))


def anonymous_bytes(process: psutil.Process) -> int:
    """Resident memory that no file backs. Cheap to read, but counts inherited pages."""
    try:
        info = process.memory_info()
    except psutil.Error:
        return 0
    return info.rss - getattr(info, "shared", 0)


def shared_files(processes: Iterable[psutil.Process]) -> dict[int, int]:
    """Sizes by inode of the tensors in shared memory: queued batches are in no process's PSS."""
    sizes: dict[int, int] = {}
    for process in processes:
        for descriptor in procfs.open_descriptors(process.pid):
            target = procfs.target_of(descriptor, process.pid)
            if target.startswith(("/dev/shm/torch_", f"/memfd:{OWN_PREFIX}slot")):
                with suppress(OSError):
                    status = os.stat(procfs.descriptor_path(descriptor, process.pid))
                    sizes[status.st_ino] = status.st_blocks * 512
    return sizes


def descendants(process: psutil.Process) -> list[psutil.Process]:
    try:
        return process.children(recursive=True)
    except psutil.Error:
        return []


class Baseline(NamedTuple):
    pids: set[int]
    files: set[int]
    bytes: int


class TreeMemory:
    """What a process tree has gained since `baseline`, by default since now."""

    def __init__(self, pid: int, baseline: Baseline | None = None) -> None:
        self.root = psutil.Process(pid)
        self.baseline = baseline or Baseline(
            {process.pid for process in descendants(self.root)},
            set(shared_files([self.root])),
            anonymous_bytes(self.root),
        )

    def new_processes(self) -> list[psutil.Process]:
        return [p for p in descendants(self.root) if p.pid not in self.baseline.pids]

    def main_bytes(self) -> int:
        return max(0, anonymous_bytes(self.root) - self.baseline.bytes)

    def read(self) -> tuple[int, int, int]:
        """In the process itself, in its new descendants, and in shared memory."""
        processes = self.new_processes()
        files = shared_files([self.root, *processes])
        shared = sum(size for inode, size in files.items() if inode not in self.baseline.files)
        return self.main_bytes(), total_private_bytes(processes), shared
