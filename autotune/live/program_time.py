"""Adds up a loader's share of its program, and what tuning it has cost."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from autotune.machine.clock import Clock
from autotune.schema.records import Program, Trial

RECENT_SECONDS = 1.0  # at least, so that a burst from the queue is not taken for the pace


class Stretch(NamedTuple):
    seconds: float
    waited: float
    batches: int


class ProgramTime:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.loop_seconds = self.own_seconds = self.waited_seconds = 0.0
        self.batches = 0
        self._older = self._newer = Stretch(0.0, 0.0, 0)  # the sums at earlier calls of `recent`

    def add_batch(self, waited: float, seconds: float) -> None:
        self.batches += 1
        self.waited_seconds += waited
        self.loop_seconds += seconds

    def recent(self) -> Stretch:
        """Since an earlier call. Calling again at once gives the same."""
        now = Stretch(self.loop_seconds, self.waited_seconds, self.batches)
        if now.seconds - self._newer.seconds >= RECENT_SECONDS:
            self._older, self._newer = self._newer, now
        then = self._older
        return Stretch(
            now.seconds - then.seconds, now.waited - then.waited, now.batches - then.batches
        )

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

    def so_far(self, trials: list[Trial]) -> Program:
        """Its `seconds` are for `autotune run` to fill in."""
        timings = [trial.timing for trial in trials if trial.timing]
        samples = self.batches * timings[-1].samples_per_batch
        return Program(0.0, self.loop_seconds, samples, self.own_seconds + lost_seconds(trials))


def lost_seconds(trials: list[Trial]) -> float:
    """How much longer these trials took than the fastest of them would have."""
    timed = [(trial.seconds, trial.timing) for trial in trials if trial.timing]
    period = min((timing.period for _, timing in timed), default=0.0)
    return sum(max(0.0, seconds - timing.batches * period) for seconds, timing in timed)
