"""Whole epochs of the training, which say more than a trial of a few batches does."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, median
from typing import NamedTuple

from autotune.live.program_time import Stretch
from autotune.model.statistics import relative_error
from autotune.schema.records import PooledResult, Settings, Timing, Trial

LEAST_STEP = 1e-6  # seconds
KEPT_EPOCHS = 16  # the latest, beside the first


class TimedEpoch(NamedTuple):
    stretch: Stretch
    samples: int | None  # None where the dataset makes the batches
    settings: Settings | None  # None where they changed, or the job's pace did
    tuning: int  # how often the tuning had started over
    other_loaders: float = 0.0  # the seconds of its steps that went to waiting for those

    def speed(self, samples_per_batch: float) -> float:
        samples = self.samples or self.stretch.batches * samples_per_batch
        return samples / self.stretch.seconds


class Stopwatch:
    def __init__(self) -> None:
        self._epochs: dict[int, TimedEpoch] = {}  # by number, from 1

    def note(self, number: int, epoch: TimedEpoch) -> None:
        if epoch.stretch.seconds:
            self._epochs[number] = epoch
        if len(self._epochs) > KEPT_EPOCHS + 1:
            del self._epochs[min(self._epochs.keys() - {1})]

    def first_speed(self, samples_per_batch: float) -> float | None:
        """With the checks that ran in it."""
        return self._epochs[1].speed(samples_per_batch) if 1 in self._epochs else None

    def samples_per_batch(self) -> float | None:
        counted = [epoch for epoch in self._epochs.values() if epoch.samples]
        batches = sum(epoch.stretch.batches for epoch in counted)
        return sum(epoch.samples or 0 for epoch in counted) / batches if batches else None

    def later_epochs(self, settings: Settings, tuning: int) -> list[TimedEpoch]:
        """The first pays for what happens once."""
        return [
            epoch
            for number, epoch in self._epochs.items()
            if number > 1 and (epoch.settings, epoch.tuning) == (settings, tuning)
        ]


def at_one_batch_size(trials: list[Trial], of_an_epoch: float | None) -> list[Trial]:
    """Where batches differ in size, a trial's speed would show which ones fell to it."""
    timings = [trial.timing for trial in trials if trial.timing]
    samples = sum(timing.samples_per_batch * timing.batches for timing in timings)
    size = of_an_epoch or samples / sum(timing.batches for timing in timings)

    def scaled(timing: Timing) -> Timing:
        speed = timing.samples_per_second * size / timing.samples_per_batch
        return replace(timing, samples_per_second=speed, samples_per_batch=size)

    return [replace(trial, timing=trial.timing and scaled(trial.timing)) for trial in trials]


def timed_by(epochs: Sequence[TimedEpoch], result: PooledResult, trial: Timing) -> PooledResult:
    """`result` is from trials, of which `trial` is the last."""
    if not epochs:
        return result
    speeds = [epoch.speed(trial.samples_per_batch) for epoch in epochs]
    waiting = median(epoch.stretch.waited / epoch.stretch.seconds for epoch in epochs)
    return replace(
        result,
        samples_per_second=median(speeds),
        error=relative_error(speeds) if len(speeds) > 2 else result.error,
        waiting=result.waiting if trial.device else waiting,  # a device may work meanwhile
    )


def with_steps_of(epochs: Sequence[TimedEpoch], trial: Trial) -> Trial:
    """The few steps of a trial may have been early ones, or have shared their cores."""
    timing = trial.timing
    if not (epochs and timing and timing.on_the_host) or timing.device:
        return trial
    others = median(epoch.other_loaders / epoch.stretch.batches for epoch in epochs)
    step = median((s.seconds - s.waited - own) / s.batches for s, *_, own in epochs)
    step = max(step, LEAST_STEP)
    timing = replace(timing, step=step, step_cpu=min(step, timing.step_cpu), other_loaders=others)
    if timing.reads and not trial.settings.num_workers:  # the trial may have filled a cache
        wait = median(epoch.stretch.waited / epoch.stretch.batches for epoch in epochs)
        scale = wait / max(LEAST_STEP, fmean(map(sum, timing.reads)))
        timing = replace(timing, reads=tuple((c * scale, b * scale) for c, b in timing.reads))
    return replace(trial, timing=timing)
