"""What the search drives: every rank's bench at once, with one record of the trials."""

from __future__ import annotations

import multiprocessing
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from autotune.errors import TuneError
from autotune.records import Effort, Failure, Finding, Settings, Stage, Trial, Workload
from autotune.trials.bench import Bench, Outcome, slowest
from autotune.trials.failures import needs_caller
from autotune.trials.inspector import EMPTY, Check
from autotune.trials.integrity import Clearance, unverified_stream
from autotune.trials.team import Team


class TeamRunner:
    """Lives on rank 0. The other ranks `follow` its commands."""

    def __init__(
        self, bench: Bench, team: Team, given: Settings, on_trial: Callable[[Trial], None]
    ) -> None:
        self.bench, self.team, self.given, self.on_trial = bench, team, given, on_trial
        self.workload = Workload()
        self.clearance = Clearance()
        self.trials: list[Trial] = []
        self.pinned = given
        self.cold = self.warmed = False
        self._comparable_from = 0
        self._checked: dict[int, bool] = {}

    @property
    def history(self) -> list[Trial]:
        """The trials that met the cache in the same state, and all that failed."""
        return [t for i, t in enumerate(self.trials) if i >= self._comparable_from or t.failure]

    def remaining(self) -> float:
        return self.bench.supervisor.remaining()

    def permits(self, settings: Settings) -> bool:
        return self.clearance.permits(settings, self.given, self.pinned)

    def _everywhere(self, name: str, *arguments: Any) -> list[Any]:
        self.team.exchange((name, arguments))
        results = _obey(self.bench, self.team, name, arguments)
        for result in results:
            if isinstance(result, TuneError):
                raise result
        return results

    def _record(self, trial: Trial) -> Trial:
        self.on_trial(trial)
        self.trials.append(trial)
        return trial

    def _learn(self, workers: int, name: str, *arguments: Any) -> Failure | None:
        began = time.monotonic()
        checks: list[Check] = self._everywhere(name, *arguments)
        shards = [w.shards for w in (self.workload, *(c.workload for c in checks)) if w.shards]
        self.workload = replace(checks[0].workload, shards=min(shards, default=None))
        for check in checks:
            self.clearance.add(check.clearance)
            self.cold |= check.cold
        failure = next((check.failure for check in checks if check.failure), None)
        if failure:
            settings = self.given.change(num_workers=workers, pin_memory=False)
            self._record(
                Trial(settings, "probe", time.monotonic() - began, "none", failure=failure)
            )
        return failure

    def look(self) -> None:
        """Before the space is laid out: how long an epoch is, and where the loader can run."""
        failure = self._learn(0, "look")
        if failure and needs_caller(failure) and self.bench.stepping.caller:
            self.trials.pop()
            self._learn(0, "stay_in_caller")
            message = (
                f"This loader does not work in a child process ({failure.reason}), so it was timed"
                " in yours, with the workers that it has. Keep the dataset and collate_fn on the"
                " CPU and picklable to let workers be searched."
            )
            found = [Finding("caller-only", message)]
            self.clearance.add(Clearance(trusted={self.given.num_workers}, findings=found))
        elif (
            failure and failure.reason == "the loader gave no batch" and not self.given.num_workers
        ):
            raise TuneError(EMPTY)
        elif failure and failure.state == "out-of-time":
            raise TuneError("The time_budget ran out before the first trial. Raise it.")
        elif failure and not self.workload.stream and self.bench.inspector.plan is None:
            raise TuneError(
                f"Could not run the loader's sampler in a child process: {failure.reason}"
                f"\n{failure.traceback}"
            )
        if multiprocessing.current_process().daemon:
            message = (
                "This is a daemonic process, such as a multiprocessing.Pool worker, and cannot"
                " start workers. Use concurrent.futures.ProcessPoolExecutor to lift that."
            )
            self.clearance.add(Clearance(0, findings=[Finding("daemon-process", message)]))

    def clear_workers(self, counts: list[int]) -> None:
        """Check the data under one of these counts. A stream gets more, to show its shards."""
        counts = [c for c in counts if c and self.permits(self.given.change(num_workers=c))]
        if self.bench.caller_only or not counts:
            return
        first = max(4, self.given.num_workers) if self.workload.stream else 2
        order = sorted({*counts, 1, 2}, key=lambda count: (abs(count - first), count))
        for count in dict.fromkeys([*order[:2], min(counts)]):
            self.verify(count)
            if self._checked[count] or self.remaining() <= 0:
                return

    def verify(self, workers: int) -> bool:
        """Whether this count leaves the data as it was. A stream is checked for each anew."""
        covered = not self.workload.stream and any(self._checked.values())
        if workers and not (covered or self.bench.caller_only or workers in self._checked):
            failure = self._learn(workers, "check_workers", workers)
            self._checked[workers] = failure is None
            if failure and failure.state == "out-of-time" and self.workload.stream:
                has_init = self.bench.source.inner.worker_init_fn is not None
                self.clearance.add(unverified_stream("time ran out", self.given, has_init))
        return self.permits(self.given.change(num_workers=workers, persistent_workers=False))

    def run(self, settings: Settings, effort: Effort, stage: Stage) -> Trial:
        began = time.monotonic()
        timings = [t.timing for t in self.trials if t.timing]
        expected = max((t.period * max(1, t.active_workers) for t in timings), default=0.0)
        if self.team.size > 1:
            effort = self._in_lockstep(settings, effort)
        real = stage == "confirm"
        outcomes: list[Outcome] = self._everywhere("trial", settings, effort, real, expected)
        outcome = slowest(outcomes, self.bench.supervisor.limits.ranks)
        timing, failure = outcome.timing, outcome.failure
        if failure and self.team.size > 1:
            rank = outcomes.index(outcome)
            failure = replace(failure, reason=f"{failure.reason} (rank {rank})")
        if timing and self.workload.stream and 0 < timing.active_workers < settings.num_workers:
            self.workload = replace(self.workload, shards=timing.active_workers)
        seconds = time.monotonic() - began
        trial = Trial(settings, stage, seconds, outcome.step, timing, outcome.footprint, failure)
        self._record(trial)
        if self.cold and not self.warmed and timing and any(self._everywhere("plan_is_used_up")):
            self._start_over_warm(settings)
        return trial

    def _start_over_warm(self, settings: Settings) -> None:
        """No unread samples are left, so from here on all trials read cached ones."""
        settings = settings.change(batch_size=self.given.batch_size)
        self._everywhere("warm_cache", settings, self.remaining() / 3)
        self.warmed, self._comparable_from = True, len(self.trials)

    def _in_lockstep(self, settings: Settings, effort: Effort) -> Effort:
        """A step that synchronises the ranks must run equally often on all."""
        periods = [t.timing.period for t in self.trials if t.timing and t.settings == settings]
        periods = periods or [t.timing.period for t in self.trials if t.timing] or [0.1]
        wanted = settings.queued + max(2 * settings.num_workers, effort.min_seconds / periods[-1])
        steps = max(2, int(min(wanted + 4, effort.cutoff_seconds / periods[-1])))
        return replace(effort, steps=steps)


def _obey(bench: Bench, team: Team, name: str, arguments: tuple[Any, ...]) -> list[Any]:
    try:
        result = getattr(bench, name)(*arguments)
    except TuneError as error:
        result = error
    try:
        return team.exchange(result)
    except TuneError as error:
        if failure := getattr(result, "failure", None):
            raise TuneError(
                f"{error}\nOn this rank: {failure.traceback or failure.reason}"
            ) from None
        raise


def follow(bench: Bench, team: Team) -> Any:
    """On every rank but 0: run its commands, and return what it concludes."""
    while True:
        name, arguments = team.exchange(None)[0]
        if name is None:
            return arguments
        _obey(bench, team, name, arguments)
