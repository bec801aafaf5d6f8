"""Makes a child process safe for the user's code to run in: what it does stays there."""

import multiprocessing
import os
import signal
import sys
import traceback
from contextlib import suppress
from multiprocessing import process, queues, util
from pathlib import Path

from autotune.platform import procfs, system

_kept: list[object] = []


def keep_alive(*objects: object) -> None:
    """Until the child is killed. Finalising could hang on workers, or flush the caller's files."""
    _kept.extend(objects)


def keep_temporaries_in(scratch: Path) -> None:
    """Killed workers cannot remove their sockets and semaphores, so name them for the cleanup."""
    config = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    config.update(tempdir=str(scratch), semprefix=f"/{scratch.name}")


def exit_if_a_batch_cannot_be_sent(quietly: bool = False) -> None:
    """In a worker, which would only print why. That batch would then be waited for without end."""

    def end(error: Exception, batch: object) -> None:
        if not quietly:
            traceback.print_exception(error)
        os._exit(1)

    queues.Queue._on_queue_feeder_error = staticmethod(end)  # type: ignore[attr-defined]


def handled_signals() -> set[int]:
    """Those with a handler of the program's. Timers are left out: a read may set one."""
    timers = {getattr(signal, name, 0) for name in ("SIGALRM", "SIGVTALRM", "SIGPROF")}
    return {n for n in signal.valid_signals() - timers if callable(signal.getsignal(n))}


def isolate(scratch: Path, log: Path) -> None:
    os.environ.pop("AUTOTUNE_RUN", None)  # a trial's loaders are not the program's
    if system.HAS_SIGNALS:
        with suppress(OSError):  # a fresh interpreter has its own session already
            os.setsid()
        procfs.give_the_session_this_niceness()
        signal.set_wakeup_fd(-1)
        # A checkpoint-on-signal handler of the job must not run in a trial.
        for number in handled_signals() - {signal.SIGINT}:
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
    silence_output(log)
    exit_if_a_batch_cannot_be_sent()
    keep_temporaries_in(scratch)


def silence_output(log: Path | str = os.devnull) -> None:
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    keep_alive(sys.stdout, sys.stderr)
    sys.stdout = sys.stderr = open(output, "w", buffering=1, errors="replace")  # noqa: SIM115


def leave_parent() -> None:
    """After a fork: forget the caller's processes."""
    keep_alive(process._children, dict(util._finalizer_registry))  # type: ignore[attr-defined]
    process._children = set()  # type: ignore[attr-defined]
    util._finalizer_registry.clear()  # type: ignore[attr-defined]
    util._run_after_forkers()  # type: ignore[attr-defined]
    for module, name in (("resource_tracker", "_resource_tracker"), ("forkserver", "_forkserver")):
        if helper := getattr(sys.modules.get(f"multiprocessing.{module}"), name, None):
            fresh = vars(type(helper)())
            fresh.pop("_preload_modules", None)  # the job's choice
            vars(helper).update(fresh)
