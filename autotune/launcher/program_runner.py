"""Runs each trial of a search in the user's program, and starts that again whenever it ends."""

import logging
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from autotune.launcher.program import StartedProgram, started
from autotune.live.run_directory import RunOptions, TrialOrder
from autotune.machine.limits import free_memory
from autotune.process.failures import failure_of_program, tells_of_full_memory
from autotune.schema.records import Effort, Failure, Settings, Stage, Trial, Workload

log = logging.getLogger(__name__)

POLL_SECONDS = 0.05
STOP_SECONDS = 1.0  # a framework may put SIGTERM off until a batch that never comes
LAST_MEMORY = 0.05  # of what was free: the program is ended before the system ends some other
READ_OUTPUT = 2**16  # bytes


class Interrupted(Exception):
    """The program has been passed a signal that was meant to end the job."""

    def __init__(self, number: int) -> None:
        self.number = number


class ProgramRunner:
    """A `Runner` for `Search`. The program's starts are not charged to the budget."""

    def __init__(
        self,
        command: Sequence[str],
        options: RunOptions,
        workload: Workload,
        permits: Callable[[Settings], bool],
        budget: float,
        patience: float,
        reads_leave_a_trace: bool,
        on_trial: Callable[[Trial], None],
    ) -> None:
        """`patience` is how long the program may take to reach its loop."""
        self._command, self._options, self._on_trial = command, options, on_trial
        self.workload, self.permits, self._left = workload, permits, budget
        self._patience, self._reads_leave_a_trace = patience, reads_leave_a_trace
        self._stack = ExitStack()
        self._program: StartedProgram | None = None
        self._served: list[Settings] = []  # by the program that is running
        self._orders, self._least_memory = 0, LAST_MEMORY * free_memory()[0]

    def remaining(self) -> float:
        return self._left

    def check_data(self, workers: int) -> list[Trial]:
        """The program's first run has checked them all."""
        return []

    def warm_cache_if_due(self, settings: Settings) -> bool:
        return False

    def run(self, settings: Settings, effort: Effort, stage: Stage) -> Trial:
        has_read_itself = any(not served.num_workers for served in self._served)
        if settings.num_workers and has_read_itself and self._reads_leave_a_trace:
            self.close()  # workers would inherit what those reads have opened
        is_worn = bool(self._served)
        trial, is_whole = self._order(settings, effort)
        if is_worn and not is_whole and trial.state != "out-of-memory":
            log.debug("the program ended, perhaps at its last step: the trial gets a new one")
            trial, _ = self._order(settings, effort)
        self._left -= trial.seconds
        self._on_trial(trial := replace(trial, stage=stage))
        return trial

    def _order(self, settings: Settings, effort: Effort) -> tuple[Trial, bool]:
        """The trial, and whether the program outlived it."""
        program = self._program or self._start()
        self._orders += 1
        self._output.seek(0, os.SEEK_END)
        program.directory.write_order(TrialOrder(self._orders, settings, effort, self.workload))
        outcome = self._await(program, self._patience + 2 * effort.cutoff_seconds)
        is_whole = isinstance(outcome, Trial) and program.process.poll() is None
        if isinstance(outcome, Trial) and outcome.timing and tells_of_full_memory(self._printed()):
            outcome = Failure("out-of-memory", "the program caught running out of memory")
        if is_whole and isinstance(outcome, Trial):
            self._served.append(settings)
            return outcome, True
        self.close()
        if isinstance(outcome, Failure):
            return Trial(settings, "live", 0.0, failure=outcome), False
        return outcome, False

    def _await(self, program: StartedProgram, seconds: float) -> Trial | Failure:
        deadline = time.monotonic() + seconds
        while True:
            with suppress(subprocess.TimeoutExpired):
                program.process.wait(POLL_SECONDS)
            code, answer = program.process.returncode, program.directory.answer()
            if number := ending_signal(program.signals):
                raise Interrupted(number)
            if answer and answer.number == self._orders and (code == 0 or not answer.is_cut_short):
                return answer.trial
            if code is not None:
                return failure_of_program(code, self._printed())
            if free_memory()[0] < self._least_memory:
                return Failure("out-of-memory", "the machine's memory was about to run out")
            if time.monotonic() > deadline:
                return Failure("timeout", f"the program took over {seconds:.0f} s for one trial")

    def _start(self) -> StartedProgram:
        folder = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="autotune-"))
        path = Path(folder, "output")
        written = self._stack.enter_context(path.open("ab"))
        self._output = self._stack.enter_context(path.open("rb"))
        program = self._stack.enter_context(
            started(self._command, self._options, "trial_hook", written)
        )
        self._stack.callback(program.stop, STOP_SECONDS)
        self._program = program
        return program

    def _printed(self) -> str:
        """The end of what the program has written since the order."""
        size = os.fstat(self._output.fileno()).st_size
        self._output.seek(max(self._output.tell(), size - READ_OUTPUT))
        return self._output.read().decode(errors="replace")

    def close(self) -> None:
        self._program, self._served = None, []
        self._stack.close()


def ending_signal(numbers: Sequence[int]) -> int | None:
    own = {getattr(signal, name, None) for name in ("SIGUSR1", "SIGUSR2")}
    return next((number for number in numbers if number not in own), None)
