"""Starts the user's program with a hook in its environment, and passes signals on to it."""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

import psutil

from autotune.errors import TuneError
from autotune.launcher.signal_helper import SignalHelper, relayed_signals
from autotune.live.run_directory import HOOK, OPTIONS, VARIABLE, RunDirectory, RunOptions
from autotune.platform import system

log = logging.getLogger(__name__)

STOP_SECONDS = 5
Hook = Literal["hook", "observe_hook", "trial_hook"]


@dataclass(frozen=True)
class StartedProgram:
    process: subprocess.Popen[bytes]
    directory: RunDirectory
    began: float
    signals: list[int]  # that this process has been sent since

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began

    def stop(self, patience: float = STOP_SECONDS) -> None:
        """With all that it has started."""
        if self.process.poll() is not None:
            return
        family = []
        with suppress(psutil.Error):
            family = psutil.Process(self.process.pid).children(recursive=True)
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(patience)
        self.process.kill()
        self.process.wait()
        for process in family:
            with suppress(psutil.Error):
                process.kill()


@contextmanager
def started(
    command: Sequence[str], options: RunOptions, hook: Hook, output: IO[bytes] | None = None
) -> Iterator[StartedProgram]:
    """`output` takes the place of its stdout and stderr."""
    if command[0].endswith(".py"):
        if not Path(command[0]).is_file():
            raise TuneError(f"There is no script {command[0]}.")
        command = [sys.executable, *command]
    with ExitStack() as stack:
        relay = stack.enter_context(_Relay())
        temporary = tempfile.TemporaryDirectory(prefix="autotune-", ignore_cleanup_errors=True)
        directory = RunDirectory(Path(stack.enter_context(temporary)))
        if system.HAS_SIGNALS:
            relay.helper = stack.enter_context(closing(SignalHelper(command, directory.folder)))
        path = [str(Path(__file__).with_name("boot")), os.environ.get("PYTHONPATH")]
        variables = {
            **os.environ,
            VARIABLE: str(directory.folder),
            OPTIONS: options.encoded(),
            HOOK: hook,
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
        }
        began = time.monotonic()
        try:
            process = subprocess.Popen(
                command, env=variables, close_fds=False, stdout=output, stderr=output
            )
        except OSError as error:
            raise TuneError(f"Cannot run {command[0]}: {error.strerror}.") from None
        log.debug("started %s as process %d", command[0], process.pid)
        relay.start(process)
        yield StartedProgram(process, directory, began, relay.signals)


class _Relay:
    """Passes each signal on to the program, unless the sender has reached it directly."""

    def __init__(self) -> None:
        self.helper: SignalHelper | None = None
        self._program: subprocess.Popen[bytes] | None = None
        self.signals: list[int] = []

    def __enter__(self) -> "_Relay":
        self._usual = {number: signal.signal(number, self._relay) for number in relayed_signals()}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._usual.items():
            signal.signal(number, handler)

    def start(self, program: subprocess.Popen[bytes]) -> None:
        early, self._program = list(self.signals), program
        if self.helper:
            self.helper.follow(program.pid)
        for number in early:
            program.send_signal(number)

    def _relay(self, number: int, frame: object) -> None:
        self.signals.append(number)
        if self._program and self.helper:  # on Windows, the console tells every process
            with suppress(OSError):
                is_in_our_group = os.getpgid(self._program.pid) == os.getpgrp()
                if not (self.helper.got_it_too(number) and is_in_our_group):
                    os.kill(self._program.pid, number)
