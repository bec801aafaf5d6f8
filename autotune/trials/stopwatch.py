"""Times each read inside the workers, without standing between them and the dataset."""

from __future__ import annotations

import os
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter, process_time
from typing import Any, NamedTuple

from torch.utils.data._utils import fetch

from autotune.trials.isolation import keep_temporaries_in


class Read(NamedTuple):
    """A worker's making of one batch. The clock is the system's, so processes can compare."""

    worker: int
    start: float
    end: float  # 0: the worker's stream had ended
    cpu: float
    blocked: float  # neither running nor waiting for a core
    cpu_before: float  # since its last read: sending that batch


_RECORD = struct.Struct("i5d")


@dataclass(frozen=True)
class Stopwatch:
    """A `worker_init_fn` that runs the user's, and then logs reads to a file."""

    log: Path
    user_init: Callable[[int], None] | None
    scratch: Path | None = None  # for the temporary files of workers that may be killed
    max_reads: int = 4096

    def __call__(self, worker: int) -> None:
        if self.scratch:
            keep_temporaries_in(self.scratch)
        if self.user_init:
            self.user_init(worker)
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)
        log = os.open(self.log, flags)
        for fetcher in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
            fetcher.fetch = self._timed(fetcher.fetch, worker, log)  # type: ignore[method-assign]

    def _timed(self, original: Callable[..., Any], worker: int, log: int) -> Any:
        queued_seconds = run_queue_clock()
        last_cpu, left, nested = process_time(), self.max_reads, False

        def timed(fetcher: Any, index: Any) -> Any:
            nonlocal last_cpu, left, nested
            if nested or not left:  # a dataset may run a DataLoader of its own
                return original(fetcher, index)
            nested, end = True, 0.0
            queued, start, cpu = queued_seconds(), perf_counter(), process_time()
            try:
                batch = original(fetcher, index)
                end = perf_counter()
                return batch
            finally:
                before, last_cpu = cpu - last_cpu, process_time()
                blocked = end - start - (last_cpu - cpu) - (queued_seconds() - queued)
                record = (worker, start, end, last_cpu - cpu, max(0.0, blocked), before)
                os.write(log, _RECORD.pack(*record))
                nested, left = False, left - 1

        return timed

    def reads(self) -> list[Read]:
        data = self.log.read_bytes() if self.log.exists() else b""
        whole = len(data) - len(data) % _RECORD.size
        return [Read(*values) for values in _RECORD.iter_unpack(data[:whole])]


def run_queue_clock() -> Callable[[], float]:
    """Seconds that this thread has waited for a core. Always 0 where the kernel does not say."""
    try:
        stats = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
    except OSError:
        return float
    return lambda: int(os.pread(stats, 96, 0).split()[1]) / 1e9
