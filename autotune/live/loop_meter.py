"""Turns the user's own loop into trials."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from statistics import fmean

import psutil

from autotune.live.device_probe import DeviceProbe
from autotune.live.own_pass import OwnPass
from autotune.live.segment import Segment
from autotune.live.tuner import LiveTuner
from autotune.loaders.batches import BatchSize, size_of
from autotune.machine.clock import Clock
from autotune.machine.ranks import ranks_on_node
from autotune.measure.estimate import (
    WARM_UP_STEPS,
    Observation,
    estimate,
    is_long_enough,
    look_interval,
)
from autotune.measure.footprint import footprint_of, samples_per_batch
from autotune.measure.meter import Meter
from autotune.measure.other_load import OtherLoad
from autotune.process.memory import descendants, total_private_bytes
from autotune.schema.records import Effort, Settings, Timing, Trial, Workload

SIZED_EVERY, MOST_SIZED = 16, 256  # batches; all of the first are sized where they may differ
COUNTING_SECONDS = 0.02  # for the memory of workers, while the training waits


class LoopMeter:
    """Measures one set of settings, until the figure is precise enough."""

    def __init__(
        self,
        settings: Settings,
        workload: Workload,
        segment: Segment | OwnPass | None,
        whole_epoch: bool,
        effort: Effort,
        clock: Clock,
        in_other_loaders: Callable[[], float] = float,
        cores: float = math.inf,
    ) -> None:
        self._effort, self._clock, self._cores = effort, clock, cores
        self.settings, self.workload, self._segment = settings, workload, segment
        self._in_other_loaders = in_other_loaders
        self._others: list[float] = []  # that clock, as each batch came
        self._load = OtherLoad(clock, descendants(psutil.Process()))
        self._whole_epoch, self._meter = whole_epoch, Meter(clock)
        self._ramp, self._cycle = max(WARM_UP_STEPS, settings.queued), max(1, settings.num_workers)
        self._sizes: list[BatchSize] = []
        self._worker_bytes, self._next_look = 0, 0.0
        self._probe: DeviceProbe | None = None  # follows the measurement

    @classmethod
    def of(
        cls,
        tuner: LiveTuner,
        settings: Settings,
        segment: Segment | OwnPass | None,
        whole_epoch: bool,
        effort: Effort,
    ) -> "LoopMeter":
        others, cores = tuner.time.in_other_loaders, tuner.limits.cores * tuner.limits.ranks
        return cls(
            settings, tuner.workload, segment, whole_epoch, effort, tuner.clock, others, cores
        )

    def take(self, batches: Iterator[object]) -> object:
        if self._probe:
            batch = next(batches)
            self._probe.begin_step()
            return batch
        batch = self._meter.take(batches)
        count = len(self._meter.marks)
        self._others.append(self._in_other_loaders())
        may_differ = not (self.settings.batch_size or self.workload.samples)
        if count < 4 or count % SIZED_EVERY == 0 or (may_differ and count < MOST_SIZED):
            self._sizes.append(size_of(batch))
        if count == self._cycle and self._segment:
            with suppress(psutil.Error):  # two workers stand for all
                some = list(map(psutil.Process, self._segment.pids[:2]))
                held = total_private_bytes(some, COUNTING_SECONDS, self._clock)
                self._worker_bytes = held * self.settings.num_workers // max(1, len(some))
        return batch

    @property
    def is_usable(self) -> bool:
        return len(self._meter.marks) >= self._ramp + self._cycle

    def is_done(self) -> bool:
        if self._probe:
            self._probe.end_step()
        elif self._is_long_enough():
            self._probe = DeviceProbe.of_this_loop(self._clock)
        return self._probe is not None and self._probe.is_done

    def _is_long_enough(self) -> bool:
        self._meter.close_step()
        marks = self._meter.marks
        if not self.is_usable or marks[-1].done < self._next_look:
            return False
        self._next_look = marks[-1].done + look_interval(len(marks))
        window = marks[self._ramp :]
        return len(window) >= 2 * self._cycle and is_long_enough(window, self._cycle, self._effort)

    def trial(self, epoch_ended: bool = False) -> Trial | None:
        """None where the epoch's end cut it too short."""
        meter, segment, settings = self._meter, self._segment, self.settings
        if epoch_ended and self._whole_epoch and meter.marks and not self._probe:
            meter.assume_a_usual_step()
            meter.ended = max(self._clock.now(), meter.marks[-1].done)
        elif not self.is_usable:
            return None
        probe = self._probe or DeviceProbe.of_this_loop(self._clock)
        reads = segment.reads() if segment else []
        if segment and reads:
            # The workers may have started while the loop was busy with earlier batches.
            first, delay = meter.marks[0], max(segment.ready, reads[0].end) - segment.started
            meter.marks[0] = first._replace(asked=min(first.asked, first.got - delay))
            meter.started = meter.marks[0].asked
        per_batch = samples_per_batch(settings, self.workload, self._sizes)
        seen = Observation(settings, self.workload, [meter], self._ramp, reads, per_batch)
        seen = replace(seen, crowding=self._load.crowding(), cores=self._cores)
        timing = self._without_other_loaders(probe.applied_to(estimate(seen)))
        if ranks_on_node() == 1:  # ranks cannot tell each other from other programs
            timing = replace(timing, other_cores=self._load.cores(descendants(psutil.Process())))
        batch = self._sizes[0].bytes
        footprint = footprint_of(
            self._sizes, settings, batch, self._worker_bytes, settings.queued * batch
        )
        return Trial(settings, "live", self._clock.now() - meter.started, "real", timing, footprint)

    def _without_other_loaders(self, timing: Timing) -> Timing:
        """As with `zip`, the loop may wait for another loader between two batches of this one."""
        pairs = zip(self._meter.marks, pairwise(self._others), strict=False)
        steps = [(mark.step, after - before) for mark, (before, after) in pairs]
        steps = steps[self._ramp :] or steps
        if not any(others for _, others in steps):
            return timing
        step = min(timing.step, fmean(max(0.0, whole - others) for whole, others in steps))
        cpu = min(step, timing.step_cpu)
        return replace(timing, step=step, step_cpu=cpu, other_loaders=timing.step - step)
