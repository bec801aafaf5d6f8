"""Runs one rank's trials: in children, or in the caller where the step must run there."""

import logging
import warnings
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

from autotune.checks.clearance import Clearance
from autotune.checks.preflight import Check, Preflight
from autotune.fast.options import FastOptions
from autotune.loaders.describe import start_method
from autotune.loaders.index_plan import draw_plan_from_copy
from autotune.loaders.rebuild import has_wrapper, inner_loader
from autotune.loaders.source import Source
from autotune.machine.ranks import process_group
from autotune.measure import child_tasks
from autotune.measure.card_watch import CardWatch
from autotune.measure.trial_loop import Consumer, TrialLoop
from autotune.platform import system
from autotune.process.cleanup import remove_shared_files
from autotune.process.failures import failure_of, needs_caller
from autotune.process.messages import Message, WorkersStarted
from autotune.process.quarantine import Quarantine
from autotune.process.quiet_context import QuietContext
from autotune.process.supervisor import OUT_OF_TIME, Supervisor, over_limit
from autotune.schema.records import (
    Card,
    Effort,
    Failure,
    Footprint,
    Settings,
    Shortcuts,
    StepKind,
    Timing,
)
from autotune.step.calibration import Step, StepCost
from autotune.step.in_caller import Calibration, CallerStep
from autotune.tuning.caller_reads import hangs_here_too, refuse_unless_requests
from autotune.tuning.device_room import too_tight
from autotune.tuning.shortcut_trials import ShortcutTrials
from autotune.tuning.step_placement import StepPlacement
from autotune.tuning.wrapped_step import WrappedStep
from search_spaces.knobs import Value

log = logging.getLogger(__name__)

CALIBRATION_SECONDS = 3.0


@dataclass(frozen=True)
class Outcome:
    step: StepKind
    timing: Timing | None = None
    footprint: Footprint = Footprint()  # noqa: RUF009  (frozen)
    failure: Failure | None = None
    step_writes: tuple[str, ...] = ()  # to what reads use


class TrialExecutor:
    def __init__(
        self,
        source: Source,
        placement: StepPlacement,
        supervisor: Supervisor,
        budget: float,
        copies: int,
    ) -> None:
        """`copies` is how many loaders compete in each trial, in place of ranks not yet started."""
        self.source, self.placement, self.supervisor = source, placement, supervisor
        self.copies = copies
        self.preflight = Preflight(source, supervisor, budget)
        self.shortcuts = ShortcutTrials(self.preflight)
        self.calibrations: dict[tuple[Value, ...], Calibration | Failure] = {}
        self.cards: dict[Settings, Card] = {}
        self.caller_only = self._writes_files = False
        self._batches: dict[int | None, list[bytes]] = {}
        self._cursor = 0
        # A wrapper may talk to the other ranks, which no child can.
        self._bare = bool(process_group()) and has_wrapper(source.loader)

    def profile_without_workers(self) -> Check:
        check = self.preflight.profile_without_workers()
        if plan := self.preflight.plan:
            self._cursor = int(self.preflight.profile.indices_read / plan.indices_per_entry) + 1
        return check

    def note_writes(self) -> None:
        """Reads write files, so no check can run, and trials must end between reads."""
        self._writes_files = True

    @property
    def skips_checks(self) -> bool:
        return self.caller_only or self._writes_files

    def survey(
        self, fast_options: FastOptions, may_use_workers: bool, why_no_samples: str
    ) -> Shortcuts:
        self.shortcuts.may_use_workers = may_use_workers
        return self.shortcuts.survey(fast_options, why_no_samples)

    def check_workers(self, workers: int) -> Check:
        return self.preflight.check_workers(workers)

    def stay_in_caller(self, failure: Failure) -> Check:
        """For a loader that works nowhere else. Its sampler is drawn from a copy."""
        preflight, stream = self.preflight, self.source.stream
        if not stream and preflight.plan is None:
            preflight.adopt(draw_plan_from_copy(self.source.inner))
        if failure.cause == "inherited":
            refuse_unless_requests(self.supervisor.used, self.source)
        placement = self.placement.in_caller()
        if placement is None or (failure.cause == "deadlock" and hangs_here_too(preflight)):
            return Check(preflight.workload, Clearance(), failure)
        self.placement, self.caller_only = placement, True
        return Check(preflight.workload, Clearance())

    def plan_is_used_up(self) -> bool:
        plan = self.preflight.plan
        return plan is not None and self._cursor >= len(plan.entries)

    def warm_cache(self, settings: Settings, seconds: float) -> None:
        setup = replace(self._setup(settings), start=0)
        self.supervisor.run(
            partial(child_tasks.read_everything, setup, seconds), self._patience(settings)
        )

    def _setup(self, settings: Settings, copy: int = 0) -> child_tasks.TrialSetup:
        plan = self.preflight.plan
        apart = copy * len(plan.entries) // self.copies if plan else 0
        setup = child_tasks.TrialSetup(
            self.source, settings, self.preflight.workload, plan, self._cursor + apart, self._bare
        )
        return self.shortcuts.applied_to(replace(setup, writes_files=self._writes_files))

    def _patience(self, settings: Settings, expected: float = 0.0) -> float:
        return self.preflight.patience(settings.num_workers, expected, self.source.scale(settings))

    def trial(
        self,
        settings: Settings,
        effort: Effort,
        real: bool,
        expected: float,
        first_epoch: bool = False,
    ) -> Outcome:
        """`real` asks for the step itself rather than its replay, where that is possible.
        `expected` is the longest that a batch has taken so far."""
        if failure := None if first_epoch else self.shortcuts.prepare(settings):
            return Outcome("none", failure=failure)
        if first_epoch:
            self.shortcuts.forget_samples()
        if self.placement.caller is None:
            step = self._step_for_children(settings)
            outcome = self._in_children(settings, effort, step, expected)
            needs_channel = outcome.failure and outcome.failure.cause == "inherited"
            if not (
                needs_channel and self.placement.forked and (here := self.placement.in_caller())
            ):
                return outcome
            self.placement = here
        assert self.placement.caller
        outcome = self._with_step_here(self.placement.caller, settings, effort, real, expected)
        watched = self.placement.watched
        return replace(outcome, step_writes=watched.writes if watched else ())

    def _with_step_here(
        self, caller: CallerStep, settings: Settings, effort: Effort, real: bool, expected: float
    ) -> Outcome:
        if self.caller_only:
            return self._in_caller(caller, settings, effort, expected)
        calibration = self._calibrated(caller, settings, expected)
        if isinstance(calibration, Failure):
            return Outcome("real", failure=calibration)
        if real and settings.num_workers and self.copies == 1:
            outcome = self._in_caller(caller, settings, effort, expected)
        else:
            outcome = self._in_children(settings, effort, calibration.cost, expected)
        outcome = replace(
            outcome, footprint=replace(outcome.footprint, device=calibration.device_bytes)
        )
        if outcome.timing and calibration.cost.device:
            # Timed in a loop, a step also waits for the device's queue.
            cost = calibration.cost
            timing = replace(outcome.timing, step=cost.host, step_cpu=cost.cpu, device=cost.device)
            outcome = replace(outcome, timing=timing)
        return outcome

    def _step_for_children(self, settings: Settings) -> Step | StepCost | None:
        if self.placement.seconds is None:
            return self.placement.forked
        return StepCost(host=self.placement.seconds * self.source.scale(settings))

    def _in_children(
        self, settings: Settings, effort: Effort, step: Step | StepCost | None, expected: float
    ) -> Outcome:
        kind: StepKind = (
            "none" if step is None else "replay" if isinstance(step, StepCost) else "real"
        )
        effort = replace(effort, steps=None)
        jobs = [
            partial(
                child_tasks.run_trial,
                self._setup(settings, copy),
                effort,
                step,
                self.placement.rewind,
            )
            for copy in range(self.copies)
        ]
        results = self.supervisor.run_together(jobs, self._patience(settings, expected))
        if isinstance(results, Failure):
            self._cursor += settings.queued + 1
            return Outcome(kind, failure=results)
        self._cursor += max(result.entries_used for result in results)
        return self._held_to_limit(
            slowest([Outcome(kind, t, f, None, writes) for t, f, _, writes in results], self.copies)
        )

    def _held_to_limit(self, outcome: Outcome) -> Outcome:
        used, limits = outcome.footprint.host, self.supervisor.limits
        if used <= limits.memory:
            return outcome
        return replace(outcome, timing=None, failure=over_limit(used, limits))

    def calibration_like(self, settings: Settings) -> Calibration | None:
        found = self.calibrations.get(settings.step_knobs)
        return found if isinstance(found, Calibration) else None

    def _calibrated(
        self, caller: CallerStep, settings: Settings, expected: float
    ) -> Calibration | Failure:
        key = settings.step_knobs
        if key in self.calibrations:
            return self.calibrations[key]
        is_chosen = self.source.has_batch_size and settings.size <= self.source.given.size
        capacity = None if is_chosen else caller.device.capacity_bytes()
        if settings.batch_size not in self._batches:
            loaded = self._load_batches(settings, expected)
            if failure := caller.group.first(loaded if isinstance(loaded, Failure) else None):
                return failure
            assert not isinstance(loaded, Failure)
            self._batches[settings.batch_size] = loaded[0]
            self._cursor += loaded[1]
        seconds = caller.group.largest(min(CALIBRATION_SECONDS, self.preflight.budget / 20))
        open_step = partial(self._step_for_loaded_batches, caller, settings)
        found = caller.calibrate(open_step, settings, self._batches[settings.batch_size], seconds)
        if isinstance(found, Calibration):
            capacity = capacity and caller.device.capacity_bytes()
            found = caller.group.first(too_tight(found.device_bytes, capacity)) or found
        self.calibrations[key] = found
        return found

    def _load_batches(
        self, settings: Settings, expected: float
    ) -> tuple[list[bytes], int] | Failure:
        task = partial(child_tasks.load_batches, self._setup(settings))
        loaded = self.supervisor.run(task, self._patience(settings, expected))
        if isinstance(loaded, Failure) and needs_caller(loaded):
            if not (self._bare or self._batches) and has_wrapper(self.source.loader):
                log.debug("children load without the wrapper: %s", loaded.reason)
                self._bare = True
                return self._load_batches(settings, expected)
        return loaded

    def _step_for_loaded_batches(
        self, caller: CallerStep, settings: Settings
    ) -> AbstractContextManager[Step]:
        step = caller.step_for(settings)
        setup = replace(self._setup(settings.change(num_workers=0)), bare=False)
        return WrappedStep(setup, step) if self._bare else nullcontext(step)

    def _in_caller(
        self, caller: CallerStep, settings: Settings, effort: Effort, expected: float
    ) -> Outcome:
        with (
            caller.restoring_state(settings),
            caller.device.card_reader() as read_card,
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "This DataLoader will create|.*use of fork")
            step = CardWatch(caller.step_for(settings), read_card, self.supervisor.clock)
            outcome = self._measure_here(caller, step, settings, effort, expected)
            self.cards |= {settings: step.card} if step.card else {}
            caller.recover_from(outcome.failure)
        return self._held_to_limit(outcome)

    def _measure_here(
        self, caller: CallerStep, step: Step, settings: Settings, effort: Effort, expected: float
    ) -> Outcome:
        cleanup, workers, measurement = self.supervisor.cleanup, [], None

        def tell(message: Message) -> None:
            if isinstance(message, WorkersStarted):
                workers.extend(message.pids)
                cleanup.watch(message.pids)

        consumer = Consumer(
            step,
            caller.device.synchronize,
            caller.rewind,
            tell=tell,
            ends_between_reads=self._writes_files,
        )
        try:
            setup = replace(self._setup(settings), bare=False)
            measurement = TrialLoop(
                partial(setup.build, pin=True),
                settings,
                setup.workload,
                effort,
                consumer,
                cleanup.scratch,
                self.supervisor.clock,
            )
            if settings.num_workers:
                inner, patience = (
                    inner_loader(measurement.loader),
                    self._patience(settings, expected),
                )
                inner.timeout = max(0.1, min(patience, self.supervisor.remaining()))
                if system.FORKS and start_method(inner) == "fork":
                    inner.multiprocessing_context = QuietContext(Quarantine())
            timing, footprint = measurement.run()
            self._cursor += measurement.entries_used
            return Outcome("real", timing, replace(footprint, device=caller.device.peak_bytes()))
        except Exception as error:
            failure = failure_of(error)
        finally:
            remove_shared_files(workers)
            cleanup.watch(())
        if effort.steps and (batches := self._batches.get(settings.batch_size)):
            if not failure.is_the_steps:
                left = effort.steps - (measurement.steps if measurement else 0)
                with self._step_for_loaded_batches(caller, settings) as step:
                    caller.run_remaining_steps(step, batches[0], left)
        ran_out = failure.state == "timeout" and self.supervisor.remaining() <= 0
        return Outcome("real", failure=OUT_OF_TIME if ran_out else failure)


def slowest(outcomes: list[Outcome], on_node: int) -> Outcome:
    """Of loaders that ran together: any failure, else the slowest speed and the most memory."""
    if failed := [outcome for outcome in outcomes if outcome.failure]:
        return min(failed, key=lambda outcome: outcome.failure == OUT_OF_TIME)
    timings = [outcome.timing for outcome in outcomes if outcome.timing]
    # Ranks that step together are equally fast. The others' steps include waiting for this one.
    timing = max(timings, key=lambda timing: timing.wait)
    timing = replace(timing, samples_per_second=min(t.samples_per_second for t in timings))
    if on_node > 1:  # ranks cannot tell each other from other programs
        timing = replace(timing, other_cores=0.0)
    footprint = max((outcome.footprint for outcome in outcomes), key=lambda f: f.host)
    return replace(outcomes[0], timing=timing, footprint=footprint)
