"""Time, as an argument: logic that is handed a clock can be tested without waiting."""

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
