"""Decides which settings one loader runs with, from the trials that its training loop gives."""

from __future__ import annotations

import time
import weakref
from dataclasses import replace
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from autotune import cache as caches
from autotune.fingerprint import take_fingerprint
from autotune.live import record
from autotune.live.gauge import Drift
from autotune.live.scout import Findings, first_workers, scout
from autotune.loaders.plan import Plan
from autotune.loaders.rebuild import settings_of
from autotune.machine import device as devices
from autotune.machine.limits import read_limits
from autotune.records import Limits, Run, Settings, Trial, Workload
from autotune.search.advisor import Advisor
from autotune.search.grid import lay_out
from autotune.search.proposals import propose
from autotune.storage import PathLike
from autotune.trials.isolation import open_files
from search_spaces import SearchSpace

WORTH_A_SWITCH = 0.04
MAX_TRIALS = 8  # of one tuning
SMALL_CHANGE = 0.02  # of the time trained so far: a switch this cheap needs no gain
_pilots: weakref.WeakSet[Pilot] = weakref.WeakSet()


class Pilot:
    def __init__(self, cache: PathLike | None, memory_limit: int | None) -> None:
        self._cache, self._memory_limit = cache, memory_limit
        self.found: Findings | None = None
        self.trials: list[Trial] = []
        self.settled = False
        self.drift: Drift | None = None
        self.held: str | None = None  # why the loader stays as it was given
        self.reserved = 0  # of the memory that all loaders of the process share
        self._entry: Path | None = None
        self._since = self._retunes = 0
        self._gain = self._cost = 0.0  # of moving to `wish`: a share of the time, and seconds
        self._open_files: set[tuple[int, str]] | None = None
        self.may_overlap = False  # whether old and new workers fit side by side

    def meet(self, loader: DataLoader, workload: Workload, held: str | None) -> None:
        """At the first epoch."""
        self.given = self.wish = settings_of(loader)
        self.found, self._began = Findings(workload), time.monotonic()
        self.held = held
        others = self._sharers()
        self._limits: Limits = others[0]._limits if others else read_limits(self._memory_limit)
        _pilots.add(self)
        self.fingerprint = take_fingerprint(loader)
        self.role = record.role_of(loader, torch.is_grad_enabled())
        if self._cache is not None and not held:
            identity = ("adaptive", self.fingerprint, self.given, self._memory_limit)
            self._entry = caches.entry_in(self._cache, *identity)
            if run := caches.read_entry(self._entry, self.limits):
                self._resume(run)

    def _sharers(self) -> list[Pilot]:
        return [p for p in _pilots if p is not self and p._memory_limit == self._memory_limit]

    def _resume(self, run: Run) -> None:
        self.found, self.trials = Findings(run.workload), list(run.trials)
        self.wish, self.reserved = run.recommended.settings, run.recommended.host_memory_bytes
        self._settle()
        record.publish(self, run)

    @property
    def limits(self) -> Limits:
        taken = sum(pilot.reserved for pilot in self._sharers())
        return replace(self._limits, memory=max(0, self._limits.memory - taken))

    @property
    def workload(self) -> Workload:
        assert self.found
        return self.found.workload

    def needs_scouting(self) -> bool:
        """At first, and if the process has opened a file since, which workers would share."""
        if self.held or (self.wish == self.given and self._open_files is not None):
            return False
        return self._open_files is None or not open_files() <= self._open_files

    def scout(self, loader: DataLoader, plan: Plan) -> None:
        is_first = self._open_files is None and not self.trials
        self.found = scout(loader, plan, self.workload, self.limits)
        self._open_files = open_files()
        probe = self.found.probe
        assert probe
        if probe.failure:
            self.trials.append(probe)
            self.hold(f"workers failed in a trial ({probe.failure.reason})")
        elif not self._permits(self.wish) and self.wish != self.given:
            self.hold("workers would now change the data")
        elif is_first and not self.given.num_workers:
            advisor, most = self.advisor(), first_workers(self.found, self.given, self.limits.cores)
            options = [
                s for s in advisor.candidates if s.num_workers <= most and advisor.is_safe(s)
            ]
            modest = [s for s in options if (s.prefetch_factor or 0) <= 2]
            self.wish = max(modest, key=lambda s: (s.num_workers, s.queued), default=self.given)
            self.reserved = advisor.forecast.host_bytes(self.wish)

    def hold(self, why: str) -> None:
        """From now on, the loader as it was given."""
        self.held, self.wish, self.drift = why, self.given, None
        self._since, self.settled = len(self.trials), False

    def _permits(self, settings: Settings) -> bool:
        assert self.found
        return self.found.clearance.permits(settings, self.given, self.given)

    def advisor(self) -> Advisor:
        assert self.found
        probe, limits = self.found.probe, self.limits
        # The probe had no step, so only its memory counts.
        trials = [replace(probe, timing=None)] if probe else []
        trials += self.trials[self._since :]
        no_pinning = devices.device_in_use().why_no_pinning
        space = SearchSpace(pin_memory="keep" if no_pinning else "auto")
        grid = lay_out(space, self.given, {}, self.workload, limits)
        candidates = [s for s in grid.settings() if s.num_workers and self._permits(s)]
        # A read in this process may open a handle that breaks later workers.
        if self.held or any(t.timing and not t.settings.num_workers for t in trials):
            candidates = [self.given]
        return Advisor(trials, candidates, self.given, self.workload, limits)

    def learn(self, trial: Trial) -> None:
        assert trial.timing
        self.trials.append(trial)
        advisor, current = self.advisor(), trial.settings
        may_go_on = len(self.trials) - self._since < MAX_TRIALS
        proposal = propose(advisor, WORTH_A_SWITCH) if may_go_on else None
        tried = advisor.tried()
        self.wish = proposal or (advisor.choose(tried) if tried else current)
        speeds = advisor.speeds([current, self.wish])
        self._gain = 1 - speeds[current] / speeds[self.wish]
        startup = max(t.timing.startup_seconds for t in self.trials if t.timing)
        self._cost = startup * max(1.0, self.wish.num_workers / max(1, current.num_workers)) ** 0.5
        if not advisor.is_safe(current):
            self._cost = 0.0
        self.reserved = advisor.forecast.host_bytes(self.wish)
        self.may_overlap = self.reserved + advisor.forecast.host_bytes(current) < min(
            self.limits.memory, self.limits.shared_memory or self.limits.memory
        )
        self._period = trial.timing.period
        if proposal is None:
            self._settle()
        run = record.run_of(self, advisor, current if proposal else self.wish, self._began)
        record.publish(self, run)
        if self.settled and self._entry and not self.held:
            caches.write_entry(self._entry, run)

    def _settle(self) -> None:
        self.settled = True
        timings = [t.timing for t in self.trials if t.timing and t.settings == self.wish]
        if timings and self.wish.num_workers and not self.held:
            self.drift = Drift(timings[-1], self.wish, self._retunes)

    def has_measured(self, settings: Settings) -> bool:
        recent = self.trials[self._since :]
        return self.settled or any(trial.settings == settings for trial in recent)

    def start_over(self) -> None:
        """The job's pace has shifted for good, so the trials so far no longer describe it."""
        self._since, self._retunes = len(self.trials), self._retunes + 1
        self.settled, self.drift = False, None

    def repays_a_switch(self, batches_left: int | None) -> bool:
        """Whether to move to `wish` now. Unless workers persist, an epoch's start is free."""
        trained = time.monotonic() - self._began
        if not self._cost or self._cost < SMALL_CHANGE * trained:
            return True
        ahead = trained if batches_left is None else batches_left * self._period
        if self.given.persistent_workers:
            ahead += max(trained, (self.workload.batches or 0) * self._period)
        return self._gain * ahead > self._cost
