"""One pass over the user's data with other settings, by a private stock DataLoader."""

from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter

from torch.utils.data import DataLoader

from autotune.engine.passes import MakeIterator
from autotune.engine.stages import with_stages
from autotune.live.segment import HangWatch, check_channels, shut_down_workers
from autotune.loaders import torch_internals
from autotune.measure.read_log import Read, ReadLog, unnamed_log
from autotune.platform import system
from autotune.process.quarantine import Quarantine
from autotune.process.quiet_context import QuietContext
from autotune.process.workers import stop_workers, worker_pids


class OwnPass(Iterator[object]):
    """Unlike a `Segment`, it leaves the order and the seeds to torch."""

    def __init__(
        self,
        loader: DataLoader,
        adds_workers: bool,
        is_users: bool,
        is_timed: bool,
        opened: Callable[[DataLoader, MakeIterator], Iterator[object]] | None = None,
    ) -> None:
        """`loader` is a private copy. `adds_workers`: the user's has none. `opened` adds stages."""
        self._read_log: ReadLog | None = None
        self._quarantine: Quarantine | None = None
        if loader.num_workers and adds_workers and system.FORKS:
            self._quarantine = Quarantine(trains=True)
            loader.multiprocessing_context = QuietContext(self._quarantine)
        if loader.num_workers and is_timed and (log := unnamed_log()):
            self._read_log = log
            loader.worker_init_fn = with_stages(loader.worker_init_fn, self._read_log)
        self.started = perf_counter()
        make: MakeIterator = torch_internals.stock_iterator
        if loader.num_workers and not is_users:
            watch = HangWatch(self._quarantine)
            make = partial(
                torch_internals.WatchedIterator, on_wait=watch, around_shutdown=shut_down_workers
            )
        self.batches = opened(loader, make) if opened else make(loader)
        if not is_users:
            torch_internals.ignore_worker_deaths(self.batches)
        self.ready = perf_counter()

    def __next__(self) -> object:
        batch = next(self.batches)
        check_channels(self._quarantine)
        return batch

    def reads(self) -> list[Read]:
        return self._read_log.reads() if self._read_log else []

    @property
    def pids(self) -> list[int]:
        return worker_pids(self.batches)

    def stop(self, patience: float) -> None:
        stop_workers(self.batches, patience)
