"""Ends a trial's processes and removes their files, also after the tuner itself was killed.

Run as a script, this is the process that outlives the tuner to do so. It imports only psutil.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

SHARED_MEMORY = Path("/dev/shm")
WRITING_SECONDS = 5.0  # that a process gets to finish a file
_LOCKS = re.compile(r"(lock|lock\.mdb|-shm|-wal)$")  # databases keep these open
# These remove shared-memory names when their clients are gone, which on macOS nothing else can.
_CLEANERS = ("torch_shm_manager", "resource_tracker")


def family_of(pid: int) -> list[psutil.Process]:
    """A process, its descendants, and the orphans that are left in the session that it leads."""
    members = set()
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        members = {root, *root.children(recursive=True)}
    for other in psutil.pids() if psutil.POSIX else ():
        with suppress(OSError, psutil.Error):
            if other and os.getsid(other) == pid:
                members.add(psutil.Process(other))
    return list(members)


def end_family(pid: int, seen: Iterable[int] = ()) -> None:
    """`seen` are earlier members, which may have died while making a shared-memory file."""
    pids, deadline = {pid, *seen}, time.monotonic() + 5
    patience = time.monotonic() + 0.3
    _remove_half_made_semaphores(pid)
    while (alive := [p for p in family_of(pid) if is_alive(p)]) and time.monotonic() < deadline:
        for process in alive:
            pids.add(process.pid)
            with suppress(psutil.Error):
                if time.monotonic() > patience or not _is_cleaner(process):
                    kill_between_files(process)
        time.sleep(0.003)
    remove_shared_files(pids)


def _stopped_with(process: psutil.Process) -> list[Any]:
    """Stops it, and returns the files that it has open. Only Linux says enough of them."""
    if not psutil.LINUX:
        return []
    process.suspend()
    for _ in range(100):
        if process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE):
            break
        time.sleep(0.0005)
    return process.open_files()


def kill_between_files(process: psutil.Process) -> None:
    """A read that saves its result would otherwise leave half a file for the program to find."""
    deadline = time.monotonic() + WRITING_SECONDS
    with suppress(psutil.Error, OSError):
        while _is_writing(_stopped_with(process)) and time.monotonic() < deadline:
            process.resume()
            time.sleep(0.001)
    process.kill()


def _is_writing(files: list[Any]) -> bool:
    """Appending, and a file that this process has open too, are for logs."""
    written = {file.path for file in files if file.mode in ("w", "r+")}
    recent = {
        path
        for path in written
        if not Path(path).is_relative_to(SHARED_MEMORY) and not _LOCKS.search(path)
        if time.time() - os.stat(path).st_mtime < WRITING_SECONDS
    }
    return bool(recent and recent - {file.path for file in psutil.Process().open_files()})


def _remove_half_made_semaphores(pid: int) -> None:
    """Remove the temporary file of a semaphore that libc is making, which a kill would leave."""
    with suppress(psutil.Error, OSError):
        for file in (Path(opened.path) for opened in _stopped_with(psutil.Process(pid))):
            if file.match(f"{SHARED_MEMORY}/sem.??????"):
                file.unlink()


def remove_shared_files(pids: Iterable[int]) -> None:
    prefixes = tuple(f"torch_{pid}_" for pid in pids)
    for file in SHARED_MEMORY.glob("torch_*"):
        if file.name.startswith(prefixes):
            with suppress(OSError):
                file.unlink()


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _is_cleaner(process: psutil.Process) -> bool:
    return any(name in word for word in process.cmdline() for name in _CLEANERS)


def _remove_scratch(scratch: Path) -> None:
    for semaphore in SHARED_MEMORY.glob(f"sem.{scratch.name}-*"):
        semaphore.unlink(missing_ok=True)
    shutil.rmtree(scratch, ignore_errors=True)


class Cleanup:
    """Owns a scratch folder, and watches over processes in case this one dies."""

    def __init__(self) -> None:
        # Workers put sockets here, whose paths must be short.
        short = len(tempfile.gettempdir()) < 64 or not psutil.POSIX
        self.scratch = Path(tempfile.mkdtemp(prefix="at-", dir=None if short else "/tmp"))
        script = f"import runpy; runpy.run_path({__file__!r}, run_name='__main__')"
        self._process = subprocess.Popen(
            [sys.executable, "-c", script, str(self.scratch), str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd=self.scratch.parent,
            bufsize=0,
            start_new_session=True,
        )

    def watch(self, pids: Iterable[int]) -> None:
        """These replace the ones watched before."""
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.write(f"{' '.join(map(str, pids))}\n".encode())

    def close(self) -> None:
        _remove_scratch(self.scratch)
        self._process.kill()
        self._process.communicate()


def _stand_by(scratch: Path, tuner_pid: int) -> None:
    watched: list[int] = []

    def listen() -> None:
        for line in sys.stdin:
            watched[:] = map(int, line.split())

    # The pipe alone cannot tell: forked children of the tuner hold it open.
    threading.Thread(target=listen, daemon=True).start()
    with suppress(psutil.Error):
        tuner = psutil.Process(tuner_pid)
        while is_alive(tuner):
            time.sleep(0.1)
    time.sleep(0.05)
    for pid in watched:
        end_family(pid)
    _remove_scratch(scratch)
    os._exit(0)


if __name__ == "__main__":
    if psutil.POSIX:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    _stand_by(Path(sys.argv[1]), int(sys.argv[2]))
