"""The live tuners of this process: they share its memory, and report as it ends."""

from __future__ import annotations

import atexit
import os
import sys
import weakref
from contextlib import suppress
from typing import TYPE_CHECKING

from autotune.live.run_directory import RunOptions
from autotune.machine.clock import SYSTEM_CLOCK

if TYPE_CHECKING:
    from autotune.live.tuner import LiveTuner

LAST_SECONDS = 5.0  # that a program which has ended waits for its checks, for the report
_started: weakref.WeakSet[LiveTuner] = weakref.WeakSet()


def add(tuner: LiveTuner) -> None:
    _started.add(tuner)


def sharing_with(tuner: LiveTuner) -> list[LiveTuner]:
    return [t for t in _started if t is not tuner and t.memory_limit == tuner.memory_limit]


@atexit.register
def _finish_all() -> None:
    has_failed = hasattr(sys, "last_value")  # as with Ctrl-C
    now = SYSTEM_CLOCK.now()
    # Only a config that is to be saved, or the report of a brief try, is worth a wait.
    since = min((tuner.began for tuner in _started), default=now)
    deadline = (now if RunOptions.of_this_program().is_saved else since) + LAST_SECONDS
    deadline = now if has_failed else deadline
    for tuner in list(_started):
        if tuner.pid == os.getpid():
            with suppress(Exception):  # the last report stands, and the program ends as it would
                tuner.finish(deadline - SYSTEM_CLOCK.now())
