"""Runs one rank's trials: in children, or in the caller where the step must run there."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from autotune.loaders.plan import draw_plan_from_copy
from autotune.loaders.rebuild import inner_loader
from autotune.loaders.source import Source
from autotune.records import Card, Effort, Failure, Footprint, Settings, Timing
from autotune.trials import tasks
from autotune.trials.failures import failure_of
from autotune.trials.inspector import Check, Inspector
from autotune.trials.janitor import remove_shared_files
from autotune.trials.measure import Consumer, Measurement
from autotune.trials.replay import StepCost
from autotune.trials.step import Calibration, CallerStep, Step
from autotune.trials.supervisor import OUT_OF_TIME, Supervisor, over_limit
from autotune.units import format_bytes

DEVICE_HEADROOM = 0.9
QUICK_STEP = 0.05  # seconds


@dataclass(frozen=True)
class Outcome:
    step: Literal["real", "replay", "none"]
    timing: Timing | None = None
    footprint: Footprint = Footprint()  # noqa: RUF009  (frozen)
    failure: Failure | None = None


@dataclass(frozen=True)
class Stepping:
    """Which step the trials get. With neither `caller` nor `forked`, a wait of `seconds`."""

    caller: CallerStep | None = None
    forked: Step | None = None
    rewind: Any = None
    seconds: float | None = None  # at the loader's own batch size


class Bench:
    def __init__(
        self, source: Source, stepping: Stepping, supervisor: Supervisor, budget: float, copies: int
    ) -> None:
        """`copies` is how many loaders compete in each trial, in place of ranks not yet started."""
        self.source, self.stepping, self.supervisor = source, stepping, supervisor
        self.copies = copies
        self.inspector = Inspector(source, supervisor, budget)
        self.calibrations: dict[tuple[Any, ...], Calibration | Failure] = {}
        self.card: Card | None = None
        self.caller_only = False
        self._batches: dict[int | None, list[bytes]] = {}
        self._cursor = 0

    def look(self) -> Check:
        check = self.inspector.look()
        if plan := self.inspector.plan:
            self._cursor = int(check.survey.indices_read / plan.indices_per_entry) + 1
        return check

    def check_workers(self, workers: int) -> Check:
        return self.inspector.check_workers(workers)

    def stay_in_caller(self) -> Check:
        """For a loader that works nowhere else. Its sampler is drawn from a copy."""
        self.caller_only = True
        if not self.source.stream and self.inspector.plan is None:
            self.inspector.adopt(draw_plan_from_copy(self.source.inner))
        return self.inspector.summary()

    def plan_is_used_up(self) -> bool:
        plan = self.inspector.plan
        return plan is not None and self._cursor >= len(plan.entries)

    def warm_cache(self, settings: Settings, seconds: float) -> None:
        setup = replace(self._setup(settings), start=0)
        self.supervisor.run(
            partial(tasks.read_everything, setup, seconds), self._patience(settings)
        )

    def _setup(self, settings: Settings, copy: int = 0) -> tasks.Setup:
        plan = self.inspector.plan
        apart = copy * len(plan.entries) // self.copies if plan else 0
        return tasks.Setup(
            self.source, settings, self.inspector.workload, plan, self._cursor + apart
        )

    def _patience(self, settings: Settings, expected: float = 0.0) -> float:
        return self.inspector.patience(settings.num_workers, expected, self.source.scale(settings))

    def trial(self, settings: Settings, effort: Effort, real: bool, expected: float) -> Outcome:
        """`real` asks for the step itself rather than its replay, where that is possible.
        `expected` is the longest that a batch has taken so far."""
        caller = self.stepping.caller
        if caller is None:
            return self._in_children(settings, effort, self._step_for_children(settings), expected)
        if self.caller_only:
            return self._in_caller(caller, settings, effort, expected)
        if real and not settings.num_workers:
            self._forget_quick_calibration(caller, settings)
        calibration = self._calibrated(caller, settings, expected)
        if isinstance(calibration, Failure):
            return Outcome("real", failure=calibration)
        if real and settings.num_workers and self.copies == 1:
            outcome = self._in_caller(caller, settings, effort, expected)
        else:
            outcome = self._in_children(settings, effort, calibration.cost, expected)
            footprint = replace(outcome.footprint, device=calibration.device_bytes)
            outcome = replace(outcome, footprint=footprint)
        if outcome.timing and calibration.cost.device:
            # Timed in a loop, a step also waits for the device's queue.
            cost = calibration.cost
            timing = replace(outcome.timing, step=cost.host, step_cpu=cost.cpu, device=cost.device)
            outcome = replace(outcome, timing=timing)
        return outcome

    def _step_for_children(self, settings: Settings) -> Step | StepCost | None:
        if self.stepping.seconds is None:
            return self.stepping.forked
        return StepCost(host=self.stepping.seconds * self.source.scale(settings))

    def _in_children(
        self, settings: Settings, effort: Effort, step: Step | StepCost | None, expected: float
    ) -> Outcome:
        kind: Any = "none" if step is None else "replay" if isinstance(step, StepCost) else "real"
        effort = replace(effort, steps=None)
        jobs = [
            partial(
                tasks.run_trial, self._setup(settings, copy), effort, step, self.stepping.rewind
            )
            for copy in range(self.copies)
        ]
        results = self.supervisor.run_together(jobs, self._patience(settings, expected))
        if isinstance(results[0], Failure):
            self._cursor += settings.queued + 1
            return Outcome(kind, failure=results[0])
        self._cursor += max(used for _, _, used in results)
        return self._held_to_limit(
            slowest([Outcome(kind, t, f) for t, f, _ in results], self.copies)
        )

    def _held_to_limit(self, outcome: Outcome) -> Outcome:
        used, limits = outcome.footprint.host, self.supervisor.limits
        if used <= limits.memory:
            return outcome
        return replace(outcome, timing=None, failure=over_limit(used, limits))

    def _forget_quick_calibration(self, caller: CallerStep, settings: Settings) -> None:
        """Else every confirmation against the replay would share one calibration's error."""
        known = self.calibrations.get(settings.family)
        if isinstance(known, Calibration):
            cost, largest = known.cost, caller.team.largest
            if (
                largest(cost.cpu - cost.host / 2) > 0
                and largest(cost.host + cost.device) < QUICK_STEP
            ):
                del self.calibrations[settings.family]

    def _calibrated(
        self, caller: CallerStep, settings: Settings, expected: float
    ) -> Calibration | Failure:
        key = settings.family
        if key in self.calibrations:
            return self.calibrations[key]
        if settings.batch_size not in self._batches:
            task = partial(tasks.load_batches, self._setup(settings))
            loaded = self.supervisor.run(task, self._patience(settings, expected))
            failures = caller.team.exchange(loaded if isinstance(loaded, Failure) else None)
            if failure := next(filter(None, failures), None):
                return failure
            self._batches[settings.batch_size] = loaded[0]
            self._cursor += loaded[1]
        seconds = caller.team.largest(min(3.0, self.inspector.budget / 20))
        found = caller.calibrate(settings, self._batches[settings.batch_size], seconds)
        if isinstance(found, Calibration):
            failures = caller.team.exchange(self._too_tight(caller, settings, found.device_bytes))
            found = next(filter(None, failures), found)
        self.calibrations[key] = found
        return found

    def _too_tight(
        self, caller: CallerStep, settings: Settings, peak: int | None
    ) -> Failure | None:
        """A batch size that the user has not chosen must leave room on the device."""
        capacity = caller.device.capacity_bytes()
        chosen = self.source.has_batch_size and (settings.batch_size or 0) <= (
            self.source.given.batch_size or 0
        )
        if chosen or not peak or not capacity or peak <= DEVICE_HEADROOM * capacity:
            return None
        reason = f"the step reserved {format_bytes(peak)} of {format_bytes(capacity)}: no headroom"
        return Failure("out-of-memory", reason)

    def _in_caller(
        self, caller: CallerStep, settings: Settings, effort: Effort, expected: float
    ) -> Outcome:
        with caller.undone(settings), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create|.*use of fork")
            outcome = self._measure_here(caller, settings, effort, expected)
            self.card = caller.device.card()
        if outcome.failure:
            caller.free_after(outcome.failure)
        return self._held_to_limit(outcome)

    def _measure_here(
        self, caller: CallerStep, settings: Settings, effort: Effort, expected: float
    ) -> Outcome:
        janitor, workers, measurement = self.supervisor.janitor, [], None

        def tell(kind: str, value: Any) -> None:
            if kind == "workers":
                workers.extend(value)
                janitor.watch(value)

        step, sync = caller.step_for(settings), caller.device.synchronize
        consumer = Consumer(step, sync, caller.rewind, tell=tell)
        try:
            setup = self._setup(settings)
            loader, feed = setup.build(pin=True)
            patience = self._patience(settings, expected)
            if settings.num_workers:
                inner_loader(loader).timeout = max(0.1, min(patience, self.supervisor.remaining()))
            measurement = Measurement(
                loader, settings, setup.workload, feed, effort, consumer, janitor.scratch
            )
            timing, footprint = measurement.run()
            self._cursor += feed.entries_used if feed else 0
            return Outcome("real", timing, replace(footprint, device=caller.device.peak_bytes()))
        except Exception as error:
            failure = failure_of(error)
        finally:
            remove_shared_files(workers)
            janitor.watch(())
        if effort.steps and (batches := self._batches.get(settings.batch_size)):
            if failure.state not in ("step-error", "out-of-memory"):
                left = effort.steps - (measurement.steps if measurement else 0)
                caller.keep_pace(settings, batches[0], left)
        ran_out = failure.state == "timeout" and self.supervisor.remaining() <= 0
        return Outcome("real", failure=OUT_OF_TIME if ran_out else failure)


def slowest(outcomes: list[Outcome], on_node: int) -> Outcome:
    """Of loaders that ran together: any failure, else the slowest speed and the most memory."""
    if failed := [outcome for outcome in outcomes if outcome.failure]:
        return min(failed, key=lambda outcome: outcome.failure == OUT_OF_TIME)
    worst = min(outcomes, key=lambda o: o.timing.samples_per_second if o.timing else 0)
    assert worst.timing
    # Ranks cannot tell each other from other programs.
    timing = replace(worst.timing, other_cores=0.0) if on_node > 1 else worst.timing
    footprint = max((outcome.footprint for outcome in outcomes), key=lambda f: f.host)
    return replace(worst, timing=timing, footprint=footprint)
