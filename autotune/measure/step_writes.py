"""Notices a step that changes what reads use, as by filling a replay buffer."""

from autotune.state.snapshot import Snapshot
from autotune.state.walk import Reads, ReadWalk
from autotune.step.calibration import Step

WATCHED_STEPS = 4  # in each process
MOST_SECONDS = 1e-3  # for one value's digest, which counts as part of those steps


class WatchedStep:
    def __init__(self, step: Step, loader: Reads) -> None:
        self._step, self._left = step, WATCHED_STEPS
        self._state = Snapshot(ReadWalk(loader, whole=True), most_seconds=MOST_SECONDS)
        self.writes: tuple[str, ...] = ()

    def __call__(self, batch: object) -> object:
        if not self._left:
            return self._step(batch)
        self._left -= 1
        self._state.changes()  # those of reads
        outcome = self._step(batch)
        self.writes = self.writes or tuple(self._state.changes())
        return outcome
