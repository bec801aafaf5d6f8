"""What the program's threads mean for this package."""

import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from autotune.platform.per_process import PerProcess

TURN_SECONDS = 2.0  # at most: the thread that has the turn may be in a sampler that waits for ours

_turn = PerProcess(threading.RLock)


def on_the_main_thread() -> bool:
    """Only it gets signals, and only it may put the global generators back."""
    return threading.current_thread() is threading.main_thread()


@contextmanager
def turn_to_fork() -> Iterator[None]:
    """Children that two threads start at once hold the pipes by which each other's start or end
    shows."""
    turn = _turn.here()
    is_held = turn.acquire(timeout=TURN_SECONDS)
    try:
        yield
    finally:
        if is_held:
            turn.release()


def start_quietly(command: list[str]) -> subprocess.Popen[bytes]:
    """With none of the program's standard streams."""
    quiet = subprocess.DEVNULL
    with turn_to_fork():
        return subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet)
