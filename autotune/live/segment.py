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

import torch
from torch.utils.data import DataLoader

from autotune.loaders import rng, torch_internals
from autotune.loaders.index_plan import Entry
from autotune.loaders.rebuild import rebuild, settings_of
from autotune.measure.read_log import Read, ReadLog
from autotune.process.workers import stop_workers, worker_pids
from autotune.schema.records import Settings

PREFLIGHT_BATCHES = 4
HANG_SECONDS = 600  # without a batch under our settings, the user's own take over


class IndexFeed:
    """The private loader's sampler: draws from the epoch's indices until it is closed."""

    def __init__(self, indices: Iterator[Entry]) -> None:
        self.recent: deque[Entry] = deque(maxlen=PREFLIGHT_BATCHES)  # delivered
        self.open(indices)

    def open(self, indices: Iterator[Entry]) -> None:
        self._indices, self.is_open = indices, True
        self.pending: deque[Entry] = deque()  # requested, and not yet delivered
        self._error: Exception | None = None

    def close(self) -> None:
        self.is_open = self._error is not None

    def __iter__(self) -> IndexFeed:
        return self

    def __next__(self) -> Entry:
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
            self.recent.append(self.pending.popleft())

    def raise_error(self) -> None:
        if self._error:
            raise self._error


class Segment:
    def __init__(
        self, template: DataLoader, settings: Settings, indices: Iterator[Entry], timed: bool
    ) -> None:
        self.settings, self.feed = settings, IndexFeed(indices)
        self.is_users = settings == settings_of(template)
        self._template, self._timed = template, timed
        self._read_log: ReadLog | None = None
        self.batches: Iterator[object] = iter(())

    def start(self, seeds: torch.Generator, mid_epoch: bool) -> None:
        settings = self.settings
        self._loader = loader = rebuild(self._template, settings)
        vars(loader)["sampler" if loader.batch_sampler is None else "batch_sampler"] = self.feed
        loader.generator = seeds
        vars(loader)["check_worker_number_rationality"] = lambda: None  # the count is measured
        if mid_epoch and loader.worker_init_fn:
            loader.worker_init_fn = partial(_with_fresh_seeds, loader.worker_init_fn)
        if self._timed and settings.num_workers:
            descriptor, log = tempfile.mkstemp(prefix="autotune-")
            os.close(descriptor)
            weakref.finalize(self, _remove, Path(log), os.getpid())
            loader.worker_init_fn = self._read_log = ReadLog(Path(log), loader.worker_init_fn)
        if settings.num_workers and not self.is_users:
            loader.timeout = loader.timeout or HANG_SECONDS
        self.started = perf_counter()
        self.batches = torch_internals.stock_iterator(loader)
        self.ready = perf_counter()
        if not self.is_users:
            torch_internals.ignore_worker_deaths(self.batches)

    def restart(self, indices: Iterator[Entry]) -> None:
        """Another epoch for persistent workers."""
        self.feed.open(indices)
        torch_internals.restart_iterator(self.batches, self._loader)
        self.started = self.ready = perf_counter()

    def reads(self) -> list[Read]:
        reads = self._read_log.reads() if self._read_log else []
        return [read for read in reads if read.end > self.started]

    @property
    def pids(self) -> list[int]:
        return worker_pids(self.batches)

    def stop(self, patience: float = 5.0) -> None:
        stop_workers(self.batches, patience)


def _with_fresh_seeds(user_init: Callable[[int], None], worker: int) -> None:
    """Reseed after the user's function, or workers that start in mid-epoch could repeat draws."""
    user_init(worker)
    rng.seed_globals(torch_internals.worker_info().seed)


def _remove(log: Path, owner: int) -> None:
    if os.getpid() == owner:
        log.unlink(missing_ok=True)
