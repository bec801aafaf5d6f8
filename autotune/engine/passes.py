"""Opens one pass over a loader, for trials, `apply`, `adaptive` and `run` alike."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterDataPipe

from autotune.engine.reuse import KeptWorkers
from autotune.engine.sending import PipeSending
from autotune.engine.slots import SlotPool, SlotSending
from autotune.engine.stages import Stage, staged_here, with_stages
from autotune.loaders import torch_internals
from autotune.loaders.patches import item_slot, patched, to
from autotune.loaders.rebuild import stock_copy
from autotune.machine.limits import read_limits
from autotune.platform import procfs, system
from autotune.platform.per_process import PerProcess
from autotune.platform.signal_errors import suppress
from autotune.platform.threads import turn_to_fork
from autotune.schema.records import Settings

POOL_SHARE = 0.5  # of the memory, where no forecast has held the queue to a limit
MakeIterator = Callable[[DataLoader], Iterator[Any]]


def can_share_slots() -> bool:
    return procfs.is_open_to_this_user() and not system.limits_addresses()


@dataclass
class _Lasting:
    workers: KeptWorkers = field(default_factory=KeptWorkers)
    pool: SlotPool | None = None
    opening: threading.RLock = field(default_factory=threading.RLock)  # or two get the same slots


class Passes:
    """What outlives a pass over one loader: its slots, and its idle workers."""

    def __init__(self, most_bytes: int | None = None) -> None:
        self._most_bytes, self._lasting = most_bytes, PerProcess(_Lasting)

    def __reduce__(self) -> tuple[object, ...]:
        return Passes, (self._most_bytes,)

    @property
    def restarts_workers(self) -> bool:
        """Although they were to be reused."""
        return self._lasting.here().workers.are_of_no_use

    def open(
        self,
        loader: DataLoader,
        settings: Settings,
        stages: Sequence[Stage],
        make: MakeIterator,
        were_tried: bool = False,
    ) -> Iterator[Any]:
        """`make` gives torch's own iterator, for `loader` or for a stock copy of it.
        `StartingPoint.go_back` explains `were_tried`."""
        if not loader.num_workers:
            iterator = make(loader)
            return (
                staged_here(iterator, stages)
                if stages and torch_internals.has_torchs_fetcher(iterator)
                else iterator
            )
        lasting = self._lasting.here()
        with lasting.opening, _staged(loader, *stages) as staged:
            if settings.reuse_workers and _can_be_reused(staged):
                start = partial(self._start, settings=settings, make=make)
                return lasting.workers.open(
                    staged, with_stages(staged.worker_init_fn).stages, start, were_tried
                )
            return self._start(staged, settings, make)

    def _start(self, loader: DataLoader, settings: Settings, make: MakeIterator) -> Iterator[Any]:
        sending: Stage = PipeSending()
        lasting = self._lasting.here()
        if settings.shared_slots and can_share_slots():
            with suppress(OSError):
                most = self._most_bytes or int(POOL_SHARE * read_limits().memory)
                self._most_bytes, lasting.pool = most, lasting.pool or SlotPool(most)
                sending = lasting.pool.stage(loader.num_workers, loader.prefetch_factor or 2)
        with turn_to_fork(), _staged(loader, sending) as staged:
            iterator = make(staged)
        if lasting.pool and isinstance(sending, SlotSending):
            lasting.pool.lend(sending, iterator)
        return iterator


@contextmanager
def _staged(loader: DataLoader, *stages: Stage) -> Iterator[DataLoader]:
    """A copy, so that another thread does not find these stages in the user's loader. Only one
    that makes its own iterator is changed, for the while."""
    init = with_stages(loader.worker_init_fn, *stages)
    if torch_internals.has_stock_iterator(loader):
        copy = stock_copy(loader)
        copy.worker_init_fn = init
        yield copy
    else:
        with patched([to(item_slot(vars(loader), "worker_init_fn"), init)]):
            yield loader


def _can_be_reused(loader: DataLoader) -> bool:
    is_special = loader.persistent_workers or isinstance(loader.dataset, IterDataPipe)
    return not is_special and torch_internals.has_stock_iterator(loader)
