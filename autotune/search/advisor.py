"""What the trials so far say about every setting: the model, overruled by measurements."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from autotune.records import Limits, Settings, Timing, Trial, Workload
from autotune.search.costs import costs_for
from autotune.search.forecast import Forecast
from autotune.search.model import NOMINAL_BATCHES, Costs, epoch_seconds

BATCH_TIE = 0.05  # the smallest batch within this of the fastest wins
_LIMIT_STATES = ("memory", "shared-memory", "open-files")


class Advisor:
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
        self.forecast = Forecast(trials, workload, limits)
        self.timings: dict[Settings, list[Timing]] = defaultdict(list)
        with_real_step = {t.settings for t in trials if t.timing and t.step == "real"}
        for trial in trials:
            if trial.timing and (trial.step == "real" or trial.settings not in with_real_step):
                self.timings[trial.settings].append(trial.timing)
        self.timings = dict(self.timings)
        self.failed = [t for t in trials if t.failure and t.state != "out-of-time"]
        self.candidates = candidates
        self._modelled: dict[Settings, float] = {}
        self._model(self.timings)
        self._residuals = {settings: self._residual(settings) for settings in self.timings}

    def costs(self, settings: Settings) -> Costs:
        return costs_for(settings, self.trials, self.workload, self.limits.cores)

    def _model(self, wanted: Iterable[Settings]) -> None:
        groups: dict[object, list[Settings]] = defaultdict(list)
        for settings in wanted:
            if settings not in self._modelled:
                groups[settings.family].append(settings)
        for group in groups.values():
            size = group[0].batch_size
            batches = self.workload.epoch_batches(size) or NOMINAL_BATCHES
            known, timings = next(iter(self.timings.items()))
            per_batch = timings[0].samples_per_batch * group[0].size / known.size
            samples = self.workload.samples or batches * per_batch
            seconds = epoch_seconds(self.costs(group[0]), group, batches, self.limits.cores)
            speeds = samples / (seconds + self.workload.sampler_seconds + 1e-9)
            self._modelled.update(zip(group, map(float, speeds), strict=True))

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
        """Samples a second: as measured where tried, and elsewhere the most one may hope for."""
        modelled = zip(settings, self.modelled(settings), strict=True)
        return {one: speed * math.exp(self._correction(one)) for one, speed in modelled}

    def _correction(self, settings: Settings) -> float:
        if settings in self._residuals:
            return self._residuals[settings]
        workers = settings.num_workers
        kin = [s for s in self._residuals if (s.num_workers > 0) == (workers > 0)]
        same = [s for s in kin if s.family == settings.family and s.in_order == settings.in_order]
        # Crowding by workers carries over to other batch sizes; that of threads does not.
        kin = same or [s for s in kin if s.threads == settings.threads]
        if not kin:
            return 0.0

        def nearest(count: int) -> Settings:
            equals = [s for s in kin if s.num_workers == count]
            return min(equals, key=lambda s: abs(math.log((s.queued + 1) / (settings.queued + 1))))

        def at(count: int) -> float:
            return self._residuals[nearest(count)]

        counts = {s.num_workers for s in kin}
        if workers in counts:
            return at(workers)
        below = max((count for count in counts if count < workers), default=None)
        above = min((count for count in counts if count > workers), default=None)
        if above is None:
            assert below
            # More workers can make up a shortfall only where the loop waited for them.
            growing = any(at(count) > at(below) + 0.03 for count in counts)
            curable = not growing and any(self._starved(s) for s in kin if s.num_workers == below)
            fading = max(0.0, 1 - math.log2(workers / below)) if curable else 1.0
            return at(below) * fading if at(below) < 0 else at(below)
        low, high = (at(below), at(above)) if below else (max(0.0, at(above)), at(above))
        position = math.log(workers / (below or 0.9)) / math.log(above / (below or 0.9))
        # Between two trials, hope that the worse result starts late.
        if low < high:
            return high + (low - high) * (1 - position) ** 2.5
        hope = low + (high - low) * position**2.5
        if high < low - 0.1:  # or that it is a cap on the speed, which eases with fewer workers
            cap = self._modelled[nearest(above)] * math.exp(high) * (above / workers) ** 0.3
            hope = max(hope, min(low, math.log(cap / self._modelled[settings])))
        return hope

    def _starved(self, settings: Settings) -> bool:
        timing = self.timings[settings][-1]
        waited = timing.wait - timing.receive > 0.1 * timing.period
        return waited and not self.hangs_on_cores(settings)

    def hangs_on_cores(self, settings: Settings) -> bool:
        """Then its speed wanders with theirs, by more than one trial shows."""
        timing = self.timings[settings][-1]
        read = fmean([cpu for cpu, _ in timing.reads] or [0.0]) + timing.send_cpu
        main = timing.step_cpu + timing.receive_cpu + (0 if settings.queued else read)
        per_worker = read / settings.num_workers if settings.queued else 0.0
        everything = (timing.step_cpu + timing.receive_cpu + read) / self.limits.cores
        return max(main, per_worker, everything) > 0.7 * timing.period

    def is_strained(self, settings: Settings) -> bool:
        """A lone worker that computes about as long as a single-threaded step. Each is then held
        up by the other's core, where a second worker would even the cores out."""
        if settings.num_workers != 1 or settings.threads != 1 or self.limits.cores < 2:
            return False
        costs = self.costs(settings)
        read = fmean(cpu for cpu, _ in costs.reads) + costs.send_cpu
        step = max(costs.step, costs.device)
        return costs.step_cpu > 0.5 * step and read > 0.8 * step

    def burden(self, settings: Settings) -> float:
        """What a setting must gain, as a fraction, to be worth its processes and memory."""
        workers, given = settings.num_workers, self.given
        depth = abs(math.log2((settings.prefetch_factor or 2) / 2))
        switches = ("in_order", "threads", "pin_memory")
        changed = sum(getattr(settings, knob) != getattr(given, knob) for knob in switches)
        memory = self.forecast.host_bytes(settings) / max(1, self.limits.memory)
        return 0.01 * math.log2(1 + workers) + 0.004 * (depth + changed) + 0.02 * min(1, memory)

    def choose(self, speeds: dict[Settings, float]) -> Settings:
        fastest = max(speeds.values())
        size = min(s.batch_size or 0 for s in speeds if speeds[s] * (1 + BATCH_TIE) >= fastest)
        rivals = [s for s in speeds if (s.batch_size or 0) == size]
        return max(rivals, key=lambda settings: self.merit(settings, speeds[settings]))

    def merit(self, settings: Settings, speed: float) -> float:
        return math.log(speed) - self.burden(settings)

    def is_safe(self, settings: Settings) -> bool:
        """Neither predicted to pass a limit, nor as demanding as a setting that failed."""
        if any(self._rules_out(trial, settings) for trial in self.failed):
            return False
        return self.forecast.exceeded(settings) is None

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
        if failed.pin_memory and trial.failure and re.search(r"\bpin", trial.failure.reason):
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

    def tried(self) -> dict[Settings, float]:
        """The candidates that ran and can be recommended, with their speeds."""
        allowed = set(self.candidates)
        return self.speeds([s for s in self.timings if s in allowed and self.is_safe(s)])
