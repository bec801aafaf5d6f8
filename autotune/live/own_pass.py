"""One pass over the user's data with other settings, by a private stock DataLoader."""

from collections.abc import Iterator
from time import perf_counter

from torch.utils.data import DataLoader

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
        self, loader: DataLoader, adds_workers: bool, is_users: bool, is_timed: bool
    ) -> None:
        """`loader` is a private copy. `adds_workers`: the user's own has none."""
        self._read_log: ReadLog | None = None
        self._quarantine: Quarantine | None = None
        if loader.num_workers and adds_workers and system.FORKS:
            self._quarantine = Quarantine(trains=True)
            loader.multiprocessing_context = QuietContext(self._quarantine)
        if loader.num_workers and is_timed and (log := unnamed_log(self)):
            self._read_log = ReadLog(log)
            loader.worker_init_fn = with_stages(loader.worker_init_fn, self._read_log)
        self.started = perf_counter()
        if loader.num_workers and not is_users:
            watch = HangWatch(self._quarantine)
            self.batches: Iterator[object] = torch_internals.WatchedIterator(
                loader, watch, shut_down_workers
            )
            torch_internals.ignore_worker_deaths(self.batches)
        else:
            self.batches = torch_internals.stock_iterator(loader)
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
