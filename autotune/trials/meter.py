"""The meter: timestamps around an iterator, whoever's loop consumes it."""

from __future__ import annotations

from collections.abc import Iterator
from time import perf_counter, process_time
from typing import NamedTuple, TypeVar

Batch = TypeVar("Batch")


class Mark(NamedTuple):
    """One batch: when it was asked for, when it came, and when the loop was done with it."""

    asked: float
    got: float
    done: float
    wait_cpu: float
    step_cpu: float

    @property
    def wait(self) -> float:
        return self.got - self.asked

    @property
    def step(self) -> float:
        return self.done - self.got


class Meter:
    """Times one pass, from now. A batch is marked when the next is taken, or by `close_step`."""

    def __init__(self) -> None:
        self.marks: list[Mark] = []
        self.started = self._asked = perf_counter()
        self.ended = 0.0  # unless the pass runs to its end
        self._open: tuple[float, float, float] | None = None
        self._cpu = process_time()

    def take(self, batches: Iterator[Batch]) -> Batch:
        self.close_step()
        batch = next(batches)
        self._open = (perf_counter(), self._cpu, process_time())
        return batch

    def close_step(self) -> None:
        if self._open:
            (got, asked_cpu, got_cpu), self._open = self._open, None
            done, self._cpu = perf_counter(), process_time()
            self.marks.append(
                Mark(self._asked, got, done, got_cpu - asked_cpu, self._cpu - got_cpu)
            )
            self._asked = done

    def extend_step(self) -> None:
        """Count the time since the last mark, a wait for the device, as part of its step."""
        self._asked = perf_counter()
        self.marks[-1] = self.marks[-1]._replace(done=self._asked)
