"""Adds up how long a loop waits for one loader. It only reads clocks."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import psutil

from autotune.machine.clock import Clock
from autotune.platform.threads import on_the_main_thread
from autotune.schema.observed import Observed

LOOK_COST = 0.002  # of the time, that looking at the workers and saving the sums may take
LOOK_SECONDS = 0.1  # at least, between two looks: the system counts CPU time in hundredths
EARLY = 0.25  # of the time so far, at most, so that a short program gets a few looks too


def cpu_seconds(pids: Sequence[int]) -> float | None:
    """None once one of them has ended."""
    with suppress(psutil.Error):
        return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)
    return None


class Observer:
    """For one loader. `save` is called now and then, since the program may be killed."""

    def __init__(self, seen: Observed, save: Callable[[Observed], None], clock: Clock) -> None:
        self.seen, self._save, self.clock = seen, save, clock
        self.next_look, self._pid = 0.0, os.getpid()

    def save(self) -> None:
        if self.seen.batches and self._pid == os.getpid():  # a fork inherits the sums
            self._save(self.seen)


class ObservedPass:
    """One pass. `asked` is when the loop asked for its iterator, which is now ready."""

    def __init__(
        self,
        observer: Observer,
        asked: float,
        pids: Sequence[int],
        workers_cpu: Callable[[Sequence[int]], float | None] = cpu_seconds,
        thread_cpu: Callable[[], float] = time.thread_time,
    ) -> None:
        self._observer, self._seen, self._clock = observer, observer.seen, observer.clock
        self._pids, self._workers_cpu, self._thread_cpu = pids, workers_cpu, thread_cpu
        self._got: float | None = None
        self._is_first = True
        self._last_look: tuple[float, float, float] | None = None
        self._seen.passes += 1
        self._add_wait(self._clock.now() - asked, 0.0)

    def take(self, read: Callable[[], object]) -> object:
        seen, asked = self._seen, self._clock.now()
        if self._got is not None:
            seen.loop += asked - self._got
        self._got, cpu = None, self._thread_cpu()
        try:
            batch = read()
        finally:
            cpu, got = self._thread_cpu() - cpu, self._clock.now()
            self._add_wait(got - asked, cpu)
        seen.batches += 1
        self._got, self._is_first = got, False
        if got >= self._observer.next_look:
            self._look(got)
        return batch

    def _add_wait(self, seconds: float, cpu: float) -> None:
        seen = self._seen
        seen.loop += seconds
        seen.waited += seconds
        if self._is_first:
            seen.first_waits += seconds
        else:
            seen.wait_cpu += cpu

    def _look(self, now: float) -> None:
        seen, before = self._seen, self._last_look
        workers = self._workers_cpu(self._pids) if self._pids else None
        self._last_look = None if workers is None else (now, workers, self._clock.cpu())
        if before and self._last_look:
            seen.watched += now - before[0]
            seen.worker_cpu += self._last_look[1] - before[1]
            seen.main_cpu += self._last_look[2] - before[2]
        seen.on_main_thread = on_the_main_thread()
        self._observer.save()
        affordable = (self._clock.now() - now) / LOOK_COST
        self._observer.next_look = now + max(LOOK_SECONDS, min(affordable, EARLY * seen.loop))
