"""Feeds a disposable program's loop with the settings that `autotune run` orders, and times it.

Its epoch never ends, so that a short one is no limit, and checkpoints and validation are rare. The
lead rank measures. The others take up each order at their next batch.
"""

import itertools
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch.utils.data import DataLoader, IterableDataset

from autotune.live.batch_size import resized
from autotune.live.loop_meter import LoopMeter
from autotune.live.own_pass import OwnPass
from autotune.live.run_directory import RunDirectory, TrialAnswer, TrialOrder
from autotune.loaders.index_plan import Entry
from autotune.loaders.rebuild import stock_copy
from autotune.loaders.torch_internals import index_sampler
from autotune.machine.clock import Clock
from autotune.machine.device import device_in_use
from autotune.measure.estimate import WARM_UP_STEPS
from autotune.platform.signal_errors import is_from_a_signal_handler
from autotune.process.failures import EmptyLoader, failure_of
from autotune.schema.records import Failure, Trial

POLL_SECONDS = 0.02
STOP_SECONDS = 1.0  # for the workers of a finished trial


class OrderedTrials(Iterator[object]):
    def __init__(self, directory: RunDirectory, is_lead: bool, clock: Clock) -> None:
        self._directory, self._is_lead, self._clock = directory, is_lead, clock
        self._pid = os.getpid()
        self._order: TrialOrder | None = None
        self._pass: OwnPass | None = None
        self._meter: LoopMeter | None = None
        self._next_poll = self._began = 0.0
        self._taken = 0  # of this pass
        self._warmed_up: set[bool] = set()  # without workers, and with some
        self._is_warming_up = False
        # The wall and CPU time at the last batch, of the step before it, and between passes.
        self._got = self._step = self._skipped = (0.0, 0.0)
        self._loop_clock = clock._replace(
            now=lambda: clock.now() - self._skipped[0], cpu=lambda: clock.cpu() - self._skipped[1]
        )

    def begin_pass(self, loader: DataLoader) -> "OrderedTrials":
        """A framework ends an epoch by counting. What it did since is no part of the trial."""
        self._loader = loader
        if self._meter and self._taken:
            wall, cpu = (
                skipped + max(0.0, since - step)
                for skipped, since, step in zip(
                    self._skipped, self._since(), self._step, strict=True
                )
            )
            self._skipped = wall, cpu
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def _since(self) -> tuple[float, float]:
        return self._loop_clock.now() - self._got[0], self._loop_clock.cpu() - self._got[1]

    def __next__(self) -> object:
        self._step = self._since() if self._taken else (0.0, 0.0)
        if self._meter and (self._meter.is_done() or self._is_overdue()):
            self._answer(self._meter.trial() or Failure("out-of-time", "its batches were too slow"))
        while True:
            try:
                batch = self._take()
            except StopIteration:  # of a stream
                if self._meter and not self._is_warming_up:
                    trial = self._meter.trial(epoch_ended=True)
                    self._answer(trial or failure_of(EmptyLoader()))
                elif self._taken or self._meter:
                    self._start()
                else:
                    self._stop()
            except Exception as error:
                if is_from_a_signal_handler(error) or not self._is_lead:
                    raise
                self._answer(failure_of(error))
            else:
                self._taken += 1
                self._got = self._loop_clock.now(), self._loop_clock.cpu()
                return batch

    def _take(self) -> object:
        """Waits for an order where there is nothing to load."""
        if self._meter and self._is_warming_up and self._taken >= WARM_UP_STEPS:
            self._start()
        while not self._meter and (self._pass is None or self._clock.now() >= self._next_poll):
            self._next_poll = self._clock.now() + POLL_SECONDS
            order = self._directory.order()
            if order and order != self._order:
                self._order = order
                self._start()
            elif self._pass is None:
                self._clock.sleep(POLL_SECONDS)
        assert self._pass
        return self._meter.take(self._pass) if self._meter else next(self._pass)

    def _start(self) -> None:
        assert self._order
        self._stop()
        order, settings = self._order, self._order.settings
        torch.set_num_threads(settings.threads or torch.get_num_threads())
        device_in_use().release()
        loader = resized(stock_copy(self._loader), settings)
        if not isinstance(loader.dataset, IterableDataset):
            endless = _Endless(index_sampler(loader))
            vars(loader)["sampler" if loader.batch_sampler is None else "batch_sampler"] = endless
        self._began, self._taken = self._loop_clock.now(), 0
        self._pass = OwnPass(loader, not self._loader.num_workers, False, self._is_lead)
        if self._is_lead:
            # What a process pays once, such as imports, must not count against its first trial.
            self._is_warming_up = bool(settings.num_workers) not in self._warmed_up
            self._warmed_up.add(bool(settings.num_workers))
            self._meter = LoopMeter(
                settings, order.workload, self._pass, True, order.effort, self._loop_clock
            )

    def _stop(self) -> None:
        stopped, self._pass, self._meter = self._pass, None, None
        if stopped:
            stopped.stop(STOP_SECONDS)

    def _is_overdue(self) -> bool:
        assert self._order
        return self._loop_clock.now() - self._began > self._order.effort.cutoff_seconds

    def _answer(self, outcome: Trial | Failure, is_cut_short: bool = False) -> None:
        assert self._order
        if isinstance(outcome, Failure):
            seconds = self._loop_clock.now() - self._began
            trial = Trial(self._order.settings, "live", seconds, failure=outcome)
        else:
            footprint = replace(outcome.footprint, device=device_in_use().peak_bytes())
            trial = replace(outcome, footprint=footprint)
        self._directory.write_answer(TrialAnswer(self._order.number, trial, is_cut_short))
        self._stop()

    def answer_with_what_there_is(self) -> None:
        """As the program ends, which may count its steps."""
        if self._pid == os.getpid() and self._meter and (trial := self._meter.trial()):
            self._answer(trial, is_cut_short=True)


class _Endless:
    def __init__(self, sampler: Iterable[Entry]) -> None:
        self._sampler = sampler

    def __iter__(self) -> Iterator[Entry]:
        while first := list(itertools.islice(entries := iter(self._sampler), 1)):
            yield from itertools.chain(first, entries)
