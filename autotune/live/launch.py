"""Starts a program with the hook in its environment, and collects what its loaders found."""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil

from autotune.diagnosis.slow_ranks import about_ranks
from autotune.errors import TuneError
from autotune.live.companion import Companion, relayed_signals
from autotune.live.run_directory import OPTIONS, VARIABLE, LoaderReport, RunDirectory, RunOptions
from autotune.schema.records import Run

log = logging.getLogger(__name__)

STOP_SECONDS = 5


class Outcome(NamedTuple):
    code: int  # negative for a signal
    runs: dict[str, Run]  # of each loader, by name
    is_reported_elsewhere: bool  # ranks were measured, and rank 0 was not among them


def launch(command: Sequence[str], options: RunOptions, meanwhile: Callable[[], None]) -> Outcome:
    """`meanwhile` is called once the program runs, which then need not wait for it."""
    if command[0].endswith(".py"):
        if not Path(command[0]).is_file():
            raise TuneError(f"There is no script {command[0]}.")
        command = [sys.executable, *command]
    with ExitStack() as stack:
        relay = stack.enter_context(_Relay())
        temporary = tempfile.TemporaryDirectory(prefix="autotune-", ignore_cleanup_errors=True)
        directory = RunDirectory(Path(stack.enter_context(temporary)))
        if sys.platform != "win32":
            relay.companion = stack.enter_context(closing(Companion(command, directory.folder)))
        path = [str(Path(__file__).with_name("boot")), os.environ.get("PYTHONPATH")]
        variables = {
            VARIABLE: str(directory.folder),
            OPTIONS: options.encoded(),
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
        }
        began = time.monotonic()
        try:
            program = subprocess.Popen(command, env={**os.environ, **variables}, close_fds=False)
        except OSError as error:
            raise TuneError(f"Cannot run {command[0]}: {error.strerror}.") from None
        log.debug("started %s as process %d", command[0], program.pid)
        relay.start(program)
        meanwhile()
        code = _stop_once_settled(program, directory) if options.is_disposable else program.wait()
        reports = directory.reports()
        runs = _named(reports, time.monotonic() - began)
        return Outcome(code, runs, bool(reports) and not runs)


class _Relay:
    """Passes each signal on to the program, unless the sender has reached it directly."""

    def __init__(self) -> None:
        self.companion: Companion | None = None
        self._program: subprocess.Popen[bytes] | None = None
        self._early: list[int] = []

    def __enter__(self) -> "_Relay":
        self._usual = {number: signal.signal(number, self._relay) for number in relayed_signals()}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._usual.items():
            signal.signal(number, handler)

    def start(self, program: subprocess.Popen[bytes]) -> None:
        self._program = program
        if self.companion:
            self.companion.accompany(program.pid)
        for number in self._early:
            program.send_signal(number)

    def _relay(self, number: int, frame: object) -> None:
        if self._program is None:
            self._early.append(number)
        elif self.companion:  # on Windows, the console tells every process
            with suppress(OSError):
                is_in_our_group = os.getpgid(self._program.pid) == os.getpgrp()
                if not (self.companion.got_it_too(number) and is_in_our_group):
                    os.kill(self._program.pid, number)


def _is_settled(reports: list[LoaderReport]) -> bool:
    """The training loader of every rank here. Only rank 0's launcher ends a job."""
    first = next((report for report in reports if not report.own.rank), None)
    if not (first and first.role.with_gradients):
        return False
    return all(report.settled for report in reports if report.loader == first.loader)


def _stop_once_settled(program: subprocess.Popen[bytes], directory: RunDirectory) -> int:
    while not _is_settled(directory.reports()):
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
    for report in (report for report in reports if not report.own.rank):
        program = report.run.program and replace(report.run.program, seconds=seconds)
        name = "eval" if runs else "train"
        runs[f"{name}-{len(runs)}" if name in runs else name] = replace(
            _with_all_ranks(report, reports), program=program
        )
    return runs


def _with_all_ranks(first: LoaderReport, reports: list[LoaderReport]) -> Run:
    """Those of this node have reported here, and the others to rank 0."""
    here = [report.own for report in reports if report.loader == first.loader]
    by_rank = {one.rank: one for one in (*first.run.ranks, *here)}
    ranks = tuple(by_rank[rank] for rank in sorted(by_rank)) if len(by_rank) > 1 else ()
    findings = (*first.run.findings, *about_ranks(ranks))
    return replace(first.run, ranks=ranks, world_size=len(by_rank), findings=findings)
