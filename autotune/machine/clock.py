"""Time, as an argument: logic that is handed a clock can be tested without waiting."""

import os
import time
from collections.abc import Callable
from typing import NamedTuple


class Clock(NamedTuple):
    now: Callable[[], float]
    cpu: Callable[[], float]  # seconds that this process has computed, over all threads
    sleep: Callable[[float], None]

    def time(self, function: Callable[[], object]) -> float:
        began = self.now()
        function()
        return self.now() - began


SYSTEM_CLOCK = Clock(time.perf_counter, time.process_time, time.sleep)


def run_queue_clock() -> Callable[[], float]:
    """Seconds that this thread has waited for a core. Always 0 where the kernel does not say."""
    try:
        stats = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
    except OSError:
        return float
    return lambda: int(os.pread(stats, 96, 0).split()[1]) / 1e9
