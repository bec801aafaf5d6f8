"""What a trial's child does. Everything here can be pickled for a new interpreter."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

import cloudpickle
import torch

from autotune.errors import TuneError
from autotune.loaders.batches import size_of
from autotune.loaders.plan import Feed, Plan
from autotune.loaders.rebuild import inner_loader, rebuild, settings_of
from autotune.loaders.source import Source
from autotune.records import Effort, Footprint, Settings, Timing, Workload
from autotune.trials.child import Link
from autotune.trials.failures import EmptyLoader
from autotune.trials.isolation import keep_alive
from autotune.trials.measure import Consumer, Measurement, instrument
from autotune.trials.replay import Replay, StepCost

HELD_BATCHES = 3


@dataclass(frozen=True)
class Setup:
    """A loader with a trial's settings, reading from a place in the plan."""

    source: Source
    settings: Settings
    workload: Workload
    plan: Plan | None
    start: int

    def build(self, pin: bool = False) -> tuple[Any, Feed | None]:
        """Pinning needs the device, so only the caller does it."""
        settings = self.settings.change(pin_memory=pin and self.settings.pin_memory)
        loader = self.source.build(settings)
        if self.source.factory:
            with suppress(TuneError):  # a factory may hand out an object that the user holds
                loader = rebuild(loader, settings_of(loader))
            inner_loader(loader).pin_memory &= pin
        size = settings.batch_size
        if self.plan is None or (
            self.plan.batch_size is None and size != self.source.given.batch_size
        ):
            return loader, None
        return loader, Feed(self.plan, self.start, size, self.workload.epoch_batches(size))


def run_trial(
    setup: Setup,
    effort: Effort,
    step: Callable[[Any], object] | StepCost | None,
    rewind: Callable[[], None] | None,
    link: Link,
) -> tuple[Timing, Footprint, int]:
    """Also returns how many entries of the plan were used."""
    if setup.settings.threads:
        torch.set_num_threads(setup.settings.threads)
    consumer = Consumer(on_progress=link.expect, tell=link.send)
    if isinstance(step, StepCost):
        replay = Replay(step, has_workers=setup.settings.num_workers > 0)
        consumer = replace(consumer, step=replay, synchronize=replay.synchronize)
    elif step and rewind:
        consumer = replace(consumer, step=step, before_epoch=rewind)
    loader, feed = setup.build()
    keep_alive(loader)
    measurement = Measurement(
        loader, setup.settings, setup.workload, feed, effort, consumer, link.scratch
    )
    return *measurement.run(), feed.entries_used if feed else 0


def _open(setup: Setup) -> tuple[Any, Feed | None]:
    loader, feed = setup.build()
    inner = inner_loader(loader)
    instrument(inner, feed, inner.worker_init_fn, keep_alive)
    return loader, feed


def load_batches(setup: Setup, link: Link) -> tuple[list[bytes], int]:
    """A few batches as plain bytes for the caller's step, and last the largest that was seen."""
    loader, feed = _open(setup)
    held: list[Any] = []
    largest, largest_bytes, began = None, -1, perf_counter()
    for count, batch in enumerate(loader, 1):
        link.expect("batch")
        held += [batch][: HELD_BATCHES - len(held)]
        if (size := size_of(batch).bytes) > largest_bytes:
            largest, largest_bytes = batch, size
        if perf_counter() - began > (0.1 if count >= 2 else 1.0) or count * size > 2**26:
            break
    if not held:
        raise EmptyLoader
    batches = [batch for batch in held if batch is not largest] + [largest]
    return list(map(_as_bytes, batches)), feed.entries_used if feed else 0


def _as_bytes(batch: Any) -> bytes:
    """Pickling a view would take its whole storage along, which may be the dataset."""

    def own(leaf: Any) -> Any:
        dense = type(leaf) is torch.Tensor and leaf.layout == torch.strided
        return leaf.clone() if dense and leaf.untyped_storage().nbytes() > 2 * leaf.nbytes else leaf

    with suppress(Exception):
        batch = torch.utils._pytree.tree_map(own, batch)
    return cloudpickle.dumps(batch)


def read_everything(setup: Setup, seconds: float, link: Link) -> None:
    """Fills the cache, so that all later trials find it in the same state."""
    assert setup.plan
    began = perf_counter()
    for _ in itertools.islice(_open(setup)[0], len(setup.plan.entries)):
        link.expect("batch")
        if perf_counter() - began > seconds:
            break
