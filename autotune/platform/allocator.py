"""What it costs when glibc hands freed memory back to the system, and then needs it again."""

import ctypes
import mmap
import os
import platform
from statistics import median
from time import thread_time
from typing import NamedTuple

import numpy as np

from autotune.schema.units import MIB

_PROBE_BYTES = 4 * MIB
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # glibc's numbers


class WriteCost(NamedTuple):
    """CPU seconds for one byte."""

    reused: float
    fresh: float  # in pages that the system has yet to map


def may_return_memory() -> bool:
    """False once the user has chosen otherwise. On Arm, torch has an allocator of its own."""
    chosen = (
        "MALLOC_TRIM_THRESHOLD_" in os.environ
        or "trim_threshold" in os.environ.get("GLIBC_TUNABLES", "")
        or "malloc" in os.environ.get("LD_PRELOAD", "")
    )
    return not chosen and platform.machine() == "x86_64" and platform.libc_ver()[0] == "glibc"


def write_cost() -> WriteCost:
    def write_twice() -> tuple[float, float]:
        block = np.frombuffer(mmap.mmap(-1, _PROBE_BYTES, access=mmap.ACCESS_COPY), np.uint8)
        began = thread_time()
        block.fill(1)
        mapped = thread_time()
        block.fill(2)
        return thread_time() - mapped, mapped - began

    runs = [write_twice() for _ in range(3)]
    return WriteCost(*(median(seconds) / _PROBE_BYTES for seconds in zip(*runs, strict=True)))


def keep_freed_memory() -> None:
    """For a worker, whose reads would otherwise have the same pages mapped again and again."""
    if may_return_memory():
        for option, size in ((_MMAP_THRESHOLD, 32 * MIB), (_TRIM_THRESHOLD, 64 * MIB)):
            ctypes.CDLL(None).mallopt(option, size)
