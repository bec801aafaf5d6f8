"""How much of our cores goes to other programs, and to other virtual machines, in a trial."""

import os
from collections.abc import Iterable
from contextlib import suppress
from time import thread_time

import psutil

from autotune.machine.clock import Clock
from autotune.platform import procfs, system

MIN_SECONDS = 0.25  # CPU times come in ticks


class OtherLoad:
    def __init__(self, clock: Clock, running: Iterable[psutil.Process] = ()) -> None:
        """`running` are processes of our own that have started already."""
        self._now = clock.now
        cores = system.allowed_cores() or range(os.cpu_count() or 1)
        self._cores = list(cores)
        self._queued, self._thread_cpu = procfs.run_queue_seconds(), thread_time()
        self._started, self._own = self._now(), _cpu(running)
        self._idle, self._stolen = self._seconds_in("idle", "iowait"), self._seconds_in("steal")

    def crowding(self) -> float:
        """The seconds that this thread has waited for a core, for each that it has had one."""
        queued, cpu = procfs.run_queue_seconds() - self._queued, thread_time() - self._thread_cpu
        return max(0.0, queued / cpu) if cpu > 0 else 0.0

    def _seconds_in(self, *states: str) -> float:
        times = psutil.cpu_times(percpu=True)
        known = [times[core] for core in self._cores if core < len(times)]
        return sum(getattr(core, state, 0.0) for core in known for state in states)

    def cores(self, workers: Iterable[psutil.Process]) -> float:
        own = _cpu(workers) - self._own
        idle = self._seconds_in("idle", "iowait") - self._idle
        seconds = self._now() - self._started
        if seconds < MIN_SECONDS or not self._idle:
            return 0.0  # too short to tell, or a sandbox that reports no idle time
        return max(0.0, len(self._cores) - (idle + own) / seconds)

    def stolen_share(self) -> float:
        """`cores` misses this: the wait for a host to wake a core counts as idle time too."""
        stolen = self._seconds_in("steal") - self._stolen
        seconds = self._now() - self._started
        return 0.0 if seconds < MIN_SECONDS else max(0.0, stolen / seconds / len(self._cores))


def _cpu(workers: Iterable[psutil.Process]) -> float:
    total = sum(os.times()[:4])
    for worker in workers:
        with suppress(psutil.Error):
            total += sum(worker.cpu_times()[:4]) + 0.01  # each of two counts is rounded down
    return total
