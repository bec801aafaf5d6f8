"""Chooses the iterator for a loader's next epoch: a tuned one, a measured one, or its own."""

import logging
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, get_worker_info

from autotune.engine.passes import MakeIterator
from autotune.live.announce import say
from autotune.live.epochs import Epochs
from autotune.live.forwarding import Forwarding, guarded
from autotune.live.loop_meter import LoopMeter
from autotune.live.stream_pass import StreamPass
from autotune.live.stream_tuning import UNTIL_AN_EPOCH_ENDS, why_no_other_count
from autotune.live.tuner import LiveTuner
from autotune.loaders import torch_internals
from autotune.loaders.describe import length_of
from autotune.loaders.index_plan import epoch_samples
from autotune.loaders.rebuild import is_stateful, settings_of, stock_copy
from autotune.loaders.torch_internals import index_sampler
from autotune.machine.ranks import number_in_environment, process_group
from autotune.platform import system
from autotune.platform.signal_errors import raise_if_from_a_handler
from autotune.process.failures import failure_of
from autotune.schema.records import Workload

log = logging.getLogger(__name__)

PlainIter = Callable[[DataLoader], Iterator[object]]
KEEPS_AN_ITERATOR = "it makes its iterator by itself"
MIN_BATCHES = 4  # in an epoch that is worth tuning


def iterate(
    loader: DataLoader, tuner: LiveTuner, plain: PlainIter, is_custom: bool
) -> Iterator[object]:
    """In place of `plain(loader)`, the loader's own `__iter__`."""
    # A trial's loader, or one inside a dataset.
    if torch_internals.is_intercepted(loader) or get_worker_info():
        return plain(loader)
    if not tuner.opening.acquire(blocking=False):  # waiting for the other thread could deadlock
        return plain(loader)
    try:
        return _open(loader, tuner, plain, is_custom)
    finally:
        tuner.opening.release()


def _open(
    loader: DataLoader, tuner: LiveTuner, plain: PlainIter, is_custom: bool
) -> Iterator[object]:
    if isinstance(kept := torch_internals.persistent_iterator(loader), Epochs):
        if not kept.is_inherited:
            kept.restart(loader)
            return kept
        torch_internals.set_persistent_iterator(loader, None)  # its workers serve the parent
    try:
        why_untuned = why_untunable(loader, is_custom)
        if why_untuned == UNTIL_AN_EPOCH_ENDS:
            why_untuned = why_no_other_count(loader, tuner) or why_untuned
        settings = settings_of(loader if why_untuned else stock_copy(loader))
        if not tuner.has_started:
            tuner.start(loader, _workload(loader), why_untuned)
    except Exception as error:
        raise_if_from_a_handler()
        say(f"cannot tune this loader, so it runs as given: {failure_of(error).reason}")
        return plain(loader)
    if why_untuned == UNTIL_AN_EPOCH_ENDS and settings == tuner.given:
        return StreamPass(loader, tuner)
    if why_untuned or (tuner.why_untuned and not tuner.is_seeded) or settings != tuner.given:
        tuner.passes.in_use, asked = settings, tuner.clock.now()
        batches = plain(loader)
        return Measured(batches, tuner, asked) if tuner.why_untuned else batches
    epochs = Epochs(loader, tuner)
    if loader.persistent_workers:
        torch_internals.set_persistent_iterator(loader, epochs)
    return epochs


def own_iterator(loader: DataLoader, tuner: LiveTuner, make: MakeIterator) -> Iterator[object]:
    """In place of `make(loader)`, which the loader may have called without its `__iter__`."""
    if tuner.has_started and tuner.why_untuned != KEEPS_AN_ITERATOR:
        return tuner.open_untuned(loader, make)
    if not tuner.has_started:
        try:
            tuner.start(loader, _workload(loader), KEEPS_AN_ITERATOR)
        except Exception as error:
            raise_if_from_a_handler()
            log.debug("a loader runs as given: %s", failure_of(error).reason)
            return make(loader)
    asked = tuner.clock.now()
    return Measured(tuner.open_untuned(loader, make), tuner, asked)


def why_untunable(loader: DataLoader, is_custom: bool) -> str | None:
    samplers = (loader.sampler, loader.batch_sampler)
    if is_stateful(loader) or any(hasattr(type(sampler), "state_dict") for sampler in samplers):
        return "its checkpoints depend on its workers"
    if is_custom or not torch_internals.has_stock_iterator(loader):
        return "it iterates in a way of its own"
    if not loader.in_order:
        return "its batches come out of order"
    if multiprocessing.current_process().daemon:
        return "a daemonic process cannot start workers"
    if not (system.FORKS or loader.num_workers or _script_is_guarded()):
        return 'workers would run the script again, as it has no `if __name__ == "__main__":`'
    if isinstance(loader.dataset, IterableDataset):
        return _why_no_other_workers(loader) or UNTIL_AN_EPOCH_ENDS
    batches = length_of(index_sampler(loader))
    return "an epoch has too few batches" if batches is not None and batches < MIN_BATCHES else None


def _why_no_other_workers(stream: DataLoader) -> str | None:
    if stream.persistent_workers:
        return "a stream's persistent workers hold its position"
    if isinstance(stream.dataset, IterDataPipe):
        return "torch shards and seeds a DataPipe by its workers"
    group = process_group()
    if (group.get_world_size() if group else number_in_environment("WORLD_SIZE") or 1) > 1:
        return "ranks with other workers would split the stream in other ways"
    return None


def _script_is_guarded() -> bool:
    file = getattr(sys.modules["__main__"], "__file__", None)
    return file is None or b"__main__" in Path(file).read_bytes()


def _workload(loader: DataLoader) -> Workload:
    if isinstance(loader.dataset, IterableDataset):
        return Workload(stream=True)
    batches = length_of(index_sampler(loader))
    return Workload(epoch_samples(loader), batches, loader.drop_last)


class Measured(Forwarding):
    """For a loader that cannot be switched: measures it, and then only adds up waits."""

    def __init__(self, batches: Iterator[object], tuner: LiveTuner, began: float) -> None:
        super().__init__(tuner)
        self._batches, self._counted_until = batches, began
        self._meter: LoopMeter | None = None
        self._measure(whole_epoch=True)

    def _measure(self, whole_epoch: bool) -> None:
        if not (tuner := self._tuner).settled:
            self._meter = LoopMeter.of(tuner, tuner.given, None, whole_epoch, tuner.policy.live)

    def __len__(self) -> int:
        return len(self._batches)

    def _next(self) -> object:
        if self._meter and self._meter.is_done():
            self._report(epoch_ended=False)
        elif not self._meter and self._tuner.has_outrun_its_trials():
            self._tuner.start_over()
            self._measure(whole_epoch=False)
        asked = self._tuner.clock.now()
        try:
            batch = self._meter.take(self._batches) if self._meter else next(self._batches)
        except StopIteration:
            self._report(epoch_ended=True)
            raise
        before, self._counted_until = self._counted_until, self._tuner.clock.now()
        self._tuner.time.add_batch(self._counted_until - asked, self._counted_until - before)
        return batch

    def _report(self, epoch_ended: bool) -> None:
        meter, self._meter = self._meter, None
        with guarded(self._tuner):
            if meter and (trial := meter.trial(epoch_ended)):
                self._tuner.learn(trial)
