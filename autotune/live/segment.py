"""A stretch of an epoch, loaded by a private stock DataLoader with one set of settings."""

from __future__ import annotations

import os
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from autotune.loaders import rng
from autotune.loaders.rebuild import rebuild, settings_of
from autotune.records import Settings
from autotune.trials.measure import ignore_worker_deaths, stop_workers
from autotune.trials.stopwatch import Read, Stopwatch

HANG_SECONDS = 600  # without a batch under our settings, the user's own take over


class Tap:
    """The private loader's sampler: draws from the epoch's indices until it is closed."""

    def __init__(self, indices: Iterator[Any]) -> None:
        self.open(indices)

    def open(self, indices: Iterator[Any]) -> None:
        self._indices, self.is_open = indices, True
        self.pending: deque[Any] = deque()  # requested, and not yet delivered
        self._error: Exception | None = None

    def close(self) -> None:
        self.is_open = self._error is not None

    def __iter__(self) -> Tap:
        return self

    def __next__(self) -> Any:
        if not self.is_open or self._error:
            raise StopIteration
        try:
            self.pending.append(next(self._indices))
        except StopIteration:
            raise
        except Exception as error:  # the sampler's own: due after the batches before it
            self._error = error
            raise StopIteration from None
        return self.pending[-1]

    def delivered(self) -> None:
        if self.pending:
            self.pending.popleft()

    def raise_error(self) -> None:
        if self._error:
            raise self._error


class Segment:
    def __init__(
        self, template: DataLoader, settings: Settings, indices: Iterator[Any], timed: bool
    ) -> None:
        self.settings, self.tap = settings, Tap(indices)
        self.is_users = settings == settings_of(template)
        self._template, self._timed = template, timed
        self._stopwatch: Stopwatch | None = None
        self.batches: Any = None

    def start(self, seeds: torch.Generator, mid_epoch: bool) -> None:
        settings = self.settings
        self._loader = loader = rebuild(self._template, settings)
        vars(loader)["sampler" if loader.batch_sampler is None else "batch_sampler"] = self.tap
        loader.generator = seeds
        vars(loader)["check_worker_number_rationality"] = lambda: None  # the count is measured
        if mid_epoch and loader.worker_init_fn:
            loader.worker_init_fn = partial(_with_fresh_seeds, loader.worker_init_fn)
        if self._timed and settings.num_workers:
            descriptor, log = tempfile.mkstemp(prefix="autotune-")
            os.close(descriptor)
            weakref.finalize(self, _remove, Path(log), os.getpid())
            loader.worker_init_fn = self._stopwatch = Stopwatch(Path(log), loader.worker_init_fn)
        if settings.num_workers and not self.is_users:
            loader.timeout = loader.timeout or HANG_SECONDS
        self.started = perf_counter()
        self.batches = DataLoader._get_iterator(loader)
        self.ready = perf_counter()
        if not self.is_users:
            ignore_worker_deaths(self.batches)

    def restart(self, indices: Iterator[Any]) -> None:
        """Another epoch for persistent workers."""
        self.tap.open(indices)
        self.batches._reset(self._loader)
        self.started = self.ready = perf_counter()

    def reads(self) -> list[Read]:
        reads = self._stopwatch.reads() if self._stopwatch else []
        return [read for read in reads if read.end > self.started]

    @property
    def pids(self) -> list[int]:
        return [worker.pid for worker in getattr(self.batches, "_workers", ())]

    def stop(self, patience: float = 5.0) -> None:
        stop_workers(self.batches, patience)


def _with_fresh_seeds(user_init: Callable[[int], None], worker: int) -> None:
    """One that sets fixed seeds would start the epoch's random numbers over."""
    user_init(worker)
    info: Any = get_worker_info()
    rng.seed_globals(info.seed)


def _remove(log: Path, owner: int) -> None:
    if os.getpid() == owner:
        log.unlink(missing_ok=True)
