"""The meter: timestamps around an iterator, whoever's loop consumes it."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from autotune.machine.clock import Clock

Batch = TypeVar("Batch")


class BatchTimes(NamedTuple):
    """One batch: when it was asked for, when it came, and when the loop was done with it."""

    asked: float
    got: float
    done: float
    wait_cpu: float
    step_cpu: float
    own_wait: float = 0.0  # the seconds of each that went to measuring
    own_step: float = 0.0

    @property
    def wait(self) -> float:
        return self.got - self.asked

    @property
    def step(self) -> float:
        return self.done - self.got


class Meter:
    """Times one pass, from now. A batch is marked when the next is taken, or by `close_step`."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.marks: list[BatchTimes] = []
        self.started = self._asked = self._clock.now()
        self.ended = 0.0  # unless the pass runs to its end
        self._open: tuple[float, float, float, float] | None = None
        self._cpu = self._clock.cpu()

    def take(self, batches: Iterator[Batch]) -> Batch:
        self.close_step()
        began = self._clock.now()
        batch = next(batches)
        self._open = (began, self._clock.now(), self._cpu, self._clock.cpu())
        return batch

    def close_step(self, step_alone: float | None = None) -> None:
        """`step_alone` is the step's seconds without the measuring around it, where known."""
        if self._open:
            (began, got, asked_cpu, got_cpu), self._open = self._open, None
            done, self._cpu = self._clock.now(), self._clock.cpu()
            cpu = got_cpu - asked_cpu, self._cpu - got_cpu
            own = () if step_alone is None else (began - self._asked, done - got - step_alone)
            self.marks.append(BatchTimes(self._asked, got, done, *cpu, *own))
            self._asked = done

    def assume_a_usual_step(self) -> None:
        """For a last batch that the loop has yet to get: its step counts as the one before."""
        if self._open:
            self.close_step()
            before, last = self.marks[-2:]
            self.marks[-1] = last._replace(done=last.got + before.step, step_cpu=before.step_cpu)

    def extend_step(self) -> None:
        """Count the time since the last mark, a wait for the device, as part of its step."""
        self._asked = self._clock.now()
        self.marks[-1] = self.marks[-1]._replace(done=self._asked)

    def without_own_time(self) -> Meter:
        """The pass as if measuring had taken no time."""
        net, lost = copy.copy(self), 0.0
        net.marks = []
        for mark in self.marks:
            asked, lost = mark.asked - lost, lost + mark.own_wait
            got, lost = mark.got - lost, lost + mark.own_step
            cpu = max(0.0, mark.wait_cpu - mark.own_wait), max(0.0, mark.step_cpu - mark.own_step)
            net.marks.append(BatchTimes(asked, got, mark.done - lost, *cpu))
        net.ended = self.ended and self.ended - lost
        return net
