"""Notices a step that changes what reads use, as by filling a replay buffer."""

from autotune.loaders.read_state import ReadState
from autotune.loaders.read_walk import Reads
from autotune.step.calibration import Step

WATCHED_STEPS = 4  # in each process


class WatchedStep:
    def __init__(self, step: Step, loader: Reads) -> None:
        self._step, self._state, self._left = step, ReadState(loader), WATCHED_STEPS
        self.writes: tuple[str, ...] = ()

    def __call__(self, batch: object) -> object:
        if not self._left:
            return self._step(batch)
        self._left -= 1
        self._state.changes()  # those of reads
        outcome = self._step(batch)
        self.writes = self.writes or tuple(self._state.changes())
        return outcome
