"""One trial's loop: take batches, run the step, and stop when the figure is precise enough."""

import itertools
import math
import multiprocessing
import os
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from autotune.engine.stages import with_stages
from autotune.loaders.batches import BatchSize, size_of
from autotune.loaders.describe import start_method
from autotune.loaders.index_plan import PlanSampler
from autotune.loaders.rebuild import has_wrapper, inner_loader, keeps_an_iterator
from autotune.loaders.torch_internals import (
    intercept_iterators,
    intercepting_all_iterators,
    is_loaders_thread,
    watch_for_deaths,
)
from autotune.machine.clock import SYSTEM_CLOCK, Clock
from autotune.machine.ranks import process_group
from autotune.measure.estimate import (
    WARM_UP_STEPS,
    Observation,
    estimate,
    is_long_enough,
    look_interval,
    steady_period,
)
from autotune.measure.footprint import footprint_of, samples_per_batch
from autotune.measure.meter import Meter
from autotune.measure.other_load import OtherLoad
from autotune.measure.read_log import ReadLog
from autotune.model.statistics import relative_error
from autotune.process.failures import EmptyLoader, StepFailed
from autotune.process.interrupts import noting_interrupts
from autotune.process.memory import TreeMemory
from autotune.process.messages import Awaited, Message, StepMemory, WorkersStarted
from autotune.process.workers import stop_workers, worker_pids
from autotune.schema.records import Effort, Footprint, Settings, Timing, Workload
from autotune.step.calibration import Step

MIN_RAMP_SECONDS = 0.08
SLOW_START_SECONDS = 4.0  # after so long a wait for the first batch, there is no time for a ramp
HOPELESS_AFTER_SECONDS = 0.1
STOP_WAIT_SECONDS = 0.5
READ_WAIT_SECONDS = 60.0  # for a read that must not be cut short
MAX_READ_AHEAD = 64  # batches in a wrapper's own queue


def _nothing(*_: object) -> None:
    pass


@dataclass(frozen=True)
class Consumer:
    """What takes the batches."""

    step: Step = _nothing
    synchronize: Callable[[], None] = _nothing
    before_epoch: Callable[[], None] = _nothing
    on_progress: Callable[[Awaited], None] = _nothing
    tell: Callable[[Message], None] = _nothing  # what a watchdog needs to know
    ends_between_reads: bool = False  # for reads that write files


class TrialLoop:
    """`build` gives the trial's own loader, which is changed, and the sampler to put in it."""

    def __init__(
        self,
        build: Callable[[], tuple[Any, PlanSampler | None]],
        settings: Settings,
        workload: Workload,
        effort: Effort,
        consumer: Consumer,
        scratch: Path,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self.settings, self.workload = settings, workload
        self.effort, self.consumer, self._clock = effort, consumer, clock
        self.steps = 0
        self._passes: list[Meter] = []
        self._sizes: list[BatchSize] = []
        self._ramp: int | None = None
        self._next_look = self._next_size = self._started = 0.0
        self._step_bytes = 0
        self._held = (0, 0, 0)
        self._iterators: list[object] = []

        self._read_log = ReadLog(scratch / secrets.token_hex(4), scratch)
        self._memory = TreeMemory(os.getpid())

        def made_while_building(
            inner: DataLoader, usual: Callable[[], Iterator[object]]
        ) -> Iterator[object]:
            own = inner.worker_init_fn
            inner.worker_init_fn = with_stages(own, self._read_log)
            self._adopt(iterator := usual())
            inner.worker_init_fn = own
            return iterator

        with intercepting_all_iterators(made_while_building):
            self.loader, self._sampler = build()
        inner = inner_loader(self.loader)
        if not keeps_an_iterator(inner):
            self._iterators, self._memory = [], TreeMemory(os.getpid())
        logged = with_stages(inner.worker_init_fn, self._read_log)
        instrument(inner, self._sampler, logged, self._adopt)

    @property
    def entries_used(self) -> int:
        """Of the plan."""
        return self._sampler.entries_used if self._sampler else 0

    def _adopt(self, iterator: object) -> None:
        self._iterators = [iterator]
        watch_for_deaths(iterator)
        self.consumer.tell(WorkersStarted(worker_pids(iterator)))

    def run(self) -> tuple[Timing, Footprint]:
        self.consumer.tell(self._memory.baseline)
        if self.settings.num_workers and start_method(inner_loader(self.loader)) == "forkserver":
            _wait_for_fork_server()
        load, self._started = OtherLoad(self._clock), self._clock.now()
        threads = set(threading.enumerate())
        try:
            batches = self._run_passes()
            others, stolen = load.cores(self._memory.new_processes()), load.stolen_share()
            crowding = load.crowding()
            self._sample_memory()
            reads = self._read_log.reads()
            if not all(map(is_loaders_thread, set(threading.enumerate()) - threads)):
                self._end_epoch(batches)
        except BaseException:
            for iterator in self._iterators:
                stop_workers(iterator, self._patience(0))
            raise
        stop_seconds = self._stop_workers()
        del batches
        per_batch = samples_per_batch(self.settings, self.workload, self._sizes)
        ramp = len(self._passes[0].marks) // 2 if self._ramp is None else self._ramp
        seen = Observation(
            self.settings,
            self.workload,
            self._passes,
            ramp,
            reads,
            per_batch,
            stop_seconds,
            crowding,
        )
        return replace(estimate(seen), other_cores=others, stolen_share=stolen), self._footprint()

    def _end_epoch(self, batches: Iterator[object]) -> None:
        """A wrapper's thread that is left with a full queue would hold its batches for ever."""
        if self._sampler and has_wrapper(self.loader) and not process_group():
            self._sampler.has_ended = True
            for _ in itertools.islice(batches, self.settings.queued + MAX_READ_AHEAD):
                self.consumer.on_progress("batch")

    def _run_passes(self) -> Iterator[object]:
        """Returns the open iterator, whose workers are to stay until they are measured."""
        # A batch is held until the next comes, as in a for loop, so that memory is reused alike.
        in_hand: list[object] = [None]
        while True:
            self.consumer.before_epoch()
            meter = Meter(self._clock)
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
            meter.ended = self._clock.now()
            if self._whole_epochs_are_enough():
                return batches

    def _step(self, batch: object, in_hand: list[object]) -> float:
        """Returns the seconds that a plain loop spends too: on the step, and freeing a batch."""
        began = self._clock.now()
        in_hand[0] = batch
        freeing = self._clock.now() - began
        warming = self.steps < WARM_UP_STEPS
        if warming:
            self.consumer.on_progress("step")
            self._step_bytes -= self._memory.main_bytes()
        if warming or self._clock.now() > self._next_size:
            began = self._clock.now()
            self._sizes.append(size_of(batch))
            self._next_size = began + 100 * (self._clock.now() - began)
        self.steps += 1
        began = self._clock.now()
        try:
            self.consumer.step(batch)
        except Exception as error:
            raise StepFailed from error
        seconds = freeing + self._clock.now() - began
        if warming:
            self._step_bytes += self._memory.main_bytes()
            self.consumer.tell(StepMemory(self._step_bytes))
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
        self._next_look = now + look_interval(count)
        window = meter.marks[self._ramp :]
        seconds = now - window[0].asked
        period, error = steady_period(window, cycle)
        size = self.settings.batch_size or self._sizes[0].samples
        if (
            seconds > HOPELESS_AFTER_SECONDS
            and len(window) >= effort.min_batches
            and size / period * (1 + 3 * error) < effort.hopeless_below
        ):
            return True
        left = (self.workload.epoch_batches(self.settings.batch_size) or math.inf) - count
        if left < self.settings.queued:  # the workers are running dry, which flatters the step
            return False
        return is_long_enough(window, cycle, effort)

    def _end_ramp_if_spent(self, meter: Meter) -> None:
        """The steady state starts once the batches that were requested up front are used up."""
        marks, now = meter.marks, meter.marks[-1].done
        spent = (
            len(marks) >= max(2, self.settings.queued) and now - marks[0].done > MIN_RAMP_SECONDS
        )
        late = now - marks[0].got > self.effort.max_seconds or marks[0].wait > SLOW_START_SECONDS
        if self.effort.steps:
            spent = late = len(marks) >= min(max(2, self.settings.queued), self.effort.steps // 2)
        if spent or late:
            self._wait_for_device(meter)
            self._ramp = len(marks)
            if not self.settings.keeps_workers and self._epoch_is_short():
                self._sample_memory()  # its workers will be gone by the end
                meter.extend_step()

    def _epoch_is_short(self) -> bool:
        marks = self._passes[0].marks
        batches = self.workload.epoch_batches(self.settings.batch_size) or math.inf
        return batches * (marks[-1].done - marks[0].got) / len(marks) < 2 * self.effort.max_seconds

    def _whole_epochs_are_enough(self) -> bool:
        if self.effort.steps:
            return False
        if self.effort.is_single_pass:
            return True
        effort, elapsed = self.effort, self._clock.now() - self._started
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

    def _patience(self, seconds: float) -> float:
        return READ_WAIT_SECONDS if self.consumer.ends_between_reads else seconds

    def _stop_workers(self) -> float:
        """Returns what a shutdown costs once the workers have finished their last reads."""
        began = self._clock.now()
        for iterator in self._iterators:
            stop_workers(
                iterator,
                self._patience(0 if self.settings.persistent_workers else STOP_WAIT_SECONDS),
            )
        took = self._clock.now() - began
        if self.settings.keeps_workers or took >= STOP_WAIT_SECONDS:
            return 0.0
        last_read = max((read.end for read in self._read_log.reads()), default=began)
        return max(0.0, began + took - max(began, last_read))


def _wait_for_fork_server() -> None:
    """It imports the script once in a job, so its start is no part of an epoch."""
    with suppress(Exception):  # the workers will fail too, and say why
        idler = multiprocessing.get_context("forkserver").Process(target=int)
        idler.start()
        idler.join()


def instrument(
    inner: DataLoader,
    sampler: PlanSampler | None,
    init: Callable[[int], None] | None,
    adopt: Callable[[object], None],
) -> None:
    """Cut a trial's loader off from the user's sampler and generator, and learn its iterators."""
    if sampler:
        sampler.install(inner)
    inner.generator = torch.Generator()
    inner.generator.manual_seed(secrets.randbits(63))
    inner.worker_init_fn = init

    def make_iterator(usual: Callable[[], Iterator[object]]) -> Iterator[object]:
        with noting_interrupts([], defer=True):  # half an iterator could not stop its workers
            iterator = usual()
            adopt(iterator)
        return iterator

    intercept_iterators(inner, make_iterator)
