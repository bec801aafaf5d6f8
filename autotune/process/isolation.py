"""Makes a child process safe for the user's code to run in: what it does stays there."""

import gc
import multiprocessing
import os
import signal
import stat
import sys
from contextlib import suppress
from multiprocessing import process, util
from pathlib import Path

_kept: list[object] = []


def keep_alive(*objects: object) -> None:
    """Until the child is killed. Finalising could hang on workers, or flush the caller's files."""
    _kept.extend(objects)


def keep_temporaries_in(scratch: Path) -> None:
    """Killed workers cannot remove their sockets and semaphores, so name them for the cleanup."""
    config = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    config.update(tempdir=str(scratch), semprefix=f"/{scratch.name}")


def isolate(scratch: Path, log: Path) -> None:
    os.environ.pop("AUTOTUNE_RUN", None)  # a trial's loaders are not the program's
    if sys.platform != "win32":
        with suppress(OSError):  # a fresh interpreter has its own session already
            os.setsid()
        signal.set_wakeup_fd(-1)
        # A checkpoint-on-signal handler of the job must not run in a trial.
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, signal.SIG_DFL)
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    keep_alive(sys.stdout, sys.stderr)
    sys.stdout = sys.stderr = open(output, "w", buffering=1, errors="replace")  # noqa: SIM115
    keep_temporaries_in(scratch)


def leave_parent() -> None:
    """After a fork: forget the caller's processes, and stop sharing its file positions."""
    gc.freeze()
    keep_alive(process._children, dict(util._finalizer_registry))  # type: ignore[attr-defined]
    process._children = set()  # type: ignore[attr-defined]
    util._finalizer_registry.clear()  # type: ignore[attr-defined]
    util._run_after_forkers()  # type: ignore[attr-defined]
    for module, name in (("resource_tracker", "_resource_tracker"), ("forkserver", "_forkserver")):
        if helper := getattr(sys.modules.get(f"multiprocessing.{module}"), name, None):
            fresh = vars(type(helper)())
            fresh.pop("_preload_modules", None)  # the job's choice
            vars(helper).update(fresh)
    for descriptor, position in read_positions().items():
        with suppress(OSError):
            own = os.open(f"/proc/self/fd/{descriptor}", _flags(descriptor) & ~os.O_NOFOLLOW)
            os.lseek(own, position, os.SEEK_SET)
            os.dup2(own, descriptor, os.get_inheritable(descriptor))
            os.close(own)


def read_positions() -> dict[int, int]:
    """The position in each file that is open for reading. Forked processes share them."""
    return {descriptor: position for descriptor, _, position in _files_being_read()}


def open_files() -> set[tuple[int, str]]:
    """The same files, by path too: a closed file's descriptor goes to the next."""
    return {(descriptor, path) for descriptor, path, _ in _files_being_read()}


def _files_being_read() -> list[tuple[int, str, int]]:
    files = []
    for descriptor in map(int, os.listdir("/proc/self/fd") if sys.platform == "linux" else ()):
        with suppress(OSError):
            flags = _flags(descriptor)
            readable = flags & os.O_ACCMODE != os.O_WRONLY and not flags & os.O_APPEND
            if descriptor > 2 and readable and stat.S_ISREG(os.fstat(descriptor).st_mode):
                path = os.readlink(f"/proc/self/fd/{descriptor}")
                if not path.startswith(("/dev/", "/proc/")):
                    files.append((descriptor, path, os.lseek(descriptor, 0, os.SEEK_CUR)))
    return files


def _flags(descriptor: int) -> int:
    import fcntl

    return fcntl.fcntl(descriptor, fcntl.F_GETFL)
