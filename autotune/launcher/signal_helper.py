"""A small process beside the program of `autotune run`. Run as a script, it imports nothing heavy.

It shows which signals went to the whole job, since those reach the program by themselves. And if
`autotune run` is killed, it ends the program and removes the run's folder.
"""

import os
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

RELAYED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
SAME_SIGNAL_SECONDS = 0.15  # a scheduler may signal a job's processes one by one


def relayed_signals() -> set[int]:
    numbers = (getattr(signal, name, None) for name in RELAYED)
    return {n for n in numbers if n and signal.getsignal(n) is not signal.SIG_IGN}


class SignalHelper:
    """POSIX only."""

    def __init__(self, command: Sequence[str], folder: Path) -> None:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, relayed_signals())
        try:
            # Its command line is the program's, so that `pkill -f` finds both or neither.
            start = "import os, runpy; runpy.run_path(os.environ['SCRIPT'], run_name='__main__')"
            self._process = subprocess.Popen(
                [sys.executable, "-c", start, *command],
                env={**os.environ, "SCRIPT": __file__, "FOLDER": str(folder)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                cwd="/",
                bufsize=0,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._seen: dict[int, float] = {}

    def follow(self, pid: int) -> None:
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.write(f"{pid}\n".encode())

    def got_it_too(self, number: int) -> bool:
        """For a signal that this process has just been sent."""
        assert self._process.stdout
        arrived, news = time.monotonic(), self._process.stdout
        while self._seen.get(number, 0.0) < arrived - SAME_SIGNAL_SECONDS:
            left = arrived + SAME_SIGNAL_SECONDS - time.monotonic()
            if (
                left <= 0
                or not select.select([news], [], [], left)[0]
                or not (got := news.read(64))
            ):
                return False
            self._seen.update(dict.fromkeys(got, time.monotonic()))
        return True

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


def _stand_by() -> None:
    for number in relayed_signals():
        signal.signal(number, lambda *_: None)
    os.set_blocking(1, False)
    signal.set_wakeup_fd(1)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for pid in map(int, sys.stdin.read().split()):  # to its end, which is the launcher's
        for member in _family(pid):
            with suppress(OSError):
                os.kill(member, signal.SIGKILL)
    shutil.rmtree(os.environ["FOLDER"], ignore_errors=True)


def _family(pid: int) -> list[int]:
    """A launcher such as torchrun would leave its ranks running."""
    import psutil

    with suppress(psutil.Error):
        return [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
    return []


if __name__ == "__main__":
    _stand_by()
