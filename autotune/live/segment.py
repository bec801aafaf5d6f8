"""A stretch of an epoch, loaded by a private stock DataLoader with one set of settings."""

from __future__ import annotations

import multiprocessing
import pickle
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import DataLoader

from autotune.checks import crossing
from autotune.engine.order import END, EpochOrder
from autotune.engine.passes import MakeIterator
from autotune.engine.reuse import ReusedPass
from autotune.engine.seeding import BatchSeeds
from autotune.engine.sending import Arriving
from autotune.engine.stages import Stage, with_stages
from autotune.fast.fast_reads import FastReads
from autotune.live.audit import Auditor
from autotune.live.watch import Diverged, OrderDiverged, Watch
from autotune.live.worker_side import Delivery, InPlaceOfWorkers, Request, SharedKeys
from autotune.loaders import torch_internals
from autotune.loaders.index_plan import Entry
from autotune.loaders.rebuild import rebuild, settings_of
from autotune.machine.clock import SYSTEM_CLOCK
from autotune.measure.read_log import Read, ReadLog, unnamed_log
from autotune.platform import system
from autotune.platform.threads import on_the_main_thread
from autotune.process.deadlock import DEADLOCK, DeadlockDetector
from autotune.process.quarantine import Quarantine
from autotune.process.quiet_context import QuietContext
from autotune.process.reader_slots import freeing_reader_slots
from autotune.process.workers import stop_workers, worker_pids
from autotune.schema.records import Settings
from autotune.state import file_events

DRAWS_UNDER_EXACT = "reads draw random numbers, which other workers would draw differently"
HANG_SECONDS = 600  # without a batch under our settings, the user's own take over


@dataclass
class Epoch:
    """What the segments of one epoch share."""

    loader: DataLoader  # a stock copy of the user's
    order: EpochOrder
    base_seeds: torch.Generator  # in the state from which the user's workers would be seeded
    number: int  # among those of persistent workers
    new_watch: Callable[[], Watch]
    is_seeded: bool = False  # batch by batch; else it is loaded exactly as the user's loader does
    is_exact: bool = False  # no batch is seeded, and none that draws may come from other workers
    salt: int = 0
    reads: FastReads | None = None
    open_untuned: Callable[[DataLoader, MakeIterator], Iterator[Any]] | None = (
        None  # in their place
    )
    # Where the user has no workers:
    seeds: BatchSeeds | None = None
    reads_are_random: bool = False
    draws_natively: bool = False
    watch: Watch | None = None


class IndexFeed:
    """The private loader's sampler: follows the epoch's order until it is closed."""

    def __init__(self, epoch: Epoch, position: int, as_requests: bool, turns: int = 0) -> None:
        """`turns` empty requests come first, so that the next goes to the worker after them."""
        self._as_requests, self._turns = as_requests, turns
        self.open(epoch, position)

    def open(self, epoch: Epoch, position: int) -> None:
        self._order, self._number, self._salt = epoch.order, epoch.number, epoch.salt
        self._keys = epoch.seeds.keys if epoch.seeds else ()
        self.position = position  # of the next batch to deliver
        self.pending: deque[Entry] = deque()  # requested, and not yet delivered
        self.is_open, self.is_used_up = True, False

    @property
    def end(self) -> int:
        """The first position that it has not requested."""
        return self.position + len(self.pending)

    def __iter__(self) -> IndexFeed:
        return self

    def __next__(self) -> Entry:
        if self._turns:
            self._turns -= 1
            return Request(None, self._number, -1)
        if not self.is_open or self.is_used_up:
            raise StopIteration
        position = self.end
        if (entry := self._order.expected(position)) is END:
            self.is_used_up = True
            raise StopIteration
        self.pending.append(entry)
        if not self._as_requests:
            return entry
        return Request(entry, self._number, position, self._salt, self._keys, file_events.changes)

    def delivered(self) -> None:
        if self.pending:
            self.pending.popleft()
        self.position += 1


class Segment(Iterator[object]):
    def __init__(self, epoch: Epoch, settings: Settings, position: int, auditor: Auditor) -> None:
        self.settings, self._epoch, self._auditor = settings, epoch, auditor
        workers, given = settings.num_workers, settings_of(epoch.loader)
        # With the user's count, each worker draws what the user's would, if it gets the same turns.
        self._is_alike = epoch.is_exact and workers == given.num_workers > 0
        self.is_users = settings == given or (self._is_alike and settings.queued == given.queued)
        self._turns = position % workers if self._is_alike else 0
        self._answers = epoch.is_seeded and workers > 0 and (self._turns > 0 or not self._is_alike)
        self.feed = IndexFeed(epoch, position, self._answers, self._turns)
        self._first = position
        self._read_log: ReadLog | None = None
        self._quarantine: Quarantine | None = None
        self.batches: Iterator[object] = iter(())

    def start(self, is_timed: bool) -> None:
        settings, epoch = self.settings, self._epoch
        self._loader = loader = rebuild(epoch.loader, settings)
        vars(loader)["sampler" if loader.batch_sampler is None else "batch_sampler"] = self.feed
        loader.generator = epoch.base_seeds.clone_state()
        self.started = perf_counter()
        stages = [self._answering_stage(loader)] if self._answers else []
        self._start_worker = with_stages(loader.worker_init_fn, *stages)
        is_logged = settings.num_workers and (is_timed or settings.reuse_workers)
        if is_logged and (log := unnamed_log()):
            stages.append(log)
            self._read_log = log
        if stages:
            loader.worker_init_fn = with_stages(loader.worker_init_fn, *stages)
        make: MakeIterator = torch_internals.stock_iterator
        if settings.num_workers:
            on_wait = _nothing if self.is_users else HangWatch(self._quarantine)
            make = partial(
                torch_internals.WatchedIterator, on_wait=on_wait, around_shutdown=shut_down_workers
            )
        if epoch.reads and settings.is_fast:
            self.batches = epoch.reads.make_iterator(loader, settings, make)
        else:
            self.batches = epoch.open_untuned(loader, make) if epoch.open_untuned else make(loader)
        if isinstance(self.batches, ReusedPass):  # its workers may be those of an earlier segment
            first: Any = self.batches.first_loader
            self._quarantine = getattr(first.multiprocessing_context, "quarantine", None)
            self._read_log = next(
                (s for s in first.worker_init_fn.stages if isinstance(s, ReadLog)), None
            )
        elif settings.num_workers:
            torch_internals.disown_in_forks(self.batches)
        self.ready = perf_counter()
        if not self.is_users:
            torch_internals.ignore_worker_deaths(self.batches)

    def _answering_stage(self, loader: DataLoader) -> Stage:
        epoch = self._epoch
        if epoch.seeds is None:
            context = loader.multiprocessing_context or multiprocessing
            keys = None if epoch.is_exact else SharedKeys(context)
            return InPlaceOfWorkers(keys, epoch.loader.num_workers)
        if not epoch.watch or epoch.watch.has_read_here:  # which may have made tables of its own
            if epoch.watch:
                epoch.watch.check_loop()
            epoch.watch = epoch.new_watch()
        if system.FORKS:
            self._quarantine = Quarantine(trains=True)
            loader.multiprocessing_context = QuietContext(self._quarantine)
        else:  # spawning would move the program's tensors away from the arrays that they view
            for name in ("dataset", "collate_fn"):
                vars(loader)[name] = Arriving(pickle.loads, pickle.dumps(getattr(loader, name)))
        return epoch.watch.stage(self._quarantine.files if self._quarantine else ())

    def restart(self, epoch: Epoch, position: int = 0) -> None:
        """The same workers drop what they have queued, and go on from there."""
        self._epoch = epoch
        self.feed.open(epoch, position)
        torch_internals.restart_iterator(self.batches, self._loader)
        self.time_from_now()

    def time_from_now(self) -> None:
        self.started = self.ready = perf_counter()

    def __next__(self) -> object:
        epoch, feed = self._epoch, self.feed
        if epoch.watch and (feed.is_open or feed.pending):
            epoch.watch.check_loop()
        if not self.settings.num_workers:
            return self._read_here()
        entry = feed.pending[0] if feed.pending else END
        if (feed.is_open or feed.pending) and not epoch.order.confirms(feed.position, entry):
            raise OrderDiverged
        while self._turns:
            self._turns -= 1
            next(self.batches)
        delivery = next(self.batches)
        if not isinstance(delivery, Delivery):
            return delivery
        if delivery.drawn and epoch.is_exact and not self._is_alike:
            raise Diverged(DRAWS_UNDER_EXACT)
        if epoch.seeds and epoch.watch:
            check_channels(self._quarantine)
            epoch.watch.check_delivery(delivery)
            if system.FORKS and self._auditor.is_due():
                workers = self.settings.num_workers
                request = Request(entry, 0, feed.position, epoch.salt, epoch.seeds.keys)
                seat = ((feed.position - self._first) % workers, workers)
                self._auditor.start(epoch.loader, self._start_worker, request, seat, delivery.batch)
            epoch.seeds.advance(delivery.drawn)
            if delivery.output:
                delivery.output.let_out()
        return delivery.batch

    def _read_here(self) -> object:
        epoch, read = self._epoch, self.batches.__next__
        # Putting the generators back from another thread would undo the loop's own draws.
        is_main = on_the_main_thread()
        if epoch.seeds and epoch.draws_natively and not epoch.is_exact:
            epoch.seeds.seed_unreadable(epoch.salt, self.feed.position)
        if not epoch.seeds or epoch.is_exact or not is_main:
            batches = [read()]
        elif epoch.reads_are_random or not (batches := epoch.seeds.read_unless_random(read)):
            epoch.reads_are_random = True
            self.feed.pending.clear()  # so that the same entry is read again
            batches = [epoch.seeds.read_here(read, self.feed.position)]
        if epoch.watch:
            epoch.watch.note_read_here()
        return batches[0]

    def reads(self) -> list[Read]:
        reads = self._read_log.reads() if self._read_log else []
        return [read for read in reads if read.end > self.started]

    @property
    def pids(self) -> list[int]:
        return worker_pids(self.batches)

    def stop(self, patience: float = 5.0) -> None:
        """A worker that is killed in mid-read may leave a lock of the user's held."""
        stop_workers(self.batches, patience)


class HangWatch:
    """Called while the loop waits for workers that the user did not ask for."""

    def __init__(self, quarantine: Quarantine | None) -> None:
        self._quarantine, self._deadlock = quarantine, DeadlockDetector(SYSTEM_CLOCK)
        self._waited = 0.0

    def __call__(self, pids: list[int], waited: float) -> None:
        if waited <= self._waited:  # for another batch
            self._deadlock.reset()
        self._waited = waited
        check_channels(self._quarantine)
        if not all(map(system.is_running, pids)):
            raise Diverged("a worker was killed", is_stuck=True)
        if self._deadlock.is_stuck(pids):
            clearance = crossing.judge_failure(DEADLOCK, (), Settings())
            raise Diverged(f"in a worker, {DEADLOCK.reason}", clearance, is_stuck=True)
        if waited > HANG_SECONDS:
            raise Diverged(f"no batch came for {HANG_SECONDS} s", is_stuck=True)


def check_channels(quarantine: Quarantine | None) -> None:
    if quarantine and (used := quarantine.stand_ins.used()):
        why = "reads use a connection or a pipe that was opened before the workers"
        raise Diverged(why, crossing.judge_channels(used, Settings()))


def _nothing(pids: list[int], waited: float) -> None:
    pass


def shut_down_workers(pids: list[int], shut_down: Callable[[], None]) -> None:
    with freeing_reader_slots(pids):
        shut_down()
