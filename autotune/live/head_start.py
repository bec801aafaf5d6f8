"""The training begins before its first checks are in. This decides when they run.

Until their verdict the loader has the user's own settings, and the knobs that suit any loader.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from multiprocessing.synchronize import SemLock
from typing import TYPE_CHECKING

from torch.utils.data import DataLoader

from autotune.fast.options import open_knobs
from autotune.live.checks import Verdict
from autotune.live.first_workers import workers_to_fill
from autotune.live.watch import WorkersCopy
from autotune.loaders.reachable import reachable
from autotune.machine.device import has_started_a_device
from autotune.measure.read_log import Read
from autotune.platform import system
from autotune.process.background import Background
from autotune.schema.records import Trial
from autotune.state.probes import is_within
from autotune.state.values import is_pinned
from autotune.state.walk import ReadWalk

if TYPE_CHECKING:
    from autotune.live.tuner import LiveTuner

SAVED_SECONDS = 2.0  # about what waiting for the checks would take
PATIENCE = 240.0  # seconds; the checks have shorter limits of their own
NICE = 10
TOO_FEW = 2  # where this many times the workers would be busy


class HeadStart:
    """It is handed its tuner, which keeps it."""

    def __init__(self, loader: DataLoader, copy: WorkersCopy) -> None:
        self.loader, self.copy = loader, copy  # as the checks see them
        self.trial: Trial | None = None  # the latest of the loop
        self.is_timed_when_full = False  # that one, with a call cache that an epoch has filled
        self._trials_lap = self._checked_from = 0
        self._checks: Background[Verdict] | None = None
        self._is_second_try = False

    @classmethod
    def of(cls, loader: DataLoader, walk: ReadWalk) -> HeadStart | None:
        """None where the training could disturb the checks, or outdate them unnoticed."""
        if not system.FORKS or _shares_memory(loader, walk):
            return None
        if has_started_a_device() and any(map(is_pinned, walk.buffers.values())):
            return None  # which only this process can tell
        copy = _copy_of(loader, walk)
        return None if copy.is_blind else cls(loader, copy)

    def wants_a_trial(self, tuner: LiveTuner) -> bool:
        return not self.trial or (not self._checks and self._trials_lap < tuner.passes.laps)

    def note_trial(self, tuner: LiveTuner, trial: Trial) -> None:
        self.trial, self._trials_lap = trial, tuner.passes.laps
        self.is_timed_when_full = tuner.passes.follows_a_whole_one and not self._checks

    def are_checks_due(self, tuner: LiveTuner, reads: Callable[[], Sequence[Read]] = tuple) -> bool:
        """While the user's workers keep every core busy with filling the call cache, checks would
        slow them, and could find nothing better. So they wait until the loop has been timed with
        the full cache. `reads` are those workers'."""
        workers, cores = tuner.given.num_workers, tuner.limits.cores
        if self._checks:
            return False
        if self._is_second_try or workers < cores or "call_cache" not in open_knobs(tuner.space):
            return True
        if self.is_timed_when_full or tuner.time.loop_seconds > tuner.policy.checks_put_off:
            return True
        if tuner.time.batches <= workers:  # a first read may import the library that it calls
            return False
        costs = [(read.cpu, read.blocked) for read in reads()]
        are_too_few = bool(costs) and workers_to_fill(cores, costs) >= TOO_FEW * workers
        return are_too_few or not tuner.shortcuts.answers_calls

    def begin_checks(
        self,
        tuner: LiveTuner,
        loader: DataLoader,
        walk: ReadWalk,
        check: Callable[[Callable[[], None]], Verdict],
    ) -> None:
        shortcuts, limits = tuner.shortcuts, tuner.limits
        full = self.trial.timing if self.trial and self.is_timed_when_full else None
        # Loaders that feed one step share the cores, so the wait for any of them counts.
        waiting = full.waiting + full.other_loaders / full.period if full else 1.0
        is_urgent = waiting > tuner.policy.worth_refilling
        self._checked_from = self._checked_from if self._is_second_try else tuner.time.batches

        def task(on_harmless: Callable[[], None]) -> Verdict:
            os.nice(0 if is_urgent else NICE)
            verdict = check(on_harmless)
            may_be_tuned = verdict.check.clearance.max_workers and not verdict.check.failure
            if not (shortcuts.are_open and may_be_tuned):
                return verdict
            found = shortcuts.survey(loader, limits, verdict.why_no_samples, full, is_urgent)
            return verdict._replace(shortcuts=found)

        if loader is not self.loader:
            self.loader, self.copy = loader, _copy_of(loader, walk)
        elif tuner.time.batches:
            self.copy.changed()  # which it remembers, should the loop undo it
        self._checks = Background(task, PATIENCE)

    def lets_reads_begin(self) -> bool:
        """With no workers, it waits to learn whether a read here would keep later ones out."""
        while self._checks and not (self.loader.num_workers or self._checks.has_signalled):
            if self._checks.is_done(1.0):
                return False
        return True

    def is_verdict_due(self, tuner: LiveTuner) -> bool:
        """A short epoch that waits for data, and for its first workers, must leave some batches
        to be tuned on."""
        batches = tuner.workload.batches or tuner.policy.live.min_batches_if_uneven
        is_far = tuner.time.batches - self._checked_from >= tuner.policy.head_start * batches
        must_wait = is_far and not (tuner.given.num_workers or tuner.is_idle)
        if not (self._checks and (must_wait or self.has_verdict())):
            return False
        if self._checks.result().met_an_error and not self._is_second_try:
            self._checks, self._is_second_try = None, True  # on the program as it is now
        return self._checks is not None

    def has_verdict(self, seconds: float = 0.0) -> bool:
        """Waits that long for it."""
        deadline = time.monotonic() + seconds
        while self._checks and not self._checks.is_done(max(0.0, deadline - time.monotonic())):
            if time.monotonic() >= deadline:
                return False
        return self._checks is not None

    def verdict(self) -> Verdict:
        """Waits for it. A survey of a dataset that the loop may have changed since is left out."""
        assert self._checks
        verdict = self._checks.result()
        if not verdict.shortcuts:
            return verdict
        written = verdict.profile.effects.written
        is_same = all(is_within(path, written) for path in self.copy.changed())
        return verdict if is_same and not self.copy.is_blind else verdict._replace(shortcuts=None)


def _copy_of(loader: DataLoader, walk: ReadWalk) -> WorkersCopy:
    return WorkersCopy(ReadWalk(loader, whole=True) if loader.num_workers else walk, SAVED_SECONDS)


def _shares_memory(loader: DataLoader, walk: ReadWalk) -> bool:
    """A check would copy it as the training writes to it, or holds a lock in it."""
    held = reachable(loader.dataset, loader.collate_fn, width=16)
    return any(p.is_shared for p in walk.probes) or any(SemLock in type(v).__mro__ for v in held)
