"""Runs tasks in children, and ends them when they crash, hang or pass a limit."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import psutil

from autotune.machine.limits import free_memory
from autotune.records import Failure, Limits
from autotune.trials import child as children
from autotune.trials.child import Child, Task
from autotune.trials.failures import failure_of, state_from_text
from autotune.trials.janitor import Janitor, end_family
from autotune.trials.memory import TreeMemory
from autotune.units import GIB, MIB, format_bytes, format_seconds

INTERPRETER_SECONDS = 30.0  # extra patience wherever a new one must import torch
RESERVE = 128 * MIB  # below this much free memory, the kernel is about to act
FASTEST_GROWTH = 32 * GIB  # a second, with which many workers could fill memory
OUT_OF_TIME = Failure("out-of-time", "the time budget ran out")


@dataclass
class _Watched:
    child: Child
    due: float
    waits_for: str = "batch"
    outcome: list[Any] = field(default_factory=list)
    memory: TreeMemory | None = None
    step_bytes: int = 0  # what the step took is not loading's
    workers: list[int] = field(default_factory=list)


class Supervisor:
    def __init__(self, limits: Limits, deadline: float, tick: Callable[[], None]) -> None:
        self.limits, self.deadline, self.tick = limits, deadline, tick
        self.janitor = Janitor()

    def remaining(self) -> float:
        return self.deadline - time.monotonic()

    def run(self, task: Task, patience: float) -> Any:
        """The task's result, or a Failure. `patience` is the longest wait for a sign of life."""
        return self.run_together([task], patience)[0]

    def run_together(self, tasks: Sequence[Task], patience: float) -> list[Any]:
        """One failure is the outcome of all."""
        if self.remaining() <= 0:
            return [OUT_OF_TIME] * len(tasks)
        watched: list[_Watched] = []
        try:
            for task in tasks:
                try:
                    child = Child(task, self.janitor.scratch)
                except Exception as error:
                    failure = failure_of(error)
                    if not isinstance(error, OSError):
                        failure = Failure("unpicklable", failure.reason)
                    return [failure] * len(tasks)
                start_up = 0 if children.FORKS else INTERPRETER_SECONDS
                watched.append(_Watched(child, time.monotonic() + patience + start_up))
                self.janitor.watch(one.child.pid for one in watched)
            failed = self._watch(watched, patience)
            return [failed or one.outcome[0] for one in watched]
        finally:
            self._end(watched)

    def _watch(self, watched: list[_Watched], patience: float) -> Failure | None:
        free_before, began = free_memory()[0], time.monotonic()
        next_glance, next_count = 0.0, began + 0.5
        while True:
            for one in watched:
                if failure := self._poll(one, patience):
                    return failure
            if all(one.outcome for one in watched):
                return None
            now = time.monotonic()
            if now > self.deadline:
                return OUT_OF_TIME
            if now > next_glance:
                # Counting a tree is costly, so it is done rarely unless free memory falls.
                free = free_memory()[0]
                if free < min(RESERVE, free_before / 2):
                    return Failure("memory", f"free memory fell to {format_bytes(free)}")
                if now > next_count or free_before - free > 0.8 * self.limits.memory:
                    if failure := self._over_limit(watched):
                        return failure
                    next_count = now + max(0.5, 300 * (time.monotonic() - now))
                self.tick()
                room = min(free, self.limits.memory - (free_before - free))
                pause = max(0.05, 4 * (time.monotonic() - now), min(0.25, room / FASTEST_GROWTH))
                next_glance = time.monotonic() + pause
            # Each waking takes a core from the trial, so only a short task is watched closely.
            time.sleep(0.01 if now < began + 0.3 else 0.04)

    def _poll(self, one: _Watched, patience: float) -> Failure | None:
        code = one.child.exit_code()
        for kind, value in one.child.link.receive():
            if kind == "failure":
                return _with_output(value, one.child.output())
            if kind == "result":
                one.outcome.append(value)
            elif kind == "workers":
                one.workers += value
            elif kind == "memory":
                with suppress(psutil.Error):
                    one.memory = TreeMemory(one.child.pid, value)
            elif kind == "step-bytes":
                one.step_bytes = value
            else:
                # A first step may compile for minutes.
                allowed = max(patience, self.remaining() * 0.8) if value == "step" else patience
                one.due, one.waits_for = time.monotonic() + allowed, value
        if one.outcome:
            return None
        if code is not None:
            return _with_output(Failure("crashed", _death(code)), one.child.output())
        if time.monotonic() > one.due:
            reason = f"no {one.waits_for} was finished within {format_seconds(patience)}"
            return _with_output(Failure("timeout", reason), one.child.output())
        return None

    def _over_limit(self, watched: list[_Watched]) -> Failure | None:
        for one in watched:
            if one.memory is None or one.outcome:
                continue
            main, workers, shared = one.memory.read()
            main = 0 if one.waits_for == "step" else max(0, main - one.step_bytes)
            if main + workers + shared > self.limits.memory:
                return over_limit(main + workers + shared, self.limits)
        return None

    def _end(self, watched: list[_Watched]) -> None:
        for one in watched:
            try:
                end_family(one.child.pid, one.workers)
            except KeyboardInterrupt:
                self._end(watched)
                raise
            one.child.exit_code()
            one.child.discard_files()
        self.janitor.watch(())


def over_limit(used: int, limits: Limits) -> Failure:
    limit = f"{format_bytes(limits.memory)} ({limits.memory_source})"
    return Failure("memory", f"loading took {format_bytes(used)}, over the limit of {limit}")


def _death(code: int) -> str:
    if code >= 0:
        return f"the process exited with code {code}"
    return f"the process was ended by signal {-code} ({signal.strsignal(-code)})"


def _with_output(failure: Failure, output: str) -> Failure:
    """A worker that cannot send its batch, or cannot start, only prints why."""
    if failure.state not in ("timeout", "crashed") or not output:
        return failure
    for line in reversed(output.splitlines()):
        if "autotune.tune()" in line and "TuneError" in line:
            return Failure("error", line.split(": ", 1)[1][:300], output)
        state = state_from_text(line) if "Error" in line else None
        if state and state not in ("timeout", "crashed"):
            return Failure(state, line.strip()[:300], output)
    return Failure(failure.state, failure.reason, output)
