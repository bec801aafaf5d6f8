"""Tells a process that can never go on from one that is only slow. Linux only.

A fork has none of its parent's other threads. If a read waits for one of them, or for a lock that
one held, all of its threads wait for each other.
"""

from collections.abc import Iterable

from autotune.machine.clock import Clock
from autotune.platform import procfs
from autotune.schema.records import Failure

STUCK_SECONDS = 2.0
DEADLOCK = Failure(
    "timeout",
    "a read waited for a thread or a lock that does not survive a fork",
    cause="deadlock",
)
_BUSY_TICKS = 3


class DeadlockDetector:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._since: dict[int, tuple[float, int]] = {}  # by process: a time, and its CPU ticks

    def reset(self) -> None:
        self._since = {}

    def is_stuck(self, pids: Iterable[int]) -> bool:
        """Call it a few times a second for as long as nothing arrives from them."""
        now, before = self._clock.now(), self._since
        self._since = {}
        for pid in pids:
            if (ticks := procfs.ticks_if_all_threads_wait(pid)) is not None:
                is_idle = pid in before and ticks - before[pid][1] < _BUSY_TICKS
                self._since[pid] = before[pid] if is_idle else (now, ticks)
        return any(now - since >= STUCK_SECONDS for since, _ in self._since.values())
