"""What the trials so far say about every setting: the model, overruled by measurements."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from autotune.model.costs import costs_for, startup_per_worker
from autotune.model.memory import MemoryForecast
from autotune.model.queue import NOMINAL_BATCHES, Costs, epoch_seconds, startup_at
from autotune.model.statistics import pool
from autotune.schema.records import Limits, PooledResult, Settings, Timing, Trial, Workload

_CAPPED = 0.1  # a fall that suggests a cap on the speed, such as the storage's
_CAP_EASING = 0.3  # the power of the worker count by which such a cap is hoped to ease
_LATE = 2.5  # the power by which a loss between two trials is hoped to set in late
_SET_UP_SECONDS = 0.1  # of any trial
_NEW_BATCHES = 2  # of a worker, which touch memory for the first time
_NEW_EXTRA = 1.0  # times a usual read, at most: a timed batch may also have been a rare one
_EPOCHS = 10  # that a training is taken to have
_LIMIT_STATES = ("memory", "shared-memory", "open-files")


class Predictor:
    """A snapshot: make another after each trial."""

    def __init__(
        self,
        trials: Sequence[Trial],
        candidates: Sequence[Settings],
        given: Settings,
        workload: Workload,
        limits: Limits,
    ) -> None:
        self.trials, self.given, self.workload, self.limits = trials, given, workload, limits
        self.forecast = MemoryForecast(trials, workload, limits)
        self.timings: dict[Settings, list[Timing]] = defaultdict(list)
        with_real_step = {t.settings for t in trials if t.timing and t.step == "real"}
        for trial in trials:
            if trial.timing and (trial.step == "real" or trial.settings not in with_real_step):
                self.timings[trial.settings].append(trial.timing)
        self.timings = dict(self.timings)
        self.failed = [t for t in trials if t.failure and t.state != "out-of-time"]
        self.candidates = candidates
        self._untried: list[Settings] | None = None
        self._modelled: dict[Settings, float] = {}
        self._filling: dict[Settings, float] = {}  # the first epoch over a later one
        self._model(self.timings)
        self._residuals = {settings: self._residual(settings) for settings in self.timings}

    def costs(self, settings: Settings) -> Costs:
        return costs_for(settings, self.trials, self.workload, self.limits.cores)

    def _model(self, wanted: Iterable[Settings]) -> None:
        groups: dict[object, list[Settings]] = defaultdict(list)
        for settings in wanted:
            if settings not in self._modelled:
                groups[settings.step_knobs, settings.read_knobs].append(settings)
        for group in groups.values():
            size = group[0].batch_size
            batches = self.workload.epoch_batches(size) or NOMINAL_BATCHES
            samples = self._epoch_samples(group[0])
            seconds = epoch_seconds(self.costs(group[0]), group, batches, self.limits.cores)
            speeds = samples / (seconds + self.workload.sampler_seconds + 1e-9)
            self._modelled.update(zip(group, map(float, speeds), strict=True))
            found, cores = self.workload.shortcuts, self.limits.cores
            if group[0].caches and found and not found.is_filling:
                costs = costs_for(group[0], self.trials, self.workload, cores, first_epoch=True)
                first = epoch_seconds(costs, group, batches, cores)
                self._filling.update(zip(group, map(float, first / seconds), strict=True))

    def _epoch_samples(self, settings: Settings) -> float:
        batches = self.workload.epoch_batches(settings.batch_size) or NOMINAL_BATCHES
        known, (timing, *_) = next(iter(self.timings.items()))
        per_batch = timing.samples_per_batch * settings.size / known.size
        return self.workload.samples or batches * per_batch

    def likely_speed(self, settings: Settings, new_cpu: float = 0.0) -> float:
        """For a report. The model only hopes that workers start quickly, so that they get tried.
        `new_cpu` is what a batch took a worker that had just started."""
        (speed,), workload, cores = self.modelled([settings]), self.workload, self.limits.cores
        if settings.keeps_workers or not (workers := settings.num_workers):
            return speed
        costs, samples = self.costs(settings), self._epoch_samples(settings)
        # To end a process costs about what its fork did.
        each = workload.fork_cpu + (workload.worker_start_cpu + workload.fork_cpu) / cores
        seconds = samples / speed + max(0.0, workers * each - startup_at(costs, workers))
        batches = workload.epoch_batches(settings.batch_size) or NOMINAL_BATCHES
        usual = fmean(cpu for cpu, _ in costs.reads)
        extra = min(max(0.0, new_cpu - usual), _NEW_EXTRA * usual)
        reading = batches * usual + min(batches, _NEW_BATCHES * workers) * extra
        return samples / max(seconds, reading / min(workers, cores) + workers * each)

    def after_filling(self, settings: Settings) -> float:
        """What is left of a later epoch's speed over a whole training, whose first is slower."""
        self._model([settings])
        return _EPOCHS / (_EPOCHS - 1 + max(1.0, self._filling.get(settings, 1.0)))

    def modelled(self, settings: Sequence[Settings]) -> list[float]:
        """Samples a second by the model alone."""
        self._model(settings)
        return [self._modelled[one] for one in settings]

    def noise(self, settings: Settings) -> float:
        """The relative standard error of what was measured."""
        timings = self.timings[settings]
        return fmean(timing.error for timing in timings) / math.sqrt(len(timings))

    def _residual(self, settings: Settings) -> float:
        """Log of measured over modelled speed, believed as far as it exceeds the trials' noise."""
        timings = self.timings[settings]
        weights = [timing.batches for timing in timings]
        logs = [math.log(timing.samples_per_second) for timing in timings]
        measured = sum(w * value for w, value in zip(weights, logs, strict=True)) / sum(weights)
        gap = measured - math.log(self._modelled[settings])
        return gap**3 / (gap**2 + (2 * self.noise(settings)) ** 2 + 1e-12)

    def speeds(self, settings: Sequence[Settings]) -> dict[Settings, float]:
        """Samples a second: measured if tried, else an optimistic prediction."""
        modelled = zip(settings, self.modelled(settings), strict=True)
        return {
            one: speed * math.exp(self._correction(one)) * self.after_filling(one)
            for one, speed in modelled
        }

    def _correction(self, settings: Settings) -> float:
        if settings in self._residuals:
            return self._residuals[settings]
        workers = settings.num_workers
        similar = [
            s
            for s in self._residuals
            if (s.num_workers > 0) == (workers > 0) and s.read_knobs == settings.read_knobs
        ]
        same = [
            s
            for s in similar
            if s.step_knobs == settings.step_knobs and s.in_order == settings.in_order
        ]
        # Crowding by workers carries over to other batch sizes; that of threads does not.
        similar = same or [s for s in similar if s.threads == settings.threads]
        if not similar:
            return 0.0

        def nearest(count: int) -> Settings:
            equals = [s for s in similar if s.num_workers == count]
            return min(equals, key=lambda s: abs(math.log((s.queued + 1) / (settings.queued + 1))))

        def at(count: int) -> float:
            return self._residuals[nearest(count)]

        counts = {s.num_workers for s in similar}
        if workers in counts:
            return at(workers)
        below = max((count for count in counts if count < workers), default=None)
        above = min((count for count in counts if count > workers), default=None)
        if above is None:
            return at(max(counts))
        low, high = (at(below), at(above)) if below else (max(0.0, at(above)), at(above))
        position = math.log(workers / (below or 0.9)) / math.log(above / (below or 0.9))
        # Between two trials, hope that the worse result starts late.
        if low < high:
            return high + (low - high) * (1 - position) ** _LATE
        hope = low + (high - low) * position**_LATE
        if high < low - _CAPPED:  # or that it is a cap on the speed, which eases with fewer workers
            cap = self._modelled[nearest(above)] * math.exp(high) * (above / workers) ** _CAP_EASING
            hope = max(hope, min(low, math.log(cap / self._modelled[settings])))
        return hope

    @property
    def step_period(self) -> int:
        """Every how many batches the step has a slow call. 0 if none was seen to recur."""
        return max((len(t.step_pattern) for each in self.timings.values() for t in each), default=0)

    def pooled(self, settings: Settings) -> PooledResult:
        """For settings that were timed."""
        return pool(settings, self.trials, self.forecast.host_bytes(settings))

    def shortest_trial(self, settings: Settings) -> float:
        """Seconds to get a first cycle of batches through the step."""
        if not self.timings:
            return _SET_UP_SECONDS
        known, (timing, *_) = min(self.timings.items(), key=lambda item: item[1][0].period)
        batch = (
            (min(map(sum, timing.reads), default=0.0) + timing.step) * settings.size / known.size
        )
        starting = settings.num_workers * startup_per_worker(self.workload, self.limits.cores)
        return _SET_UP_SECONDS + 1.5 * batch + timing.startup_seconds + starting

    def is_safe(self, settings: Settings) -> bool:
        return self.why_unsafe(settings) is None

    def why_unsafe(self, settings: Settings) -> str | None:
        for trial in self.failed:
            if self._rules_out(trial, settings):
                return f"it is as demanding as a trial that failed ({trial.state})"
        limit = self.forecast.exceeded(settings)
        return limit and f"it is forecast to pass the {limit} limit"

    def _rules_out(self, trial: Trial, settings: Settings) -> bool:
        failed = trial.settings
        size, failed_size = settings.size, failed.size
        if trial.state == "out-of-memory":
            return size >= failed_size
        if trial.state in _LIMIT_STATES:
            return (
                settings.num_workers >= failed.num_workers
                and (settings.queued + 2) * size >= (failed.queued + 2) * failed_size
            )
        if any(failed.read_knobs) and trial.state != "step-error":
            return settings.read_knobs == failed.read_knobs
        if failed.pin_memory and trial.failure and trial.failure.cause == "pinning":
            return settings.pin_memory
        sizes_that_work = {s.batch_size for s in self.timings}
        if failed.batch_size not in sizes_that_work:
            if trial.state == "step-error":
                return settings.batch_size == failed.batch_size
            if sizes_that_work and failed.batch_size != self.given.batch_size:
                return settings.batch_size == failed.batch_size
        if trial.state == "unpicklable" and failed.num_workers:
            return settings.num_workers > 0
        return settings.num_workers == failed.num_workers

    def untried(self) -> list[Settings]:
        """The candidates that have not run, and safely could."""
        if self._untried is None:
            self._untried = [
                s for s in self.candidates if s not in self.timings and self.is_safe(s)
            ]
        return self._untried

    def tried(self) -> dict[Settings, float]:
        """The candidates that ran and can be recommended, with their speeds."""
        allowed = set(self.candidates)
        return self.speeds([s for s in self.timings if s in allowed and self.is_safe(s)])
