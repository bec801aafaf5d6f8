"""What the search drives: each check and trial on every rank at once, as one result."""

import logging
import multiprocessing
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar, cast

from autotune.checks.clearance import Clearance
from autotune.checks.crossing import loop_writes
from autotune.checks.preflight import EMPTY, Check
from autotune.checks.same_stream import unverified_stream
from autotune.errors import TuneError
from autotune.fast.options import FastOptions
from autotune.fast.sample_survey import none_because
from autotune.fast.survey import HELD_BACK
from autotune.machine.rank_group import RankGroup
from autotune.machine.ranks import node_name
from autotune.process.failures import needs_caller
from autotune.schema.records import (
    Effort,
    Failure,
    Finding,
    Limits,
    RankResult,
    Run,
    Settings,
    Stage,
    Timing,
    Trial,
    Workload,
)
from autotune.schema.wording import describe_trial
from autotune.tuning.executor import TrialExecutor, slowest

log = logging.getLogger(__name__)

Answer = TypeVar("Answer")
Command = Callable[[TrialExecutor], Answer]  # must pickle


class RankRunner:
    """Lives on rank 0. The other ranks `follow` its commands."""

    def __init__(
        self,
        executor: TrialExecutor,
        group: RankGroup,
        given: Settings,
        on_trial: Callable[[Trial], None],
    ) -> None:
        self.executor, self.group, self.given, self.on_trial = executor, group, given, on_trial
        self.workload = Workload()
        self.clearance = Clearance()
        self.pinned = given
        self.cold = self.warmed = False
        self._places: list[tuple[str, Limits]] = []  # of each rank
        self._now = executor.supervisor.clock.now
        self._timed: list[tuple[Settings, Timing]] = []
        self._waiting: dict[Settings, list[float]] = {}  # of each rank, in the last trial
        self._checked: dict[int, bool] = {}  # by worker count: whether the check could run

    def remaining(self) -> float:
        return self.executor.supervisor.remaining()

    def permits(self, settings: Settings) -> bool:
        return self.clearance.permits(settings, self.given, self.pinned)

    def _everywhere(self, command: Command[Answer]) -> list[Answer]:
        self.group.exchange(command)
        answers = _run_command(self.executor, self.group, command)
        for answer in answers:
            if isinstance(answer, TuneError):
                raise answer
        return cast(list[Answer], answers)

    def _announce(self, trial: Trial) -> Trial:
        log.debug("%s", describe_trial(trial))
        self.on_trial(trial)
        return trial

    def _check(self, workers: int, command: Command[Check]) -> list[Trial]:
        """Returns the check as a trial, if it failed to run."""
        began, checks = self._now(), self._everywhere(command)
        shards = [w.shards for w in (self.workload, *(c.workload for c in checks)) if w.shards]
        self.workload = replace(
            checks[0].workload, shards=min(shards, default=None), shortcuts=self.workload.shortcuts
        )
        for check in checks:
            self.clearance.add(check.clearance)
            self.cold |= check.cold
        if any(check.failure and check.failure.cause == "writes" for check in checks):
            self._everywhere(TrialExecutor.note_writes)
            return []
        settings = self.given.change(num_workers=workers, pin_memory=False)
        return [
            self._announce(Trial(settings, "probe", self._now() - began, "none", failure=failure))
            for failure in [check.failure for check in checks if check.failure][:1]
        ]

    def profile_without_workers(self) -> list[Trial]:
        """Before the space is laid out: how long an epoch is, and where the loader can run."""
        failed = self._check(0, TrialExecutor.profile_without_workers)
        if failed and (failure := failed[0].failure):
            if needs_caller(failure) and not self._stay_in_caller(failure):
                failed = []
            elif failure.cause == "empty" and not self.given.num_workers:
                raise TuneError(EMPTY)
            elif failure.state == "out-of-time":
                raise TuneError("The time_budget ran out before the first trial. Raise it.")
            elif not self.workload.stream and self.executor.preflight.plan is None:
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
        return failed

    def _stay_in_caller(self, failure: Failure) -> list[Trial]:
        if failed := self._check(0, partial(TrialExecutor.stay_in_caller, failure=failure)):
            return failed
        message = (
            f"This loader does not work in a child process ({failure.reason}), so it was timed"
            " in yours, and gets no more workers. Keep the dataset and collate_fn in ordinary"
            " memory and picklable to let workers be searched."
        )
        self.clearance.add(Clearance(findings=[Finding("caller-only", message)]))
        self.clearance.trusted = {self.given.num_workers}
        if failure.cause == "inherited":  # workers that share a connection are known to do harm
            self.clearance.trusted, self.clearance.max_workers = None, 0
        return []

    def check_first_workers(self, counts: Sequence[int]) -> list[Trial]:
        """Check the data under one of these counts. A stream gets more, to show its shards."""
        counts = [c for c in counts if c and self.permits(self.given.change(num_workers=c))]
        failed: list[Trial] = []
        if self.executor.skips_checks or not counts:
            return failed
        first = max(4, self.given.num_workers) if self.workload.stream else 2
        order = sorted({*counts, 1, 2}, key=lambda count: (abs(count - first), count))
        for count in dict.fromkeys([*order[:2], min(counts)]):
            failed += self.check_data(count)
            if self._checked[count] or self.remaining() <= 0:
                break
        return failed

    def check_data(self, workers: int) -> list[Trial]:
        """Check that workers leave the data as it is: once, or for a stream once per count."""
        covered = not self.workload.stream and any(self._checked.values())
        if not workers or covered or self.executor.skips_checks or workers in self._checked:
            return []
        failed = self._check(workers, partial(TrialExecutor.check_workers, workers=workers))
        self._checked[workers] = not failed
        if failed and failed[0].state == "out-of-time" and self.workload.stream:
            has_init = self.executor.source.inner.worker_init_fn is not None
            self.clearance.add(unverified_stream("time ran out", self.given, has_init))
        return failed

    def survey(self, fast_options: FastOptions) -> None:
        """After the check of the first workers. A shortcut needs every rank to have it."""
        each = [none_because(HELD_BACK)]
        if not self.executor.skips_checks:
            why, workers = HELD_BACK * self.clearance.doubts_the_reads, any(self._checked.values())
            each = self._everywhere(
                partial(
                    TrialExecutor.survey,
                    fast_options=fast_options,
                    may_use_workers=workers and not why,
                    why_no_samples=why,
                )
            )
        found = min(each, key=lambda one: (len(one.offered), one.room))
        self.workload = replace(self.workload, shortcuts=found)

    def run(self, settings: Settings, effort: Effort, stage: Stage) -> Trial:
        began = self._now()
        expected = max((t.period * max(1, t.active_workers) for _, t in self._timed), default=0.0)
        if self.group.size > 1:
            effort = self._in_lockstep(settings, effort)
        command = partial(
            TrialExecutor.trial,
            settings=settings,
            effort=effort,
            first_epoch=stage == "first-epoch",
        )
        outcomes = self._everywhere(
            partial(command, real=stage in ("confirm", "first-epoch"), expected=expected)
        )
        outcome = slowest(outcomes, self.executor.supervisor.limits.ranks)
        timing, failure = outcome.timing, outcome.failure
        writes = [path for one in outcomes for path in one.step_writes]
        if writes and not self.given.num_workers:
            self.clearance.add(loop_writes(writes))
        if failure and self.group.size > 1:
            rank = outcomes.index(outcome)
            failure = replace(failure, reason=f"{failure.reason} (rank {rank})")
        if timing and self.workload.stream and 0 < timing.active_workers < settings.num_workers:
            self.workload = replace(self.workload, shards=timing.active_workers)
        seconds = self._now() - began
        trial = Trial(settings, stage, seconds, outcome.step, timing, outcome.footprint, failure)
        self._announce(trial)
        if timing:
            self._timed.append((settings, timing))
            self._waiting[settings] = [one.timing.waiting for one in outcomes if one.timing]
        return trial

    def tightest_limits(self) -> Limits:
        """All ranks get the same settings, so those must fit the one that has the least."""
        self._places = self._everywhere(_place)
        each = [limits for _, limits in self._places]
        cores, memory = min(each, key=lambda one: one.cores), min(each, key=lambda one: one.memory)
        shared = [one.shared_memory for one in each if one.shared_memory is not None]
        files = [one.open_files for one in each if one.open_files is not None]
        return replace(
            memory,
            cores=cores.cores,
            cores_source=cores.cores_source,
            shared_memory=min(shared, default=None),
            open_files=min(files, default=None),
            ranks=each[0].ranks,
        )

    def rank_results(self, chosen: Settings) -> tuple[RankResult, ...]:
        waiting, before = self._waiting[chosen], self._waiting.get(self.given)
        return tuple(
            RankResult(
                rank, node, limits.cores, chosen, waiting[rank], before[rank] if before else None
            )
            for rank, (node, limits) in enumerate(self._places if self.group.size > 1 else ())
        )

    def warm_cache_if_due(self, settings: Settings) -> bool:
        """With no unread samples left, all trials from here on must read cached ones."""
        if not self.cold or self.warmed or not any(self._everywhere(TrialExecutor.plan_is_used_up)):
            return False
        log.debug("no unread samples are left: filling the cache, and starting over")
        settings, seconds = settings.change(batch_size=self.given.batch_size), self.remaining() / 3
        self._everywhere(partial(TrialExecutor.warm_cache, settings=settings, seconds=seconds))
        self.warmed = True
        return True

    def _in_lockstep(self, settings: Settings, effort: Effort) -> Effort:
        """A step that synchronises the ranks must run equally often on all."""
        alike = [run for run in self._timed if run[0] == settings] or self._timed
        period = alike[-1][1].period if alike else 0.1
        wanted = settings.queued + max(2 * settings.num_workers, effort.min_seconds / period)
        return replace(effort, steps=max(2, int(min(wanted + 4, effort.cutoff_seconds / period))))


def _place(executor: TrialExecutor) -> tuple[str, Limits]:
    return node_name(), executor.supervisor.limits


def _run_command(
    executor: TrialExecutor, group: RankGroup, command: Command[object]
) -> list[object]:
    try:
        answer = command(executor)
    except TuneError as error:
        answer = error
    try:
        return group.exchange(answer)
    except TuneError as error:
        if failure := getattr(answer, "failure", None):
            raise TuneError(
                f"{error}\nOn this rank: {failure.traceback or failure.reason}"
            ) from None
        raise


def follow(executor: TrialExecutor, group: RankGroup) -> Run | TuneError:
    """On every rank but 0: run its commands, and return what it concludes."""
    while not isinstance(message := group.exchange(cast(object, None))[0], Run | TuneError):
        _run_command(executor, group, cast(Command[object], message))
    return message
