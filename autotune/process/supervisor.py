"""Runs tasks in children, and ends them when they crash, hang or pass a limit."""

import logging
import math
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar, cast

import psutil

from autotune.machine.clock import Clock
from autotune.machine.limits import free_memory
from autotune.platform import system
from autotune.platform.signal_errors import raise_if_from_a_handler
from autotune.platform.threads import turn_to_fork
from autotune.process.background import leave_if_unwanted
from autotune.process.child import Child
from autotune.process.cleanup import Cleanup, end_family, family_of, is_alive
from autotune.process.deadlock import DEADLOCK, DeadlockDetector
from autotune.process.failures import explained_by_output, failure_of
from autotune.process.interrupts import noting_interrupts
from autotune.process.memory import Baseline, TreeMemory
from autotune.process.messages import (
    Alive,
    Awaited,
    Finished,
    Importing,
    MessageFile,
    Note,
    StepMemory,
    WorkersStarted,
)
from autotune.process.reader_slots import freeing_reader_slots
from autotune.process.stand_ins import Use
from autotune.schema.records import Failure, Limits
from autotune.schema.units import GIB, MIB, format_bytes, format_seconds

log = logging.getLogger(__name__)

INTERPRETER_SECONDS = 30.0  # extra patience wherever a new one must import torch
RESERVE = 128 * MIB  # below this much free memory, the kernel is about to act
FASTEST_GROWTH = 32 * GIB  # a second, with which many workers could fill memory
OUT_OF_TIME = Failure("out-of-time", "the time budget ran out")
SILENCE_SECONDS = 0.5  # between looks for a deadlock in a child that says nothing
FORKS_A_PROCESS = 4  # as long as this many forks take to start, count and end one worker
FIRST_STEP_SHARE = 0.8  # of the time left: a first step may compile for minutes

Outcome = TypeVar("Outcome")


@dataclass
class _Watched:
    child: Child
    due: float
    deadlock: DeadlockDetector
    next_look: float
    fork_seconds: float  # which grow with the memory of this process
    waits_for: Awaited = "batch"
    outcome: Finished | None = None
    memory: TreeMemory | None = None
    has_noted: bool = False
    last_import: float = -math.inf
    has_failed: bool = False
    step_bytes: int = 0  # what the step took is not loading's
    workers: list[int] = field(default_factory=list)


class Supervisor:
    def __init__(
        self, limits: Limits, deadline: float, clock: Clock, tick: Callable[[], None] = lambda: None
    ) -> None:
        """`tick` is called a few times a second while children run. Close it after use."""
        self.limits, self.deadline, self.clock, self.tick = limits, deadline, clock, tick
        with turn_to_fork():
            self.cleanup = Cleanup()
        self.on_note: Callable[[object], None] = lambda note: None
        self.used: set[Use] = set()  # what the last children tried of the program's own channels

    def close(self) -> None:
        self.cleanup.close()

    def remaining(self) -> float:
        return self.deadline - self.clock.now()

    def run(self, task: Callable[[MessageFile], Outcome], patience: float) -> Outcome | Failure:
        """`patience` is the longest wait for a sign of life."""
        outcomes = self.run_together([task], patience)
        return outcomes if isinstance(outcomes, Failure) else outcomes[0]

    def run_together(
        self, tasks: Sequence[Callable[[MessageFile], Outcome]], patience: float, lead: float = 0.0
    ) -> list[Outcome] | Failure:
        """The first failure ends them all. The first task runs alone until its first note, for at
        most `lead` seconds after its start or its last import."""
        if self.remaining() <= 0:
            return OUT_OF_TIME
        watched: list[_Watched] = []
        self.used, failed = set(), None
        try:
            for task in tasks:
                try:
                    with noting_interrupts([], defer=True):  # or nobody would end the child
                        watched.append(self._start(task, patience))
                except Exception as error:
                    raise_if_from_a_handler()
                    failure = failure_of(error)
                    if not isinstance(error, OSError):
                        failure = Failure("unpicklable", failure.reason)
                    return failure
                self.cleanup.watch(one.child.pid for one in watched)
                if len(watched) == 1 and (failed := self._lead(watched[0], patience, lead)):
                    break
            if failed := failed or self._watch(watched, patience):
                if (
                    lead and failed.state != "memory" and not watched[0].has_failed
                ):  # its note must not depend on who is faster
                    self._lead(watched[0], patience, self.remaining())
                if self.used - {"log"}:
                    failed = replace(failed, cause="inherited")
                log.debug("a child failed (%s): %s", failed.state, failed.reason)
                return failed
            return [cast(Outcome, one.outcome.result) for one in watched if one.outcome]
        finally:
            self._end(watched)

    def _start(self, task: Callable[[MessageFile], object], patience: float) -> _Watched:
        began = self.clock.now()
        child, now = Child(task, self.cleanup.scratch), self.clock.now()
        due = now + patience + (0 if system.FORKS else INTERPRETER_SECONDS)
        return _Watched(
            child, due, DeadlockDetector(self.clock), now + SILENCE_SECONDS, now - began
        )

    def _lead(self, one: _Watched, patience: float, seconds: float) -> Failure | None:
        began = self.clock.now()
        while self.clock.now() < max(began, one.last_import) + seconds:
            if one.has_noted or one.outcome:
                break
            self.clock.sleep(0.004)
            leave_if_unwanted()
            if failure := self._poll(one, patience):
                one.has_failed = True
                return failure
        return None

    def _watch(self, watched: list[_Watched], patience: float) -> Failure | None:
        free_before, began = free_memory()[0], self.clock.now()
        forking = sum(one.fork_seconds for one in watched)  # a count takes about as long
        next_look, next_count = 0.0, began + max(0.5, 20 * forking)
        while True:
            for one in watched:
                if failure := self._poll(one, patience):
                    one.has_failed = True
                    return failure
            if all(one.outcome for one in watched):
                return None
            leave_if_unwanted()
            now = self.clock.now()
            if now > self.deadline:
                return OUT_OF_TIME
            if now > next_look:
                # Counting a tree is costly, so it is done rarely unless free memory falls.
                free = free_memory()[0]
                if free < min(RESERVE, free_before / 2):
                    return Failure("memory", f"free memory fell to {format_bytes(free)}")
                if now > next_count or free_before - free > 0.8 * self.limits.memory:
                    if failure := self._over_limit(watched):
                        return failure
                    next_count = now + max(0.5, 300 * (self.clock.now() - now))
                self.tick()
                room = min(free, self.limits.memory - (free_before - free))
                pause = max(0.05, 4 * (self.clock.now() - now), min(0.25, room / FASTEST_GROWTH))
                next_look = self.clock.now() + pause
            # Each waking takes a core from the trial, so only a short task is watched closely.
            self.clock.sleep(0.01 if now < began + 0.3 else 0.04)

    def _poll(self, one: _Watched, patience: float) -> Failure | None:
        code = one.child.exit_code()
        messages = one.child.messages.receive()
        self.used |= one.child.quarantine.stand_ins.used()
        for message in messages:
            one.next_look = self.clock.now() + SILENCE_SECONDS
            one.deadlock.reset()
            match message:
                case Failure():
                    return explained_by_output(message, one.child.output())
                case Finished():
                    one.outcome = message
                case Importing():
                    one.last_import = self.clock.now()
                case WorkersStarted(pids):
                    one.workers += pids
                case Baseline():
                    with suppress(psutil.Error):
                        one.memory = TreeMemory(one.child.pid, message)
                case Note(value):
                    one.has_noted = True
                    self.on_note(value)
                case StepMemory(count):
                    one.step_bytes = count
                case Alive(awaits):
                    compiling = FIRST_STEP_SHARE * self.remaining() if awaits == "step" else 0
                    one.due, one.waits_for = self.clock.now() + max(patience, compiling), awaits
        if one.outcome:
            return None
        if code is not None:
            return explained_by_output(Failure("crashed", _death(code)), one.child.output())
        if self.clock.now() > one.next_look and one.waits_for == "batch":
            one.next_look = self.clock.now() + SILENCE_SECONDS
            if one.deadlock.is_stuck(process.pid for process in family_of(one.child.pid)):
                return DEADLOCK
        late = self.clock.now() - one.due
        if late > 0 and late > FORKS_A_PROCESS * one.fork_seconds * len(family_of(one.child.pid)):
            reason = f"no {one.waits_for} was finished within {format_seconds(patience)}"
            return explained_by_output(Failure("timeout", reason), one.child.output())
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
        with noting_interrupts([], defer=True):
            for one in watched:
                pid = one.child.pid
                with freeing_reader_slots(process.pid for process in family_of(pid)):
                    end_family(pid, one.workers)
                # One that is stuck in the kernel is not waited for.
                one.child.exit_code(wait=not any(map(is_alive, family_of(pid))))
                one.child.discard_files()
            self.cleanup.watch(())


def over_limit(used: int, limits: Limits) -> Failure:
    limit = f"{format_bytes(limits.memory)} ({limits.memory_source})"
    return Failure("memory", f"loading took {format_bytes(used)}, over the limit of {limit}")


def _death(code: int) -> str:
    if code >= 0:
        return f"the process exited with code {code}"
    return f"the process was ended by signal {-code} ({signal.strsignal(-code)})"
