"""What a trial's child does. Everything here can be pickled for a new interpreter."""

import itertools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import cloudpickle
import torch

from autotune.errors import TuneError
from autotune.fast.fast_reads import FastReads
from autotune.fast.loader import give_shortcuts
from autotune.loaders.batches import size_of
from autotune.loaders.index_plan import IndexPlan, PlanSampler
from autotune.loaders.rebuild import (
    inner_loader,
    keeps_an_iterator,
    rebuild,
    settings_of,
    stock_copy,
)
from autotune.loaders.source import Source
from autotune.loaders.torch_internals import map_leaves
from autotune.measure.step_writes import WatchedStep
from autotune.measure.trial_loop import Consumer, TrialLoop, instrument
from autotune.process.failures import EmptyLoader
from autotune.process.isolation import keep_alive
from autotune.process.messages import MessageFile
from autotune.process.openmp import with_threads
from autotune.schema.records import Effort, Footprint, Settings, Timing, Workload
from autotune.step.calibration import Step, StepCost
from autotune.step.replay import Replay

HELD_BATCHES = 3
MAX_LOADED_BYTES = 2**26  # in the search for the largest batch


@dataclass(frozen=True)
class TrialSetup:
    """A loader with a trial's settings, reading from a place in the plan."""

    source: Source
    settings: Settings
    workload: Workload
    plan: IndexPlan | None
    start: int
    bare: bool = False  # without its wrapper, which works only in the caller
    reads: FastReads | None = None
    writes_files: bool = False  # its reads do

    def build(self, pin: bool = False) -> tuple[Any, PlanSampler | None]:
        """Pinning needs the device, so only the caller does it."""
        settings = self.settings.change(pin_memory=pin and self.settings.pin_memory)
        loader = self.source.build(settings)
        if self.source.factory:
            with suppress(TuneError):  # a factory may hand out an object that the user holds
                loader = rebuild(loader, settings_of(loader))
            inner_loader(loader).pin_memory &= pin
            if keeps_an_iterator(loader):  # which is drawing from the user's sampler already
                return loader, None
        loader, size = (
            stock_copy(inner_loader(loader)) if self.bare else loader,
            settings.batch_size,
        )
        if self.reads:
            give_shortcuts(loader, settings, self.reads)
        if self.plan is None or (
            self.plan.batch_size is None and size != self.source.given.batch_size
        ):
            return loader, None
        return loader, PlanSampler(self.plan, self.start, size, self.workload.epoch_batches(size))


class Measured(NamedTuple):
    timing: Timing
    footprint: Footprint
    entries_used: int  # of the plan
    step_writes: tuple[str, ...] = ()  # to what reads use


def run_trial(
    setup: TrialSetup,
    effort: Effort,
    step: Step | StepCost | None,
    rewind: Callable[[], None] | None,
    messages: MessageFile,
) -> Measured:
    only_receives = step is None and setup.settings.num_workers
    measure = partial(_measure, setup, effort, step, rewind, messages)
    return with_threads(1 if only_receives else setup.settings.threads, measure)


def _measure(
    setup: TrialSetup,
    effort: Effort,
    step: Step | StepCost | None,
    rewind: Callable[[], None] | None,
    messages: MessageFile,
) -> Measured:
    consumer = Consumer(
        on_progress=messages.expect, tell=messages.send, ends_between_reads=setup.writes_files
    )
    if isinstance(step, StepCost):
        replay = Replay(step, has_workers=setup.settings.num_workers > 0)
        consumer = replace(consumer, step=replay, synchronize=replay.synchronize)
    elif step and rewind:
        consumer = replace(consumer, step=step, before_epoch=rewind)
    measurement = TrialLoop(
        setup.build, setup.settings, setup.workload, effort, consumer, messages.scratch
    )
    keep_alive(measurement.loader)
    timing, footprint = measurement.run()
    writes = step.writes if isinstance(step, WatchedStep) else ()
    return Measured(timing, footprint, measurement.entries_used, writes)


def _open(setup: TrialSetup) -> tuple[Any, PlanSampler | None]:
    loader, sampler = setup.build()
    inner = inner_loader(loader)
    instrument(inner, sampler, inner.worker_init_fn, keep_alive)
    return loader, sampler


def load_batches(setup: TrialSetup, messages: MessageFile) -> tuple[list[bytes], int]:
    """A few batches as plain bytes for the caller's step, and last the largest that was seen."""
    loader, sampler = _open(setup)
    held: list[object] = []
    largest, largest_bytes, began = None, -1, perf_counter()
    for count, batch in enumerate(loader, 1):
        messages.expect("batch")
        held += [batch][: HELD_BATCHES - len(held)]
        if (size := size_of(batch).bytes) > largest_bytes:
            largest, largest_bytes = batch, size
        if perf_counter() - began > (0.1 if count >= 2 else 1.0) or count * size > MAX_LOADED_BYTES:
            break
    if not held:
        raise EmptyLoader
    batches = [batch for batch in held if batch is not largest] + [largest]
    return list(map(_as_bytes, batches)), sampler.entries_used if sampler else 0


def _as_bytes(batch: object) -> bytes:
    """Pickling a view would take its whole storage along, which may be the dataset."""

    def own(leaf: object) -> object:
        if type(leaf) is torch.Tensor and leaf.layout == torch.strided:
            return leaf.clone() if leaf.untyped_storage().nbytes() > 2 * leaf.nbytes else leaf
        return leaf

    with suppress(Exception):
        batch = map_leaves(own, batch)
    return cloudpickle.dumps(batch)


def read_everything(setup: TrialSetup, seconds: float, messages: MessageFile) -> None:
    """Fills the cache, so that all later trials find it in the same state."""
    assert setup.plan
    began = perf_counter()
    for _ in itertools.islice(_open(setup)[0], len(setup.plan.entries)):
        messages.expect("batch")
        if perf_counter() - began > seconds:
            break
