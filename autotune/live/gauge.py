"""Turns the user's own loop into trials, and notices when a settled job changes pace."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from time import perf_counter
from typing import Any

import psutil

from autotune.live.segment import Segment
from autotune.loaders.batches import BatchSize, size_of
from autotune.records import Settings, Timing, Trial, Workload
from autotune.trials.estimate import WARM_UP_STEPS, Observation, estimate, steady_period
from autotune.trials.measure import footprint_of, samples_per_batch
from autotune.trials.memory import private_bytes
from autotune.trials.meter import Meter

MIN_SECONDS, MAX_SECONDS = 0.25, 1.5
MIN_BATCHES = 8
PRECISION = 0.05
DRIFT_SECONDS = 2.0
DRIFT_WINDOWS = 3


class Gauge:
    """Measures one set of settings, until the figure is precise enough."""

    def __init__(
        self, settings: Settings, workload: Workload, segment: Segment | None, whole_epoch: bool
    ) -> None:
        self.settings, self.workload, self._segment = settings, workload, segment
        self._whole_epoch, self._meter = whole_epoch, Meter()
        self._ramp, self._cycle = max(WARM_UP_STEPS, settings.queued), max(1, settings.num_workers)
        self._sizes: list[BatchSize] = []
        self._worker_bytes, self._next_look = 0, 0.0

    def take(self, batches: Iterator[Any]) -> Any:
        batch = self._meter.take(batches)
        count = len(self._meter.marks)
        if count < 4 or count % 16 == 0:
            self._sizes.append(size_of(batch))
        if count == self._cycle and self._segment:
            with suppress(psutil.Error):  # two workers stand for all
                some = [private_bytes(psutil.Process(pid)) for pid in self._segment.pids[:2]]
                self._worker_bytes = sum(some) * self.settings.num_workers // max(1, len(some))
        return batch

    @property
    def is_usable(self) -> bool:
        return len(self._meter.marks) >= self._ramp + self._cycle

    def is_done(self) -> bool:
        self._meter.close_step()
        marks = self._meter.marks
        count = len(marks) - self._ramp
        if count < max(MIN_BATCHES, 2 * self._cycle) or marks[-1].done < self._next_look:
            return False
        self._next_look = marks[-1].done + 0.05
        seconds = marks[-1].done - marks[self._ramp].asked
        if seconds > MAX_SECONDS and count >= 4 * MIN_BATCHES:  # long enough for accumulation
            return True
        window = marks[self._ramp :]
        return seconds > MIN_SECONDS and steady_period(window, self._cycle)[1] <= PRECISION

    def trial(self, epoch_ended: bool = False) -> Trial | None:
        """None where the epoch's end cut it too short."""
        meter, segment, settings = self._meter, self._segment, self.settings
        if epoch_ended and self._whole_epoch and meter.marks:
            meter.ended = perf_counter()
        elif not self.is_usable:
            return None
        reads = segment.reads() if segment else []
        if segment and reads:
            # The workers may have started while the loop was busy with earlier batches.
            first, delay = meter.marks[0], max(segment.ready, reads[0].end) - segment.started
            meter.marks[0] = first._replace(asked=min(first.asked, first.got - delay))
            meter.started = meter.marks[0].asked
        per_batch = samples_per_batch(settings, self.workload, self._sizes)
        timing = estimate(
            Observation(settings, self.workload, [meter], self._ramp, reads, per_batch)
        )
        batch = self._sizes[0].bytes
        footprint = footprint_of(
            self._sizes, settings, batch, self._worker_bytes, settings.queued * batch
        )
        return Trial(settings, "live", perf_counter() - meter.started, "real", timing, footprint)


class Drift:
    """All that runs once the job has settled: three sums."""

    def __init__(self, settled: Timing, settings: Settings, retunes: int) -> None:
        self._period, self._waiting = settled.period, settled.wait / settled.period
        self._length = DRIFT_SECONDS * 2**retunes, max(MIN_BATCHES, settings.queued)
        self._seconds = self._waited = 0.0
        self._count = self._shifted = 0

    def add(self, wait: float, period: float) -> bool:
        """True at the end of a window."""
        self._seconds, self._waited = self._seconds + period, self._waited + wait
        self._count += 1
        if self._seconds < self._length[0] or self._count < self._length[1]:
            return False
        waiting, pace = self._waited / self._seconds, self._seconds / self._count / self._period
        # A job that does not wait for data has nothing to gain.
        shifted = waiting > 0.1 and (abs(math.log(pace)) > 0.25 or waiting > self._waiting + 0.15)
        self._shifted = self._shifted + 1 if shifted else 0
        self._seconds, self._waited, self._count = 0.0, 0.0, 0
        return True

    @property
    def is_lasting(self) -> bool:
        return self._shifted >= DRIFT_WINDOWS
