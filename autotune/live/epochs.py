"""The iterator of an adaptive loader: one stream of indices an epoch, loaded in segments."""

from __future__ import annotations

import itertools
import multiprocessing
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from autotune.live.gauge import Gauge
from autotune.live.pilot import Pilot
from autotune.live.record import say
from autotune.live.segment import Segment
from autotune.loaders.describe import Attributes, length_of
from autotune.loaders.plan import Plan, epoch_samples
from autotune.loaders.rebuild import is_stateful, settings_of
from autotune.records import Settings, Workload
from autotune.trials.failures import failure_of

MIN_BATCHES = 4  # in an epoch that is worth tuning
SCOUTED_BATCHES = 4


def iterate(loader: Any, pilot: Pilot, plain: Callable[[Any], Any], is_custom: bool) -> Any:
    """In place of `plain(loader)`, the loader's own `__iter__`."""
    if "_get_iterator" in vars(loader) or get_worker_info():  # a trial's, or inside a dataset
        return plain(loader)
    if isinstance(loader._iterator, Epochs):
        return loader._iterator._reset(loader)
    try:
        why_held = _why_held(loader, is_custom)
        if pilot.found is None:
            pilot.meet(loader, _workload(loader), why_held)
    except Exception as error:
        say(f"cannot tune this loader, so it runs as given: {failure_of(error).reason}")
        return plain(loader)
    if why_held or pilot.held or settings_of(loader) != pilot.given:
        batches = plain(loader)
        return batches if pilot.settled or not pilot.held else Watched(batches, pilot)
    epochs = Epochs(loader, pilot)
    if loader.persistent_workers:
        loader._iterator = epochs
    return epochs


def _why_held(loader: DataLoader, is_custom: bool) -> str | None:
    samplers = (loader.sampler, loader.batch_sampler)
    if isinstance(loader.dataset, IterableDataset):
        return "a stream's workers hold its position"
    if is_stateful(loader) or any(hasattr(sampler, "state_dict") for sampler in samplers):
        return "its checkpoints depend on its workers"
    if is_custom or type(loader)._get_iterator is not DataLoader._get_iterator:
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
    batches = length_of(loader._index_sampler)
    return Workload(epoch_samples(loader), batches, loader.drop_last)


class DatasetChanged(Exception):
    def __str__(self) -> str:
        return "the loop changes the dataset in mid-epoch, which workers would not see"


class _Forwarding:
    """Frameworks look into a loader's iterator."""

    _batches: Any

    def __iter__(self) -> Any:
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_batches":
            raise AttributeError(name)
        return getattr(self._batches, name)


@contextmanager
def _guarded(pilot: Pilot) -> Iterator[None]:
    """A fault of ours must not end the training."""
    try:
        yield
    except Exception as error:
        _give_up(pilot, error)
        pilot.settled = True


def _give_up(pilot: Pilot, error: Exception) -> None:
    reason = failure_of(error).reason
    say(f"going back to your loader's own settings: {reason}")
    pilot.hold(f"tuning was given up ({reason})")


class Watched(_Forwarding):
    """For a loader that cannot be switched: measures it once."""

    def __init__(self, batches: Iterator[Any], pilot: Pilot) -> None:
        self._batches, self._pilot = batches, pilot
        self._gauge: Gauge | None = Gauge(pilot.given, pilot.workload, None, whole_epoch=True)

    def __len__(self) -> int:
        return len(self._batches)

    def __next__(self) -> Any:
        if self._gauge and self._gauge.is_done():
            self._report(epoch_ended=False)
        try:
            return self._gauge.take(self._batches) if self._gauge else next(self._batches)
        except StopIteration:
            self._report(epoch_ended=True)
            raise

    def _report(self, epoch_ended: bool) -> None:
        gauge, self._gauge = self._gauge, None
        with _guarded(self._pilot):
            if gauge and (trial := gauge.trial(epoch_ended)):
                self._pilot.learn(trial)


class Epochs(_Forwarding):
    """Uses the sampler and the random generators exactly as torch's own iterator would."""

    def __init__(self, loader: DataLoader, pilot: Pilot) -> None:
        self._pilot = pilot
        self._segments: deque[Segment] = deque()  # the first delivers; a second is starting
        indices = iter(loader._index_sampler)
        self._seeds = (loader.generator or torch.default_generator).clone_state()
        self._seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
        self._reset(loader, indices)

    def _reset(self, loader: DataLoader, indices: Iterator[Any] | None = None) -> Epochs:
        # A copy: the loader may hold this iterator, and a cycle would keep workers alive.
        self._template = object.__new__(getattr(type(loader), "_autotune_base", type(loader)))
        vars(self._template).update(vars(loader), _iterator=None)
        asks_again = indices is None or loader.num_workers
        self._indices: Iterator[Any] = iter(loader._index_sampler) if asks_again else indices  # type: ignore[assignment]
        self._delivered, self._got = 0, 0.0
        self._gauge: Gauge | None = None
        self._attributes: Attributes | None = None
        self._begun = False
        if loader.num_workers:
            self._begin()
        return self

    def __len__(self) -> int:
        return len(self._template)

    def _begin(self) -> None:
        pilot, self._begun = self._pilot, True
        kept = self._segments.pop() if self._segments else None
        while self._segments:
            self._segments.pop().stop()
        with _guarded(pilot):
            if kept and (kept.settings == pilot.wish or not pilot.repays_a_switch(None)):
                self._segments.append(kept)
                kept.restart(self._indices)
                return self._deliver_from(kept)
        if kept:
            kept.stop()
        self._segments.clear()
        if pilot.needs_scouting():
            entries = list(itertools.islice(self._indices, SCOUTED_BATCHES))
            self._indices = itertools.chain(entries, self._indices)
            with _guarded(pilot):
                if entries:
                    pilot.scout(self._template, Plan.of(self._template, entries))
        self._deliver_from(self._start(pilot.wish))

    def _start(self, settings: Settings) -> Segment:
        """The first segment has the seed that the loader's own workers would get."""
        self._seed = hash((self._seed, 1)) % 2**63
        seeds, self._seeds = self._seeds, torch.Generator().manual_seed(self._seed)
        segment = Segment(self._template, settings, self._indices, not self._pilot.settled)
        try:
            segment.start(seeds, mid_epoch=self._delivered > 0)
        except Exception as error:
            if segment.is_users:
                raise
            return self._fall_back(error, segment)
        self._segments.append(segment)
        return segment

    def _fall_back(self, error: Exception, *failed: Segment) -> Segment:
        """Whatever was requested and not delivered is requested again, with the user's settings."""
        _give_up(self._pilot, error)
        segments = [*self._segments, *failed]
        self._segments.clear()
        pending = [entry for segment in segments for entry in segment.tap.pending]
        self._indices = itertools.chain(pending, self._indices)
        for segment in segments:
            segment.stop(patience=0)
        return self._start(self._pilot.given)

    def _deliver_from(self, segment: Segment) -> None:
        pilot, self._batches, self._gauge, self._got = self._pilot, segment.batches, None, 0.0
        # The user counts on reads in this process, which see a change to the dataset at once.
        added_workers = segment.settings.num_workers and not pilot.given.num_workers
        self._attributes = (
            (self._attributes or Attributes(self._template)) if added_workers else None
        )
        if not pilot.has_measured(segment.settings):
            self._gauge = Gauge(segment.settings, pilot.workload, segment, not self._delivered)

    def __next__(self) -> Any:
        if not self._begun:
            self._begin()
        if self._gauge and self._gauge.is_done():
            self._learn(epoch_ended=False)
        if self._attributes and self._attributes.changed():
            self._attributes = None
            self._deliver_from(self._fall_back(DatasetChanged()))
        asked = perf_counter()
        batch = self._take()
        self._delivered += 1
        # A loop that knows the length never asks past the end.
        if (
            self._gauge
            and self._delivered == self._pilot.workload.batches
            and self._gauge.is_usable
        ):
            self._learn(epoch_ended=False)
        drift, before, self._got = self._pilot.drift, self._got, perf_counter()
        if drift and before and drift.add(self._got - asked, self._got - before):
            if drift.is_lasting:
                self._pilot.start_over()
            self._switch(even_to_the_same=drift.is_lasting)
        return batch

    def _take(self) -> Any:
        while True:
            segment = self._segments[0]
            try:
                batch = self._gauge.take(self._batches) if self._gauge else next(self._batches)
            except StopIteration:
                if segment.tap.is_open:
                    self._learn(epoch_ended=True)
                    segment.tap.raise_error()
                    raise
                self._segments.popleft().stop()
                following = self._segments[0] if self._segments else self._start(self._pilot.wish)
                self._deliver_from(following)
            except Exception as error:
                if not segment.is_users:
                    self._deliver_from(self._fall_back(error))
                    continue
                segment.tap.delivered()  # the loop may catch it, and go on with the next
                raise
            else:
                segment.tap.delivered()
                return batch

    def _learn(self, epoch_ended: bool) -> None:
        gauge, self._gauge = self._gauge, None
        with _guarded(self._pilot):
            if gauge and (trial := gauge.trial(epoch_ended)):
                self._pilot.learn(trial)
        if not epoch_ended:
            self._switch()

    def _switch(self, even_to_the_same: bool = False) -> None:
        """Ends the feed. The next workers start while the queue drains, where both fit."""
        pilot, segment = self._pilot, self._segments[0]
        batches = pilot.workload.batches
        left = batches and max(0, batches - self._delivered - len(segment.tap.pending))
        differs = pilot.wish != segment.settings and pilot.repays_a_switch(left)
        if not segment.tap.is_open or left == 0 or not (differs or even_to_the_same):
            return
        if pilot.needs_scouting() and segment.tap.pending:
            with _guarded(pilot):
                pilot.scout(self._template, Plan.of(self._template, list(segment.tap.pending)))
        segment.tap.close()
        if pilot.may_overlap and pilot.wish.num_workers:
            if (following := self._start(pilot.wish)) is self._segments[0]:
                self._deliver_from(following)
