"""Notices when a settled job changes its pace for good. It costs three sums a batch."""

import math

from autotune.schema.records import Settings, Timing
from autotune.search.policy import SearchPolicy


class DriftDetector:
    def __init__(
        self, settled: Timing, settings: Settings, retunes: int, policy: SearchPolicy
    ) -> None:
        """Each retuning doubles the window, so that a restless job is not tuned for ever."""
        self._period, self._waiting = settled.period, settled.wait / settled.period
        self._policy, self._window_seconds = policy, policy.drift_seconds * 2**retunes
        self._window_batches = max(policy.live.min_batches, settings.queued)
        self._seconds = self._waited = 0.0
        self._count = self._shifted = 0

    def add(self, wait: float, period: float) -> bool:
        """True at the end of a window."""
        self._seconds, self._waited = self._seconds + period, self._waited + wait
        self._count += 1
        if self._seconds < self._window_seconds or self._count < self._window_batches:
            return False
        policy, waiting = self._policy, self._waited / self._seconds
        pace = abs(math.log(self._seconds / self._count / self._period))
        differs = pace > policy.drift_pace or waiting > self._waiting + policy.drift_waiting
        self._shifted = self._shifted + 1 if differs and waiting > policy.idle_waiting else 0
        self._seconds, self._waited, self._count = 0.0, 0.0, 0
        return True

    @property
    def is_lasting(self) -> bool:
        return self._shifted >= self._policy.drift_windows
