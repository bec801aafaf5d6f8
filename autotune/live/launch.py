"""Starts a program with the hook in its environment, and collects what its loaders found."""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from autotune.errors import TuneError
from autotune.live.run_directory import VARIABLE, LoaderReport, RunDirectory, RunOptions
from autotune.schema.records import Run

log = logging.getLogger(__name__)

_FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
STOP_SECONDS = 5


def launch(command: Sequence[str], options: RunOptions) -> tuple[int, dict[str, Run]]:
    """The exit code, negative for a signal, and the run of each loader by name."""
    if command[0].endswith(".py"):
        if not Path(command[0]).is_file():
            raise TuneError(f"There is no script {command[0]}.")
        command = [sys.executable, *command]
    with tempfile.TemporaryDirectory(prefix="autotune-") as folder:
        directory = RunDirectory(Path(folder))
        directory.write("options", options)
        path = [str(Path(__file__).with_name("boot")), os.environ.get("PYTHONPATH")]
        variables = {VARIABLE: folder, "PYTHONPATH": os.pathsep.join(filter(None, path))}
        began = time.monotonic()
        try:
            program = subprocess.Popen(command, env={**os.environ, **variables}, close_fds=False)
        except OSError as error:
            raise TuneError(f"Cannot run {command[0]}: {error.strerror}.") from None
        log.debug("started %s as process %d", command[0], program.pid)
        _forward_signals(program)
        code = _stop_once_settled(program, directory) if options.is_disposable else program.wait()
        return code, _named(directory.reports(), time.monotonic() - began)


def _forward_signals(program: subprocess.Popen[bytes]) -> None:
    def forward(number: int, frame: object) -> None:
        from_keyboard = signal.Signals(number).name in ("SIGINT", "SIGQUIT") and _in_foreground()
        if not from_keyboard:  # which reaches the program by itself
            program.send_signal(number)

    for name in _FORWARDED:
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), forward)


def _in_foreground() -> bool:
    if sys.platform == "win32":
        return True
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _stop_once_settled(program: subprocess.Popen[bytes], directory: RunDirectory) -> int:
    while not any(
        report.settled and report.role.with_gradients for report in directory.reports()[:1]
    ):
        with suppress(subprocess.TimeoutExpired):
            return program.wait(0.2)
    family = []
    with suppress(psutil.Error):
        family = psutil.Process(program.pid).children(recursive=True)
    program.terminate()
    with suppress(subprocess.TimeoutExpired):
        program.wait(STOP_SECONDS)
    program.kill()
    program.wait()
    for process in family:
        with suppress(psutil.Error):
            process.kill()
    return 0


def _named(reports: list[LoaderReport], seconds: float) -> dict[str, Run]:
    runs: dict[str, Run] = {}
    for report in reports:
        program = report.run.program and replace(report.run.program, seconds=seconds)
        name = "eval" if runs else "train"
        runs[f"{name}-{len(runs)}" if name in runs else name] = replace(report.run, program=program)
    return runs
