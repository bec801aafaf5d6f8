"""Decides which settings one loader runs with, from the trials that its training loop gives."""

from __future__ import annotations

import logging
import math
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from autotune.cache import entry_in
from autotune.engine.passes import MakeIterator
from autotune.fast.options import open_knobs
from autotune.live import choices, growth, outcome, tuners
from autotune.live.announce import Publisher
from autotune.live.audit import Auditor
from autotune.live.checks import LiveChecks, Verdict
from autotune.live.drift import DriftDetector
from autotune.live.head_start import HeadStart
from autotune.live.identity import Rebuilds
from autotune.live.pass_log import PassLog
from autotune.live.program_time import ProgramTime
from autotune.live.reporter import Reporter
from autotune.live.rounds import Rounds
from autotune.live.run_directory import RunDirectory
from autotune.live.shortcuts import LiveShortcuts
from autotune.live.stopwatch import Stopwatch, at_one_batch_size
from autotune.live.switch_price import SwitchPrice, fit_side_by_side
from autotune.live.watch import Watch
from autotune.loaders.index_plan import IndexPlan
from autotune.loaders.rebuild import settings_of
from autotune.loaders.torch_internals import is_intercepted
from autotune.machine.clock import SYSTEM_CLOCK, Clock
from autotune.machine.fingerprint import take_fingerprint
from autotune.machine.limits import read_limits
from autotune.machine.ranks import process_group
from autotune.model.memory import MemoryForecast
from autotune.schema.files import PathLike
from autotune.schema.records import (
    Effort,
    Finding,
    Limits,
    Settings,
    Shortcuts,
    Trial,
    Workload,
)
from autotune.schema.wording import describe_settings, describe_trial
from autotune.search.policy import DEFAULT_POLICY, SearchPolicy
from autotune.search.proposals import propose
from autotune.state.probes import is_within
from autotune.state.walk import ReadWalk
from search_spaces import SearchSpace

log = logging.getLogger(__name__)

OUTRUN = 3  # times the batches


class LiveTuner:
    is_configured = restarts_on_a_change = False  # see ConfiguredTuner

    def __init__(
        self,
        cache: PathLike | None,
        memory_limit: int | None,
        policy: SearchPolicy = DEFAULT_POLICY,
        clock: Clock = SYSTEM_CLOCK,
        space: SearchSpace | None = None,
        exact: bool = False,
    ) -> None:
        self.space, self.is_exact = space or SearchSpace(), exact
        self._cache, self.memory_limit = cache, memory_limit
        self.policy, self.clock, self.pid = policy, clock, os.getpid()
        self.opening = threading.RLock()  # held by the thread that opens a pass
        self.trials: list[Trial] = []
        self.has_started = self.settled = self.is_held_for_safety = False
        self.is_seeded = True  # batch by batch; False where the loader is never given other workers
        self.why_untuned: str | None = None  # why the loader stays as it was given
        self.reserved = 0  # of the memory that all loaders of the process share
        self.drift: DriftDetector | None = None
        self.price = SwitchPrice()  # of moving to `wanted`
        self.passes, self.time = PassLog(), ProgramTime(clock)
        self.stopwatch, self.rebuilds = Stopwatch(), Rebuilds()
        self.shortcuts, self.auditor = LiveShortcuts(self.space), Auditor(policy, clock)
        self.checks = LiveChecks(policy.live_preflight_seconds, clock)
        self.head_start: HeadStart | None = None  # until the first checks are in
        self.is_unchecked = False  # since then, or since a refusal: the passes are untuned ones
        self._early: Trial | None = None  # of the head start, for a program that ends with no other
        self._rounds, self._growth = Rounds(policy), growth.BatchGrowth()
        self.adds_workers = True  # False once the probe has shown that they would not pay
        self._since = self.retunes = self._batches_when_settled = 0

    def start(self, loader: DataLoader, workload: Workload, why_untuned: str | None) -> None:
        """At the first epoch."""
        self.given = self.wanted = settings_of(loader)
        self.workload, self.why_untuned, self.began = workload, why_untuned, self.clock.now()
        others = tuners.sharing_with(self)
        self._limits: Limits = others[0]._limits if others else read_limits(self.memory_limit)
        self.fingerprint = take_fingerprint(loader)
        self.has_started, self.is_seeded = True, not why_untuned
        tuners.add(self)
        if self.space.num_workers in ("keep", (self.given.num_workers,)) and not workload.stream:
            self.is_exact = True  # seeding batches serves only to make the count not matter
        self.shortcuts.keeps_writes = self.is_exact and self.given.num_workers > 0
        publisher = Publisher(loader, self.fingerprint.dataset, self.clock)
        self.reporter = Reporter(publisher, self._cache_entry())
        if run := self.reporter.cached_run(self.limits):
            self.workload, self.trials = run.workload, list(run.trials)
            self.wanted, self.reserved = run.recommended.settings, run.recommended.host_memory_bytes
            self._settle()
            self.reporter.publish(self, run)

    def _cache_entry(self) -> Path | None:
        if self._cache is None or self.why_untuned:
            return None
        identity = ("adaptive", self.fingerprint, self.given, self.memory_limit)
        other_space = [self.space] if self.space != SearchSpace() else []
        return entry_in(self._cache, *identity, *other_space, *["exact"] * self.is_exact)

    @property
    def limits(self) -> Limits:
        taken = sum(tuner.reserved for tuner in tuners.sharing_with(self))
        return replace(self._limits, memory=max(0, self._limits.memory - taken))

    def open_untuned(self, loader: DataLoader, make: MakeIterator) -> Iterator[Any]:
        """In place of `make(loader)`, for a pass whose settings no search decides."""
        if get_worker_info() or is_intercepted(loader):
            return make(loader)
        return self.shortcuts.open_untuned(loader, make, self.limits if self.has_started else None)

    def begin_epoch(self) -> bool:
        """True for a loop that takes a batch or two from each iterator: too few for workers."""
        self.passes.begin()
        self.time.begin_pass()
        is_brief = self.passes.were_brief(self.policy.brief_batches)
        return is_brief and not self.given.persistent_workers

    def needs_preflight(self, walk: ReadWalk) -> bool:
        if self.head_start:
            return self.head_start.are_checks_due(self)
        if self.why_untuned or (self.wanted == self.given and self.checks.probe):
            return False
        return not self.checks.cover(walk, self.given.num_workers > 0)

    def run_preflight(
        self, loader: DataLoader, plan: Callable[[], IndexPlan], walk: ReadWalk
    ) -> None:
        """The first may give the training a head start, for `end_head_start` to end."""
        shortcuts, limits, head = self.shortcuts, self.limits, self.head_start
        if not (head or self.checks.probe):
            head = None if self._waits_for_checks() else HeadStart.of(loader, walk)
            self.is_seeded = False
        # Starting so many may cost more than waiting for the verdict.
        is_surplus = shortcuts.are_open and self.given.num_workers > choices.SURPLUS * (
            limits.cores + 1
        )
        if head and not (self.head_start or is_surplus or head.are_checks_due(self)):
            return self._begin_head_start(head)
        check = self.checks.task(loader, plan, walk, self.workload, limits, shortcuts.kept_store)
        if not head:
            return self._judge(loader, check(lambda: None))
        head.begin_checks(self, loader, walk, check)
        if not head.lets_reads_begin():
            return self._judge(loader, head.verdict())
        if not self.head_start:
            self._begin_head_start(head)
        if is_surplus:
            self.end_head_start()

    def _waits_for_checks(self) -> bool:
        """Its settings are known already, or its workers could never be changed."""
        is_known = bool(self.trials) or self.is_configured
        keeps_workers = self.is_exact and self.given.persistent_workers
        return is_known or keeps_workers or self.is_disposable or not self.policy.head_start

    def _begin_head_start(self, head: HeadStart) -> None:
        """Batches are seeded whatever the verdict: when it comes must change no number."""
        self.head_start, self.is_seeded, self.is_unchecked = head, True, True
        self.shortcuts.begin_unchecked(self.limits)

    @property
    def is_disposable(self) -> bool:
        """Under `--tune-only`, where no cost is too high and a stream may start over."""
        return self.policy.confirm_cost == math.inf

    @property
    def is_idle(self) -> bool:
        """Whether the loop has had its batches at once, but for the first of this pass."""
        since = self.time.since_the_first_batch()
        return since.waited <= self.policy.idle_waiting * since.seconds

    def end_head_start(self) -> Settings | None:
        """Waits for the verdict. Returns what the batches so far were in effect loaded with, or
        None if their workers must go."""
        head, self.head_start, ran_with = self.head_start, None, self.shortcuts.untuned_knobs
        assert head
        self._judge(head.loader, head.verdict())
        self.is_unchecked, found = bool(self.why_untuned), self.workload.shortcuts
        if found and found.calls and not found.cut and self.passes.follows_a_whole_one:
            self.note_workload(shortcuts=replace(found, is_filling=False))
        is_wasted = self.shortcuts.end_unchecked(not self.is_unchecked)
        in_effect = self.given.change(**{k: True for k in ran_with if k in self.shortcuts.knobs})
        if self.checks.probe and not self.why_untuned:
            forecast = MemoryForecast([self.checks.probe], self.workload, self.limits)
            self.price = SwitchPrice(
                may_overlap=fit_side_by_side(forecast, self.given, self.wanted)
            )
        self._early = head.trial and replace(head.trial, settings=in_effect)
        if self.is_idle or head.is_timed_when_full:  # else the checks may have slowed it
            self._learn_early_trial()
        return None if is_wasted else in_effect

    def _learn_early_trial(self) -> None:
        early, self._early = self._early, None
        if early and not any(trial.timing for trial in self.trials):
            self.learn(early)

    def release(self) -> None:
        """The program has dropped the loader for another. Should it come back, checks that were
        not yet in begin again."""
        if head := self.head_start:
            self._early, self.head_start = head.trial, None
        self.reserved = 0
        self.shortcuts.release()

    def finish(self, patience: float) -> None:
        """As the program ends. It waits that long for checks that its report lacks."""
        if RunDirectory.of_this_program():
            if (head := self.head_start) and head.trial:
                with self.time.tuning():
                    is_checked = head.has_verdict(patience) and not head.verdict().met_an_error
                if is_checked:
                    self.end_head_start()
                else:
                    self._early = head.trial
            if self._early and not self.checks.probe:
                self.stop_tuning("the program ended before it was checked", for_safety=True)
            self._learn_early_trial()
        self.reporter.update(self, afresh=True, is_last=True)

    def _judge(self, loader: DataLoader, verdict: Verdict) -> None:
        is_first, given = not self.checks.probe, self.given
        check, probe = verdict.check, verdict.probe
        self.checks.adopt(verdict)
        self.workload = replace(check.workload, shortcuts=self.workload.shortcuts)
        if check.failure:
            self.trials.append(probe)
        if why := choices.why_held_back(self, check):
            self.stop_tuning(why, for_safety=not check.failure or bool(check.clearance.findings))
        elif is_first:
            self.is_seeded = True
            self._keep_the_draws()
            if self.shortcuts.are_open:
                self._adopt_shortcuts(loader, verdict.why_no_samples, verdict.shortcuts)
            self.wanted = self.shortcuts.on(self.wanted)
            if self.trials or self.is_configured:
                return
            if not given.num_workers:
                self._choose_first_workers(probe)
            else:
                self.wanted = choices.without_surplus(self, probe)

    def _adopt_shortcuts(
        self, loader: DataLoader, why_no_samples: str = "", found: Shortcuts | None = None
    ) -> None:
        found = found or self.shortcuts.survey(loader, self.limits, why_no_samples)
        self.workload = self.shortcuts.adopt(loader, found, self.workload, self.limits)

    def _keep_the_draws(self) -> None:
        """Under `exact`, other workers are for reads that draw nothing, and round alike."""
        profile, given = self.checks.profile, self.given
        would_differ = profile.draws or profile.effects.may_draw or profile.rounds_by_threads
        if self.is_exact and (would_differ or given.persistent_workers):
            if self.space.num_workers not in ("keep", (given.num_workers,)):
                self.checks.clearance.findings.append(outcome.kept_for_exactness(given))
            kept = dict.fromkeys(("num_workers", "prefetch_factor"), "keep")
            self.space = self.space.model_copy(update=kept)
            self.wanted = given.change(pin_memory=self.wanted.pin_memory)

    def new_watch(self, loader: DataLoader) -> Watch:
        checks = self.checks
        # Workers inherit what is loaded once, so any write to it is news.
        known = [path for path in checks.known_writes if not is_within(path, checks.loaded_once)]
        return Watch(loader, known, self.space.static_data, checks.inline_seconds())

    def seconds_at_stake(self) -> float:
        """That other workers might save in an epoch, by a low guess."""
        batches = self.workload.batches or self.policy.live.min_batches_if_uneven
        return max(
            0.2, self.checks.inline_seconds() * batches / (4 * max(1, self.given.num_workers))
        )

    def refresh_shortcuts(self, loader: DataLoader, keeps_workers: bool = False) -> None:
        """As an epoch begins."""
        if self.workload.shortcuts and not self.why_untuned:
            self.shortcuts.begin_epoch(loader, keeps_workers)
            self.starts_over_for_the_cache(loader)

    def starts_over_for_the_cache(self, loader: DataLoader) -> bool:
        """One that has filled, or was dropped, calls for other settings."""
        if self.why_untuned or not (before := self.workload.shortcuts):
            return False
        now = self.shortcuts.phase(before, self.workload.samples)
        if now != before:
            self.workload = replace(self.workload, shortcuts=now)
            if before.cut and not now.cut and "call_cache" in open_knobs(self.space):
                self._adopt_shortcuts(loader, now.why_no_cache)  # it needs nothing of the dataset
                self.shortcuts.begin_epoch(loader, keeps_workers=False)
            in_use = self.passes.in_use  # what was to be tried next is outdated with the trials
            self.wanted = self.shortcuts.on(
                in_use if in_use and in_use.num_workers and in_use.reuse_workers else self.wanted
            )
            self.price = SwitchPrice()
            self.start_over()
        return now != before

    def estimate_shortcuts(self, loader: DataLoader) -> None:
        """Once, for a report to say what a space that opens them might gain."""
        report = self.reporter.report
        is_due = report and self.settled and not (self.workload.shortcuts or self.why_untuned)
        if (
            not (is_due and RunDirectory.of_this_program())
            or self.checks.clearance.doubts_the_reads
        ):
            return
        if report and report.run.recommended.waiting > self.policy.idle_waiting:
            self._adopt_shortcuts(loader)
            self.reporter.publish_again(self)

    def add_finding(self, finding: Finding) -> None:
        """Once for each code."""
        known = self.checks.clearance.findings
        if all(other.code != finding.code for other in known):
            known.append(finding)
            if self.settled:
                self.reporter.announce_anew()
                self.reporter.publish_again(self)

    def settle_on_what_runs(self) -> None:
        """For workers that can no longer be replaced, so that the search would never end."""
        if self.settled or not (self.passes.in_use and (report := self.reporter.report)):
            return
        if report.run.recommended.settings in choices.ranking(self).predictor.timings:
            self.wanted, self.settled = self.passes.in_use, True
            self._rounds.cancel()
            self.reporter.publish_again(self)

    def may_have_outgrown_memory(self, walk: ReadWalk) -> bool:
        """As an epoch begins: whether the dataset has changed, and larger batches might not fit."""
        if self.wanted == self.given or self.given.persistent_workers:
            return False
        larger = growth.scaled(self._sized_trials(), lambda batch: growth.POSSIBLE)
        is_tight = larger is not None and not self._fits(larger)(self.wanted)
        return is_tight and self._growth.dataset_has_changed(walk)

    def shrinks_for(self, batch_bytes: int) -> bool:
        """Moves `wanted` to settings that fit, if batches of this size make that necessary."""
        regrown = self._growth.regrown(self._sized_trials(), batch_bytes)
        if regrown is None or (fits := self._fits(regrown))(self.wanted):
            return False
        wanted, self.checks.probe = self.wanted, regrown
        self.start_over()
        fitting = filter(fits, choices.with_workers(self))
        self.wanted = choices.largest_modest(fitting, wanted.num_workers) or self.given
        self.price = SwitchPrice()
        return True

    def _sized_trials(self) -> list[Trial]:
        return [*filter(None, [self.checks.probe]), *self.recent_trials]

    def _fits(self, trial: Trial) -> Callable[[Settings], bool]:
        forecast = MemoryForecast([trial], self.workload, self.limits)
        return lambda settings: forecast.exceeded(settings) is None

    def _choose_first_workers(self, probe: Trial) -> None:
        most = choices.most_first_workers(self, probe)
        self.adds_workers = most > 0
        is_harmless = self.checks.profile.leaves_no_trace
        is_harmless &= not self.workload.growth.kept_per_sample
        if is_harmless and (self.is_idle or not self.shortcuts.knobs):
            return  # the loader runs on as given, which measures it
        predictor = choices.ranking(self).predictor
        if most:
            self.checks.import_for_the_reads()
            self.wanted = choices.largest_modest(predictor.untried(), most) or self.wanted
        self.reserved = predictor.forecast.host_bytes(self.wanted)
        log.debug("starting with %s", describe_settings(self.wanted))

    def stop_tuning(self, why: str, for_safety: bool = False) -> None:
        """From now on, the loader as it was given."""
        log.debug("keeping the loader's own settings: %s", why)
        self.why_untuned, self.wanted, self.drift = why, self.given, None
        self.head_start = None
        self._rounds.cancel()
        self._since, self.settled = len(self.trials), False
        self.is_held_for_safety = for_safety
        self.auditor.cancel()
        self.shortcuts.close()
        self.reporter.withdraw()

    def keep_the_general_knobs(self) -> None:
        """Those that suit any loader. Call it before `stop_tuning`."""
        self.is_unchecked = True
        self.shortcuts.hand_over_to_untuned_passes()

    def stop_measuring(self) -> None:
        """After a fault of ours."""
        self.settled = True

    def note_workload(self, **facts: Any) -> None:
        """What a stream shows only as it is read."""
        self.workload = replace(self.workload, **facts)

    def amend_last_trial(self, trial: Trial) -> None:
        self.trials[-1] = replace(trial, seconds=self.trials[-1].seconds)

    def learn_again(self, trial: Trial, reopens: bool = False) -> None:
        """For a stream, whose checks come after its first trial."""
        if reopens:
            self.why_untuned, self.settled = None, False
            self.reporter.announce_anew()
        if trial in self.trials:
            self._since -= self.trials.index(trial) < self._since
            self.trials.remove(trial)
        self.learn(trial)

    def stay(self) -> None:
        """With the settings in use, since those that are wanted could not be checked."""
        self.wanted = self.passes.in_use or self.given

    def effort_for(self, settings: Settings) -> Effort | None:
        """How long to measure the loop with these settings. None where there is no need."""
        if self.head_start and not self.head_start.wants_a_trial(self):
            return None
        if not self._rounds.awaits(settings):
            if self.settled or any(t.settings == settings for t in self.recent_trials):
                return None
        is_short = not settings.num_workers and self.adds_workers and not self.why_untuned
        effort = self.policy.live_baseline if is_short else self.policy.live
        period = max((len(t.timing.step_pattern) for t in self.trials if t.timing), default=0)
        return replace(effort, min_batches=max(effort.min_batches, period))

    def learn(self, trial: Trial) -> None:
        self.shortcuts.note_timing(trial.timing)
        if self.head_start:
            return self.head_start.note_trial(self, trial)
        trial = self.checks.without_lock_waits(self._rounds.counted(trial), self.limits.cores)
        log.debug("%s", describe_trial(trial))
        self.trials.append(trial)
        if not (self.given.batch_size or self.workload.samples or self.workload.stream):
            self.trials = at_one_batch_size(self.trials, self.stopwatch.samples_per_batch())
        self.note_workload(shortcuts=self.shortcuts.if_warm(self.workload.shortcuts))
        ranking, current = choices.ranking(self), trial.settings
        if self._rounds.to_run:
            self.wanted = self._rounds.to_run[0]
            return
        searches = not self.settled and len(self.recent_trials) < self.policy.live_max_trials
        proposal = propose(ranking, self.policy.worth_a_switch) if searches else None
        self.wanted = (
            proposal or self._rounds.decide(ranking, bool(self.shortcuts.knobs)) or current
        )
        self.price = SwitchPrice.of(ranking.predictor, self.trials, current, self.wanted)
        self.reserved = ranking.predictor.forecast.host_bytes(self.wanted)
        if proposal is None:
            self._settle()
        recommended = self._rounds.recommended(ranking) or ranking.predictor.pooled(current)
        run = outcome.run_of(self, ranking, recommended)
        self.reporter.publish(self, run)
        if self.settled and recommended.settings == self.wanted and not self.why_untuned:
            self.reporter.cache(run)

    def start_round_if_due(self) -> None:
        """Run the user's settings and then the challenger, once the training can afford that."""
        if self.workload.shortcuts and self.workload.shortcuts.is_filling:
            return

        def modelled_speed() -> float:
            return choices.ranking(self).predictor.modelled([self.given])[0]

        if self._rounds.start_if_affordable(
            self.given, self.recent_trials, self.time, modelled_speed
        ):
            self.wanted, self.price = self.given, replace(self.price, seconds=0.0)

    @property
    def recent_trials(self) -> list[Trial]:
        """Those that describe the job as it is now."""
        return self.trials[self._since :]

    @property
    def is_measuring(self) -> bool:
        return not self.settled or bool(self._rounds.to_run)

    def repays_a_switch(self, batches_left: int | None) -> bool:
        """Whether to move to `wanted` now."""
        trained = self.clock.now() - self.began
        if not self.price.seconds or self.price.seconds < self.policy.free_switch * trained:
            return True
        in_use = self.passes.in_use or self.given
        are_kept = in_use.num_workers and in_use.keeps_workers
        next_epoch = (self.workload.batches or 0) if are_kept else None
        return self.price.is_repaid(trained, batches_left, next_epoch)

    def settings_to_begin_with(self) -> Settings:
        """Where workers are reused, other ones are not free at an epoch's start either."""
        in_use = self.passes.in_use
        stays = (
            in_use
            and in_use.num_workers
            and in_use.reuse_workers
            and in_use == self.shortcuts.on(in_use)
        )
        return in_use if in_use and stays and not self.repays_a_switch(0) else self.wanted

    def _settle(self) -> None:
        self.settled, self._batches_when_settled = True, self.time.batches
        timings = [t.timing for t in self.trials if t.timing and t.settings == self.wanted]
        # A rank that needs no workers may, once the rank that it waits for has some.
        may_change = (
            self.wanted != self.given
            or self.wanted.num_workers
            or (process_group() and self.adds_workers)
        )
        if timings and may_change and not self.why_untuned:
            self.drift = DriftDetector(timings[-1], self.wanted, self.retunes, self.policy)

    def has_outrun_its_trials(self) -> bool:
        """For a loader that keeps its settings: a cache may have filled since, ever more rarely."""
        if not (self.settled and "call_cache" in self.shortcuts.untuned_knobs and self.trials):
            return False
        return self.time.batches > OUTRUN * self._batches_when_settled

    def start_over(self) -> None:
        """The job's pace has shifted for good, so the trials so far no longer describe it."""
        log.debug("the job's pace has shifted: tuning again")
        self._since, self.retunes = len(self.trials), self.retunes + 1
        self.settled, self.drift = False, None
        self._rounds.cancel()

    @property
    def is_final(self) -> bool:
        return self.settled and self._rounds.challenger is None and not self._awaits_a_full_cache

    @property
    def _awaits_a_full_cache(self) -> bool:
        """A disposable run goes on to the epochs that show the gain, unless one takes long."""
        found, timing = self.workload.shortcuts, self.trials[-1].timing if self.trials else None
        if not (self.is_disposable and timing and self.shortcuts.is_filling(found)):
            return False
        epoch = (self.workload.batches or math.inf) * timing.period
        return self.passes.count <= 2 and epoch < self.policy.short_epoch
