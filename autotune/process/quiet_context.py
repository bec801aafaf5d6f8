"""A multiprocessing context whose processes the program cannot notice. Linux only.

They are forks, so they never run its script again, and they do not fix its start method. They run
none of its signal handlers or finalisers, hold none of its pipes, and are not among its children.
"""

import secrets
import signal
from contextlib import suppress
from multiprocessing import connection, process, util
from multiprocessing.context import BaseContext
from typing import Any

from autotune.process.forking import forget_garbage, quiet_fork
from autotune.process.isolation import exit_if_a_batch_cannot_be_sent, handled_signals
from autotune.process.quarantine import Quarantine


class QuietContext(BaseContext):
    """Without a quarantine, its processes share the program's files and connections."""

    _name = "fork"

    def __init__(self, quarantine: Quarantine | None = None) -> None:
        self.quarantine = quarantine

    def Process(self, *arguments: Any, **options: Any) -> process.BaseProcess:
        started = _QuietProcess(*arguments, **options)
        started.quarantine = self.quarantine
        return started


class _QuietProcess(process.BaseProcess):
    quarantine: Quarantine | None
    _start_method = "fork"

    @staticmethod
    def _Popen(started: process.BaseProcess) -> object:
        from multiprocessing.popen_fork import Popen  # not on Windows

        return Popen(started)

    def start(self) -> None:
        with quiet_fork() as self._mask:
            super().start()
            process._children.discard(self)  # type: ignore[attr-defined]
            # In place of what Python does at exit to the daemons among its children.
            util.Finalize(self, _end, (self._popen,), exitpriority=0)  # type: ignore[attr-defined]

    def run(self) -> None:
        signal.set_wakeup_fd(-1)
        for number in handled_signals():
            # Not SIG_IGN, which a program that a read starts would inherit.
            signal.signal(number, signal.SIG_DFL if number == signal.SIGCHLD else _ignore)
        if self.quarantine:
            self.quarantine.enter()
        forget_garbage()
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
        # A socket with no file leaves nothing behind after a kill. Its clients need the key.
        connection.arbitrary_address = lambda family: f"\0{secrets.token_hex(16)}"  # type: ignore[attr-defined]
        exit_if_a_batch_cannot_be_sent(quietly=self.quarantine is not None)
        super().run()


def _ignore(number: int, frame: object) -> None:
    pass


def _end(popen: Any) -> None:
    with suppress(OSError):
        popen.kill()
        popen.wait(1)
