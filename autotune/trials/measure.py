"""One trial's loop: take batches, run the step, and stop when the figure is precise enough."""

from __future__ import annotations

import math
import multiprocessing
import os
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from time import perf_counter
from typing import Any

import torch
from torch.utils.data._utils import signal_handling

from autotune.loaders.batches import BatchSize, size_of
from autotune.loaders.describe import start_method
from autotune.loaders.plan import Feed
from autotune.loaders.rebuild import inner_loader
from autotune.records import Effort, Footprint, Settings, Timing, Workload
from autotune.trials.estimate import (
    WARM_UP_STEPS,
    Observation,
    estimate,
    relative_error,
    steady_period,
)
from autotune.trials.failures import EmptyLoader, StepFailed
from autotune.trials.interrupts import noting_interrupts
from autotune.trials.load import OtherLoad
from autotune.trials.memory import TreeMemory
from autotune.trials.meter import Meter
from autotune.trials.stopwatch import Stopwatch

MIN_RAMP_SECONDS = 0.08
STOP_WAIT_SECONDS = 0.5


def _nothing(*_: Any) -> None:
    pass


@dataclass(frozen=True)
class Consumer:
    """What takes the batches."""

    step: Callable[[Any], object] = _nothing
    synchronize: Callable[[], None] = _nothing
    before_epoch: Callable[[], None] = _nothing
    on_progress: Callable[[str], None] = _nothing  # told "step" or "batch": what is awaited next
    tell: Callable[[str, Any], None] = _nothing  # what a watchdog needs to know


class Measurement:
    """Changes `loader`, which must be the trial's own."""

    def __init__(
        self,
        loader: Any,
        settings: Settings,
        workload: Workload,
        feed: Feed | None,
        effort: Effort,
        consumer: Consumer,
        scratch: Path,
    ) -> None:
        self.loader, self.settings, self.workload = loader, settings, workload
        self.effort, self.consumer = effort, consumer
        self.steps = 0
        self._passes: list[Meter] = []
        self._sizes: list[BatchSize] = []
        self._ramp: int | None = None
        self._next_look = self._next_size = self._started = 0.0
        self._step_bytes = 0
        self._held = (0, 0, 0)
        self._iterators: list[Any] = []

        inner = inner_loader(loader)
        self._stopwatch = Stopwatch(scratch / secrets.token_hex(4), inner.worker_init_fn, scratch)
        instrument(inner, feed, self._stopwatch, self._adopt)

    def _adopt(self, iterator: Any) -> None:
        self._iterators = [iterator]
        self.consumer.tell("workers", [worker.pid for worker in getattr(iterator, "_workers", ())])

    def run(self) -> tuple[Timing, Footprint]:
        self._memory = TreeMemory(os.getpid())
        self.consumer.tell("memory", self._memory.baseline)
        if self.settings.num_workers and start_method(inner_loader(self.loader)) == "forkserver":
            _wait_for_fork_server()
        load, self._started = OtherLoad(), perf_counter()
        try:
            batches = self._run_passes()
            others, stolen = load.cores(self._memory.new_processes()), load.stolen_share()
            self._sample_memory()
            reads = self._stopwatch.reads()
        except BaseException:
            for iterator in self._iterators:
                stop_workers(iterator, patience=0)
            raise
        stop_seconds = self._stop_workers()
        del batches
        per_batch = samples_per_batch(self.settings, self.workload, self._sizes)
        ramp = len(self._passes[0].marks) // 2 if self._ramp is None else self._ramp
        seen = Observation(
            self.settings, self.workload, self._passes, ramp, reads, per_batch, stop_seconds
        )
        return replace(estimate(seen), other_cores=others, stolen_share=stolen), self._footprint()

    def _run_passes(self) -> Iterator[Any]:
        """Returns the open iterator, whose workers are to stay until they are measured."""
        in_hand = [None]  # until the next comes, as in a for loop, so that memory is reused alike
        while True:
            self.consumer.before_epoch()
            meter = Meter()
            self._passes.append(meter)
            batches = iter(self.loader)
            with suppress(StopIteration):
                while True:
                    meter.close_step(self._step(meter.take(batches), in_hand))
                    if self._is_enough(meter):
                        self._wait_for_device(meter)
                        return batches
            if not meter.marks:
                raise EmptyLoader
            self.consumer.synchronize()
            meter.ended = perf_counter()
            if self._whole_epochs_are_enough():
                return batches

    def _step(self, batch: Any, in_hand: list[Any]) -> float:
        """Returns the seconds that a plain loop spends too: on the step, and freeing a batch."""
        began = perf_counter()
        in_hand[0] = batch
        freeing = perf_counter() - began
        warming = self.steps < WARM_UP_STEPS
        if warming:
            self.consumer.on_progress("step")
            self._step_bytes -= self._memory.main_bytes()
        if warming or perf_counter() > self._next_size:
            began = perf_counter()
            self._sizes.append(size_of(batch))
            self._next_size = began + 100 * (perf_counter() - began)
        self.steps += 1
        began = perf_counter()
        try:
            self.consumer.step(batch)
        except Exception as error:
            raise StepFailed from error
        seconds = freeing + perf_counter() - began
        if warming:
            self._step_bytes += self._memory.main_bytes()
            self.consumer.tell("step-bytes", self._step_bytes)
        self.consumer.on_progress("batch")
        return seconds

    def _wait_for_device(self, meter: Meter) -> None:
        self.consumer.synchronize()
        meter.extend_step()

    def _is_enough(self, meter: Meter) -> bool:
        effort, count, now = self.effort, len(meter.marks), meter.marks[-1].done
        workers = self.settings.num_workers
        cycle = max(1, min(workers, self.workload.shards or workers))
        if self.steps == effort.steps:
            return True
        if not effort.steps and now - self._started > effort.cutoff_seconds:
            return True
        if len(self._passes) > 1 or count % cycle:
            return False
        if self._ramp is None:
            self._end_ramp_if_spent(meter)
            return False
        if now < self._next_look or effort.steps:
            return False
        self._next_look = now + 0.03
        window = meter.marks[self._ramp :]
        seconds = now - window[0].asked
        period, error = steady_period(window, cycle)
        size = self.settings.batch_size or self._sizes[0].samples
        if seconds > 0.1 and size / period * (1 + 3 * error) < effort.hopeless_below:
            return True
        left = (self.workload.epoch_batches(self.settings.batch_size) or math.inf) - count
        if left < self.settings.queued:  # the workers are running dry, which flatters the step
            return False
        if seconds < effort.min_seconds or (
            len(window) < 3 * cycle and seconds < effort.max_seconds
        ):
            return False
        return error <= effort.precision or seconds >= effort.max_seconds

    def _end_ramp_if_spent(self, meter: Meter) -> None:
        """The steady state starts once the batches that were requested up front are used up."""
        marks, now = meter.marks, meter.marks[-1].done
        spent = (
            len(marks) >= max(2, self.settings.queued) and now - marks[0].done > MIN_RAMP_SECONDS
        )
        late = now - marks[0].got > self.effort.max_seconds or marks[0].wait > 4
        if self.effort.steps:
            spent = late = len(marks) >= min(max(2, self.settings.queued), self.effort.steps // 2)
        if spent or late:
            self._wait_for_device(meter)
            self._ramp = len(marks)
            if not self.settings.persistent_workers and self._epoch_is_short():
                self._sample_memory()  # its workers will be gone by the end
                meter.extend_step()

    def _epoch_is_short(self) -> bool:
        marks = self._passes[0].marks
        batches = self.workload.epoch_batches(self.settings.batch_size) or math.inf
        return batches * (marks[-1].done - marks[0].got) / len(marks) < 2 * self.effort.max_seconds

    def _whole_epochs_are_enough(self) -> bool:
        if self.effort.steps:
            return False
        effort, elapsed = self.effort, perf_counter() - self._started
        first, *later = [meter.ended - meter.started for meter in self._passes]
        if not later:  # the first holds costs that a job pays once, above all the workers' start
            enough = effort.max_seconds if self.settings.num_workers else effort.min_seconds
            return first > enough or elapsed + first > effort.cutoff_seconds
        if elapsed >= effort.max_seconds or elapsed + later[-1] > effort.cutoff_seconds:
            return True
        samples = self.workload.samples or math.inf
        if samples / min(later) < effort.hopeless_below:
            return True
        return elapsed >= effort.min_seconds and relative_error(later) <= effort.precision

    def _sample_memory(self) -> None:
        self._held = tuple(map(max, self._held, self._memory.read()))  # type: ignore[assignment]

    def _footprint(self) -> Footprint:
        main, workers, shared = self._held
        main = max(0, main - self._step_bytes)
        return footprint_of(self._sizes, self.settings, main, workers, shared)

    def _stop_workers(self) -> float:
        """Returns what a shutdown costs once the workers have finished their last reads."""
        began = perf_counter()
        for iterator in self._iterators:
            stop_workers(iterator, 0 if self.settings.persistent_workers else STOP_WAIT_SECONDS)
        took = perf_counter() - began
        if self.settings.persistent_workers or took >= STOP_WAIT_SECONDS:
            return 0.0
        last_read = max((read.end for read in self._stopwatch.reads()), default=began)
        return max(0.0, began + took - max(began, last_read))


def _wait_for_fork_server() -> None:
    """It imports the script once in a job, so its start is no part of an epoch."""
    with suppress(Exception):  # the workers will fail too, and say why
        idler = multiprocessing.get_context("forkserver").Process(target=int)
        idler.start()
        idler.join()


def samples_per_batch(settings: Settings, workload: Workload, sizes: list[BatchSize]) -> float:
    count = workload.epoch_batches(settings.batch_size)
    if workload.samples and count:
        return workload.samples / count
    return settings.batch_size or fmean(batch.samples for batch in sizes)


def footprint_of(
    sizes: list[BatchSize], settings: Settings, main: int, workers: int, shared: int
) -> Footprint:
    total = sum(size.bytes for size in sizes)
    return Footprint(
        host=main + workers + shared,
        per_worker=workers // max(1, settings.num_workers),
        main=main,
        batch=total // len(sizes),
        largest_batch=max(size.bytes for size in sizes),
        shared_fraction=sum(size.tensor_bytes for size in sizes) / max(1, total),
        tensors=max(size.tensors for size in sizes),
    )


def instrument(
    inner: Any, feed: Feed | None, init: Callable[[int], None] | None, adopt: Callable[[Any], None]
) -> None:
    """Cut a trial's loader off from the user's sampler and generator, and learn its iterators."""
    if feed:
        feed.install(inner)
    inner.generator = torch.Generator()
    inner.generator.manual_seed(secrets.randbits(63))
    inner.worker_init_fn = init
    make_iterator = inner._get_iterator

    def get_iterator() -> Iterator[Any]:
        with noting_interrupts([], defer=True):  # half an iterator could not stop its workers
            iterator = make_iterator()
            adopt(iterator)
        return iterator

    inner._get_iterator = get_iterator


def ignore_worker_deaths(iterator: Any) -> None:
    """Until the next batch is asked for. torch would raise wherever the main thread is."""
    if getattr(iterator, "_worker_pids_set", False):
        iterator._worker_pids_set = False
        signal_handling._remove_worker_pids(id(iterator))


def stop_workers(iterator: Any, patience: float) -> None:
    """torch would wait five seconds for each busy worker, and raise when one is killed."""
    workers = getattr(iterator, "_workers", ())
    if not workers:
        return
    ignore_worker_deaths(iterator)

    def kill() -> None:
        for worker in workers:
            with suppress(ValueError, OSError):
                worker.kill()

    # Never at once: a worker killed while it holds the shutdown event's lock would block torch.
    timer = threading.Timer(max(patience, 0.01), kill)
    timer.start()
    try:
        iterator._shutdown_workers()
    finally:
        timer.cancel()
        kill()
