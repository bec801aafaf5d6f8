"""Times each read inside the workers, without standing between them and the dataset."""

import os
import struct
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import perf_counter, process_time
from typing import NamedTuple

from autotune.engine.stages import Fetch, Layer, Stage
from autotune.platform import procfs
from autotune.platform.files import memory_file
from autotune.process.isolation import exit_if_a_batch_cannot_be_sent, keep_temporaries_in
from autotune.state.walk import Reads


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


@dataclass
class ReadLog(Stage):
    """Logs each read of a worker to a file."""

    layer = Layer.TIMING
    log: Path
    scratch: Path | None = None  # for the temporary files of workers that may be killed
    _file: int = -1

    def start(self, worker: int, init: Callable[[], None]) -> None:
        if self.scratch:
            keep_temporaries_in(self.scratch)
            exit_if_a_batch_cannot_be_sent()
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)
        if self._file < 0:  # a worker that is reused starts again
            self._file, self._queued_seconds = os.open(self.log, flags), procfs.run_queue_clock()
        self._worker, self._left, self._last_cpu = worker, MAX_LOGGED_READS, process_time()
        init()
        self._last_cpu = process_time()

    def fetch(self, reads: Reads, request: object, inner: Fetch) -> object:
        if not self._left:
            return inner(request)
        queued, start, cpu, end = self._queued_seconds(), perf_counter(), process_time(), 0.0
        try:
            batch = inner(request)
            end = perf_counter()
            return batch
        finally:
            before, self._last_cpu = cpu - self._last_cpu, process_time()
            cpu, self._left = self._last_cpu - cpu, self._left - 1
            blocked = max(0.0, end - start - cpu - (self._queued_seconds() - queued))
            os.write(self._file, _RECORD.pack(self._worker, start, end, cpu, blocked, before))

    def before_restart(self) -> None:
        if self.scratch is None:  # a trial wants all its passes
            os.truncate(self.log, 0)

    def reads(self) -> list[Read]:
        data = self.log.read_bytes() if self.log.exists() else b""
        whole = len(data) - len(data) % _RECORD.size
        return [Read(*values) for values in _RECORD.iter_unpack(data[:whole])]


def unnamed_log() -> ReadLog | None:
    """Its file goes with it. On Linux, not even a kill leaves that behind."""
    try:
        if procfs.is_open_to_this_user():
            descriptor = memory_file("reads")
            path = Path(procfs.descriptor_path(descriptor, os.getpid()))
            remove = partial(os.close, descriptor)
        else:
            descriptor, name = tempfile.mkstemp(prefix="autotune-")
            os.close(descriptor)
            path, remove = Path(name), partial(_remove, name)
    except OSError:
        return None
    log = ReadLog(path)
    weakref.finalize(log, lambda pid: pid == os.getpid() and remove(), os.getpid())
    return log


def _remove(path: str) -> None:
    with suppress(OSError):  # Windows keeps a file that a worker still has open
        os.unlink(path)
