"""Adds up a loader's share of its program, and what tuning it has cost."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from autotune.machine.clock import Clock
from autotune.schema.records import Trial

RECENT_SECONDS = 1.0  # at least, so that a burst from the queue is not taken for the pace


class Stretch(NamedTuple):
    seconds: float
    waited: float
    batches: int

    def since(self, then: "Stretch") -> "Stretch":
        return Stretch(
            self.seconds - then.seconds, self.waited - then.waited, self.batches - then.batches
        )


class _InLoaders(threading.local):
    seconds = 0.0


_in_loaders = _InLoaders()


class ProgramTime:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.loop_seconds = self.own_seconds = self.waited_seconds = self._in_this_loader = 0.0
        self.batches = 0
        self._first = self.sums  # after the first batch of the last pass
        self._is_new_pass = True
        self._older = self._newer = self.sums  # at earlier calls of `recent`
        self._doublings = [self.sums] * 2  # as the count of batches last reached a power of two

    @property
    def sums(self) -> Stretch:
        return Stretch(self.loop_seconds, self.waited_seconds, self.batches)

    def add_batch(self, waited: float, seconds: float) -> None:
        self.batches += 1
        self.waited_seconds += waited
        self.loop_seconds += seconds
        if self._is_new_pass:
            self._first, self._is_new_pass = self.sums, False
        if not self.batches & (self.batches - 1):
            self._doublings = [self._doublings[-1], self.sums]

    def add_call(self, seconds: float) -> None:
        """Of the loader's iterator, with all that tuning did in it."""
        _in_loaders.seconds += seconds
        self._in_this_loader += seconds

    def in_other_loaders(self) -> float:
        """A clock that runs while this thread waits for one."""
        return _in_loaders.seconds - self._in_this_loader

    def recent(self) -> Stretch:
        """Since an earlier call. Calling again at once gives the same."""
        if self.loop_seconds - self._newer.seconds >= RECENT_SECONDS:
            self._older, self._newer = self._newer, self.sums
        return self.sums.since(self._older)

    def begin_pass(self) -> None:
        self._is_new_pass = True

    def since_the_first_batch(self) -> Stretch:
        """Of the last pass that has had one."""
        return self.sums.since(self._first)

    def later_part(self) -> Stretch:
        """The last half to three quarters of the batches."""
        return self.sums.since(self._doublings[0])

    @contextmanager
    def tuning(self) -> Iterator[None]:
        """For work that the training waits for."""
        began = self._clock.now()
        try:
            yield
        finally:
            self.own_seconds += self._clock.now() - began

    @property
    def waiting(self) -> float | None:
        return self.waited_seconds / self.loop_seconds if self.loop_seconds else None


def lost_seconds(trials: list[Trial]) -> float:
    """How much longer these trials took than the fastest of them would have."""
    timed = [(trial.seconds, trial.timing) for trial in trials if trial.timing]
    period = min((timing.period for _, timing in timed), default=0.0)
    return sum(max(0.0, seconds - timing.batches * period) for seconds, timing in timed)
