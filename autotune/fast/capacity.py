"""How many bytes a sample cache may take."""

from __future__ import annotations

import os
import shutil
from dataclasses import replace
from pathlib import Path

from autotune.errors import TuneError
from autotune.fast.store_file import is_in_memory
from autotune.schema.records import Limits, Shortcuts
from autotune.schema.units import MIB

DISK_SHARE = 0.8  # of what is free
UNASKED_SHARE = 0.5  # of the memory, where the user has set no limit
WORKER_BYTES, WORKER_BATCHES = 24 * MIB, 5  # left for each core's worker, and its queue


def cache_folder(folder: str | None, name: str = "sample_cache_dir") -> str | None:
    """Made if need be."""
    if folder is None:
        return None
    path = Path(folder).expanduser().absolute()
    try:
        path.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        raise TuneError(f"Cannot use {name}={folder!r} as a folder: {error}") from None
    if not os.access(path, os.W_OK):
        raise TuneError(f"{name}={folder!r} is read-only. Choose another folder.")
    return str(path)


def _workers_bytes(limits: Limits, batch_bytes: int) -> float:
    return max(1, limits.cores) * (WORKER_BYTES + WORKER_BATCHES * batch_bytes)


def beside_all_workers(found: Shortcuts, limits: Limits, batch_bytes: int) -> Shortcuts:
    """A cache that leaves most reads to be done must not take the room of those who do them."""
    if not found.is_in_memory or found.share >= 0.5:
        return found
    left = max(0, int(limits.memory - _workers_bytes(limits, batch_bytes)))
    return replace(found, room=min(found.room, left))


def cache_capacity(limits: Limits, folder: str | None, batch_bytes: int) -> int:
    """Of one rank."""
    workers = _workers_bytes(limits, batch_bytes)
    room = limits.memory - min(limits.memory / 2, max(limits.memory / 10, workers))
    if limits.memory_source != "memory_limit":
        room = UNASKED_SHARE * limits.memory
    if folder is None:
        return int(room)
    on_disk = DISK_SHARE * shutil.disk_usage(folder).free / limits.ranks
    return int(min(room, on_disk) if is_in_memory(folder) else on_disk)
