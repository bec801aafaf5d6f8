"""A task that runs in a fork while the program goes on. Linux only.

The fork is the program as it was, so the children that the task starts are too.
"""

from __future__ import annotations

import os
import signal
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Generic, NoReturn, TypeVar

from autotune.process import openmp
from autotune.process.failures import failure_of
from autotune.process.forking import forget_garbage, quiet_fork
from autotune.process.isolation import handled_signals
from autotune.process.quarantine import Quarantine

ENDING_SECONDS = 10.0  # that the task gets to end its children

Result = TypeVar("Result")
_wanted_by: list[int] = []  # in the fork: its parent, and 0 once it was told to end


def leave_if_unwanted() -> None:
    """For the task to call now and then, where it can still clean up."""
    if _wanted_by and _wanted_by[-1] != os.getppid():
        raise SystemExit


class Background(Generic[Result]):
    """It is ended when dropped. The task gets a function by which to signal, once."""

    def __init__(self, task: Callable[[Callable[[], None]], Result], patience: float) -> None:
        self.has_signalled = False
        self._outcome: list[Result] = []
        self._deadline, parent = time.monotonic() + patience, os.getpid()
        quarantine = Quarantine(trains=True)  # its children copy what is shared, each for itself
        self._pipe, sender = Pipe(duplex=False)
        is_released = openmp.release_pool()
        with quiet_fork() as mask:
            pid = os.fork()
        if not pid:
            _serve(task, sender, parent, mask, is_released, quarantine)
        sender.close()
        weakref.finalize(self, _end, parent, pid)
        self.is_done(ENDING_SECONDS)  # until it has let go of the program's locks and channels

    def is_done(self, seconds: float = 0.0) -> bool:
        """Waits that long for any news. Raises if the task has failed."""
        if not self._outcome and self._pipe.poll(seconds):
            try:
                kind, value = self._pipe.recv()
            except EOFError:
                kind, value = "failed", "its process was killed"
            if kind == "failed":
                raise ChildProcessError(f"a check failed: {value}")
            self.has_signalled |= kind == "signal"
            self._outcome += [value] * (kind == "done")
        elif not self._outcome and time.monotonic() > self._deadline:
            raise TimeoutError("a check did not end")
        return bool(self._outcome)

    def result(self) -> Result:
        while not self.is_done(1.0):
            pass
        return self._outcome[0]


def _serve(
    task: Callable[[Callable[[], None]], object],
    sender: Connection,
    parent: int,
    mask: set[int],
    is_released: bool,
    quarantine: Quarantine,
) -> NoReturn:
    try:
        _wanted_by.append(parent)
        forget_garbage()
        signal.set_wakeup_fd(-1)
        quarantine.enter()
        sender.send(("started", None))
        for number in handled_signals():  # Ctrl-C too is for the program to act on
            signal.signal(number, lambda *_: None)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, lambda *_: _wanted_by.append(0))
        signal.pthread_sigmask(signal.SIG_SETMASK, mask - {signal.SIGTERM})
        openmp.enter_fork(is_released)
        sender.send(("done", task(lambda: sender.send(("signal", None)))))
    except Exception as error:
        sender.send(("failed", failure_of(error).reason))
    finally:
        os._exit(0)


def _end(parent: int, pid: int) -> None:
    deadline = time.monotonic() + ENDING_SECONDS
    with suppress(ChildProcessError):  # the program reaps for itself
        while os.getpid() == parent and not os.waitpid(pid, os.WNOHANG)[0]:
            os.kill(pid, signal.SIGTERM if time.monotonic() < deadline else signal.SIGKILL)
            time.sleep(0.002)
