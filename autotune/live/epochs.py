"""The iterator of an adaptive loader: one stream of indices an epoch, loaded in segments."""

import itertools
import logging
import multiprocessing
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from autotune.live.announce import say
from autotune.live.loop_meter import LoopMeter
from autotune.live.segment import PREFLIGHT_BATCHES, Segment
from autotune.live.tuner import LiveTuner
from autotune.loaders import torch_internals
from autotune.loaders.describe import DatasetChangeDetector, length_of
from autotune.loaders.index_plan import Entry, IndexPlan, epoch_samples
from autotune.loaders.rebuild import is_stateful, settings_of
from autotune.loaders.torch_internals import Restartable, index_sampler
from autotune.process.failures import failure_of
from autotune.schema.records import Settings, Workload
from autotune.schema.wording import describe_settings

log = logging.getLogger(__name__)

PlainIter = Callable[[DataLoader], Iterator[object]]
MIN_BATCHES = 4  # in an epoch that is worth tuning


def iterate(
    loader: DataLoader, tuner: LiveTuner, plain: PlainIter, is_custom: bool
) -> Iterator[object]:
    """In place of `plain(loader)`, the loader's own `__iter__`."""
    # A trial's loader, or one inside a dataset.
    if torch_internals.is_intercepted(loader) or get_worker_info():
        return plain(loader)
    if isinstance(kept := torch_internals.persistent_iterator(loader), Epochs):
        kept.restart(loader)
        return kept
    try:
        why_untuned = _why_untunable(loader, is_custom)
        if not tuner.has_started:
            tuner.start(loader, _workload(loader), why_untuned)
    except Exception as error:
        say(f"cannot tune this loader, so it runs as given: {failure_of(error).reason}")
        return plain(loader)
    if why_untuned or tuner.why_untuned or settings_of(loader) != tuner.given:
        batches = plain(loader)
        return batches if tuner.settled or not tuner.why_untuned else MeasuredOnce(batches, tuner)
    epochs = Epochs(loader, tuner)
    if loader.persistent_workers:
        torch_internals.set_persistent_iterator(loader, epochs)
    return epochs


def _why_untunable(loader: DataLoader, is_custom: bool) -> str | None:
    samplers = (loader.sampler, loader.batch_sampler)
    if isinstance(loader.dataset, IterableDataset):
        return "a stream's workers hold its position"
    if is_stateful(loader) or any(hasattr(sampler, "state_dict") for sampler in samplers):
        return "its checkpoints depend on its workers"
    if is_custom or not torch_internals.has_stock_iterator(loader):
        return "it iterates in a way of its own"
    if not loader.in_order:
        return "its batches come out of order"
    if multiprocessing.current_process().daemon:
        return "a daemonic process cannot start workers"
    batches = length_of(loader)
    return "an epoch has too few batches" if batches is not None and batches < MIN_BATCHES else None


def _workload(loader: DataLoader) -> Workload:
    if isinstance(loader.dataset, IterableDataset):
        return Workload(stream=True)
    batches = length_of(index_sampler(loader))
    return Workload(epoch_samples(loader), batches, loader.drop_last)


class DatasetChanged(Exception):
    def __str__(self) -> str:
        return "the loop changes the dataset in mid-epoch, which workers would not see"


class _Forwarding(Iterator[object]):
    """Frameworks look into a loader's iterator."""

    _batches: Any  # torch's, or whatever the user's loader returns

    def __getattr__(self, name: str) -> object:
        if name.startswith("__") or name == "_batches":
            raise AttributeError(name)
        return getattr(self._batches, name)


@contextmanager
def _guarded(tuner: LiveTuner) -> Iterator[None]:
    """A fault of ours must not end the training."""
    try:
        with tuner.time.tuning():
            yield
    except Exception as error:
        _give_up(tuner, error)
        tuner.settled = True


def _give_up(tuner: LiveTuner, error: Exception) -> None:
    reason = failure_of(error).reason
    say(f"going back to your loader's own settings: {reason}")
    tuner.stop_tuning(f"tuning was given up ({reason})")


class MeasuredOnce(_Forwarding):
    """For a loader that cannot be switched: measures it once."""

    def __init__(self, batches: Iterator[object], tuner: LiveTuner) -> None:
        self._batches, self._tuner = batches, tuner
        self._meter: LoopMeter | None = LoopMeter(
            tuner.given, tuner.workload, None, True, tuner.policy.live, tuner.clock
        )

    def __len__(self) -> int:
        return len(self._batches)

    def __next__(self) -> object:
        if self._meter and self._meter.is_done():
            self._report(epoch_ended=False)
        try:
            return self._meter.take(self._batches) if self._meter else next(self._batches)
        except StopIteration:
            self._report(epoch_ended=True)
            raise

    def _report(self, epoch_ended: bool) -> None:
        meter, self._meter = self._meter, None
        with _guarded(self._tuner):
            if meter and (trial := meter.trial(epoch_ended)):
                self._tuner.learn(trial)


class Epochs(_Forwarding, Restartable):
    """Uses the sampler and the random generators exactly as torch's own iterator would."""

    def __init__(self, loader: DataLoader, tuner: LiveTuner) -> None:
        self._tuner = tuner
        self._segments: deque[Segment] = deque()  # the first delivers; a second is starting
        indices = iter(index_sampler(loader))
        self._seeds = (loader.generator or torch.default_generator).clone_state()
        self._seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
        self.restart(loader, indices)

    def restart(self, loader: DataLoader, indices: Iterator[Entry] | None = None) -> None:
        # A copy: the loader may hold this iterator, and a cycle would keep workers alive.
        self._template = object.__new__(getattr(type(loader), "_autotune_base", type(loader)))
        vars(self._template).update(torch_internals.attributes_without_iterator(loader))
        asks_again = indices is None or loader.num_workers
        self._indices: Iterator[Entry] = iter(index_sampler(loader)) if asks_again else indices  # type: ignore[assignment]
        self._delivered, self._got = 0, 0.0
        self._counted_until = self._tuner.clock.now()
        self._meter: LoopMeter | None = None
        self._changes: DatasetChangeDetector | None = None
        self._begun = False
        if loader.num_workers:
            self._begin()

    def __len__(self) -> int:
        return len(self._template)

    def _begin(self) -> None:
        tuner, self._begun = self._tuner, True
        kept = self._segments.pop() if self._segments else None
        while self._segments:
            self._segments.pop().stop()
        with _guarded(tuner):
            if kept and (kept.settings == tuner.wanted or not tuner.repays_a_switch(None)):
                self._segments.append(kept)
                kept.restart(self._indices)
                return self._deliver_from(kept)
        if kept:
            kept.stop()
        self._segments.clear()
        if tuner.needs_preflight():
            entries = list(itertools.islice(self._indices, PREFLIGHT_BATCHES))
            self._indices = itertools.chain(entries, self._indices)
            with _guarded(tuner):
                if entries:
                    tuner.run_preflight(self._template, IndexPlan.of(self._template, entries))
        self._deliver_from(self._start(tuner.wanted))

    def _start(self, settings: Settings) -> Segment:
        """The first segment has the seed that the loader's own workers would get."""
        self._seed = hash((self._seed, 1)) % 2**63
        seeds, self._seeds = self._seeds, torch.Generator().manual_seed(self._seed)
        segment = Segment(self._template, settings, self._indices, self._tuner.is_measuring)
        try:
            segment.start(seeds, mid_epoch=self._delivered > 0)
        except Exception as error:
            if segment.is_users:
                raise
            return self._fall_back(error, segment)
        log.debug("loading with %s from batch %d", describe_settings(settings), self._delivered)
        self._segments.append(segment)
        return segment

    def _fall_back(self, error: Exception, *failed: Segment) -> Segment:
        """Whatever was requested and not delivered is requested again, with the user's settings."""
        _give_up(self._tuner, error)
        segments = [*self._segments, *failed]
        self._segments.clear()
        pending = [entry for segment in segments for entry in segment.feed.pending]
        self._indices = itertools.chain(pending, self._indices)
        for segment in segments:
            segment.stop(patience=0)
        return self._start(self._tuner.given)

    def _deliver_from(self, segment: Segment) -> None:
        tuner, self._batches, self._meter, self._got = self._tuner, segment.batches, None, 0.0
        # The user counts on reads in this process, which see a change to the dataset at once.
        if not tuner.given.num_workers and (segment.settings.num_workers or tuner.is_measuring):
            self._changes = self._changes or DatasetChangeDetector(self._template)
        if effort := tuner.effort_for(segment.settings):
            whole_epoch = not self._delivered
            self._meter = LoopMeter(
                segment.settings, tuner.workload, segment, whole_epoch, effort, tuner.clock
            )

    def __next__(self) -> object:
        if not self._begun:
            self._begin()
        if self._meter and self._meter.is_done():
            self._learn(epoch_ended=False)
        if self._changes and self._segments[0].settings.num_workers and self._changes.changed():
            self._changes = None
            self._deliver_from(self._fall_back(DatasetChanged()))
        asked = self._tuner.clock.now()
        batch = self._take()
        self._delivered += 1
        # A loop that knows the length never asks past the end.
        if (
            self._meter
            and self._delivered == self._tuner.workload.batches
            and self._meter.is_usable
        ):
            self._learn(epoch_ended=False)
        drift, before, self._got = self._tuner.drift, self._got, self._tuner.clock.now()
        self._tuner.time.batches += 1
        self._tuner.time.loop_seconds += self._got - self._counted_until
        self._counted_until = self._got
        if (
            drift
            and before
            and not self._meter
            and drift.add(self._got - asked, self._got - before)
        ):
            if drift.is_lasting:
                self._tuner.start_over()
            with _guarded(self._tuner):
                self._tuner.start_round_if_due()
                self._tuner.update_report()
            self._switch(even_to_the_same=drift.is_lasting)
        return batch

    def _take(self) -> object:
        while True:
            segment = self._segments[0]
            try:
                batch = self._meter.take(self._batches) if self._meter else next(self._batches)
            except StopIteration:
                if segment.feed.is_open:
                    self._learn(epoch_ended=True)
                    with _guarded(self._tuner):
                        self._tuner.update_report()
                    segment.feed.raise_error()
                    raise
                self._segments.popleft().stop()
                following = self._segments[0] if self._segments else self._start(self._tuner.wanted)
                self._deliver_from(following)
            except Exception as error:
                if not segment.is_users:
                    self._deliver_from(self._fall_back(error))
                    continue
                segment.feed.delivered()  # the loop may catch it, and go on with the next
                raise
            else:
                segment.feed.delivered()
                return batch

    def _learn(self, epoch_ended: bool) -> None:
        meter, self._meter = self._meter, None
        with _guarded(self._tuner):
            if meter and (trial := meter.trial(epoch_ended)):
                if self._changes and not trial.settings.num_workers and self._changes.changed():
                    self._tuner.stop_tuning(str(DatasetChanged()))
                self._tuner.learn(trial)
        if not epoch_ended:
            self._switch()

    def _switch(self, even_to_the_same: bool = False) -> None:
        """Give the current workers no more indices. Start the next ones now, if memory allows."""
        tuner, segment = self._tuner, self._segments[0]
        batches = tuner.workload.batches
        left = batches and max(0, batches - self._delivered - len(segment.feed.pending))
        differs = tuner.wanted != segment.settings and tuner.repays_a_switch(left)
        if not segment.feed.is_open or left == 0 or not (differs or even_to_the_same):
            return
        if tuner.needs_preflight() and (
            entries := [*(segment.feed.pending or segment.feed.recent)]
        ):
            with _guarded(tuner):
                tuner.run_preflight(self._template, IndexPlan.of(self._template, entries))
        segment.feed.close()
        if tuner.may_overlap and tuner.wanted.num_workers:
            if (following := self._start(tuner.wanted)) is self._segments[0]:
                self._deliver_from(following)
