"""Times each read inside the workers, without standing between them and the dataset."""

import os
import struct
import sys
import tempfile
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import perf_counter, process_time
from typing import NamedTuple

from autotune.loaders.torch_internals import Fetch, wrap_fetches
from autotune.machine.clock import run_queue_clock
from autotune.process.isolation import exit_if_a_batch_cannot_be_sent, keep_temporaries_in


class Read(NamedTuple):
    """A worker's making of one batch. The clock is the system's, so processes can compare."""

    worker: int
    start: float
    end: float  # 0: the worker's stream had ended
    cpu: float
    blocked: float  # neither running nor waiting for a core
    cpu_before: float  # since its last read: sending that batch


MAX_LOGGED_READS = 4096  # of each worker
_RECORD = struct.Struct("i5d")


@dataclass(frozen=True)
class ReadLog:
    """A `worker_init_fn` that runs the user's, and then logs reads to a file."""

    log: Path
    user_init: Callable[[int], None] | None
    scratch: Path | None = None  # for the temporary files of workers that may be killed

    def __call__(self, worker: int) -> None:
        if self.scratch:
            keep_temporaries_in(self.scratch)
            exit_if_a_batch_cannot_be_sent()
        if self.user_init:
            self.user_init(worker)
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)
        log = os.open(self.log, flags)
        wrap_fetches(lambda fetch: self._timed(fetch, worker, log))

    def _timed(self, original: Fetch, worker: int, log: int) -> Fetch:
        queued_seconds = run_queue_clock()
        last_cpu, left, nested = process_time(), MAX_LOGGED_READS, False

        def timed(fetcher: object, index: object) -> object:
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


def unnamed_log(owner: object) -> Path | None:
    """A file for a `ReadLog` that goes with `owner`. On Linux, not even a kill leaves it behind."""
    try:
        if sys.platform == "linux":
            descriptor = os.memfd_create("reads")
            path, remove = (
                Path(f"/proc/{os.getpid()}/fd/{descriptor}"),
                partial(os.close, descriptor),
            )
        else:
            descriptor, name = tempfile.mkstemp(prefix="autotune-")
            os.close(descriptor)
            path, remove = Path(name), partial(Path(name).unlink, missing_ok=True)
    except OSError:
        return None
    weakref.finalize(owner, lambda pid: pid == os.getpid() and remove(), os.getpid())
    return path
