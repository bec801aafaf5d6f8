"""A stage is one thing that happens around the reading and collating of every batch."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from operator import attrgetter
from typing import Any

from autotune.loaders import torch_internals
from autotune.platform.system import is_running
from autotune.state.walk import Reads

Fetch = Callable[[Any], object]  # what the sampler gave in, a batch out


class Layer(IntEnum):
    """From the outside in."""

    RESTARTS = -1
    TIMING = 0
    SENDING = 1
    REQUESTS = 2
    LIBRARIES = 3
    SAMPLES = 4


class Stage:
    """It must pickle, for workers that are spawned. Each worker gets a copy of its own."""

    layer: Layer
    seeds_batches = False  # from their requests, whatever state a worker's generators began in

    def start(self, worker: int, init: Callable[[], None]) -> None:
        """In a worker, before its first batch. `init` runs the user's `worker_init_fn`."""
        init()

    def fetch(self, reads: Reads, request: Any, inner: Fetch) -> object:
        """`inner` makes the batch, through the stages further in."""
        return inner(request)

    @property
    def signature(self) -> object:
        """Equal where a worker that has the one stage could serve for the other."""
        return type(self)

    def before_restart(self) -> None:
        """In the training process, before workers that are reused run `start` again."""

    def end_pass(self) -> None:
        """In a worker that may be reused: let go of what reads have made. `start` comes next."""

    def resume(self, start: Callable[[], None], stages: Sequence[Stage]) -> bool:
        """In a worker that is told to resume. False: there is no pass to prepare for yet."""
        return True


@dataclass(frozen=True)
class WorkerStart:
    """The `worker_init_fn` of every loader that has stages."""

    user_init: Callable[[int], None] | None
    stages: tuple[Stage, ...]

    def __call__(self, worker: int) -> None:
        start: Callable[[], None] = partial(self.user_init or _nothing, worker)
        for stage in reversed(self.stages):
            start = partial(stage.start, worker, start)
        # First: torch goes on after an error in here, which it reports with the first batch.
        resume = partial(self.stages[0].resume, start, self.stages) if self.stages else lambda: True
        torch_internals.fetch_in_worker_through(partial(through, self.stages), resume)
        start()
        _exit_if_orphaned()


def _exit_if_orphaned() -> None:
    """torch's worker notes its parent next, and would wait without end for another to die."""
    parent = multiprocessing.parent_process()
    if parent and parent.pid != os.getppid() and not is_running(parent.pid or 0):
        os._exit(1)


def with_stages(init: Callable[[int], None] | None, *stages: Stage) -> WorkerStart:
    """`init` is a loader's `worker_init_fn`, which may have stages already."""
    start = init if isinstance(init, WorkerStart) else WorkerStart(init, ())
    return WorkerStart(start.user_init, _in_order((*start.stages, *stages)))


def staged_here(iterator: Iterator[Any], stages: Sequence[Stage]) -> Iterator[Any]:
    """For torch's iterator of a loader with no workers."""
    return torch_internals.fetching_through(iterator, partial(through, _in_order(stages)))


def through(stages: Sequence[Stage], reads: Reads, request: object, fetch: Fetch) -> object:
    for stage in reversed(stages):
        fetch = partial(stage.fetch, reads, inner=fetch)
    return fetch(request)


def _in_order(stages: Sequence[Stage]) -> tuple[Stage, ...]:
    return tuple(sorted(stages, key=attrgetter("layer")))


def _nothing(worker: int) -> None:
    pass
