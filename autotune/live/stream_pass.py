"""The iterator of an adaptive loader over a stream: one epoch, with one set of settings."""

import weakref
from array import array
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from autotune.live.forwarding import Forwarding, give_up, guarded
from autotune.live.loop_meter import LoopMeter
from autotune.live.own_pass import OwnPass
from autotune.live.stream_checks import Epoch
from autotune.live.stream_rest import counted, rest_of
from autotune.live.stream_tuning import (
    UNTIL_AN_EPOCH_ENDS,
    StreamTuning,
    may_be_tuned,
)
from autotune.live.stream_watch import StreamWatch
from autotune.live.tuner import LiveTuner
from autotune.loaders.batches import size_of
from autotune.loaders.describe import length_of
from autotune.loaders.rebuild import rebuild, stock_copy
from autotune.platform.signal_errors import is_from_a_signal_handler
from autotune.schema.records import Settings

STOP_SECONDS = 1.0
_streams: weakref.WeakKeyDictionary[LiveTuner, StreamTuning] = weakref.WeakKeyDictionary()


class StreamPass(Forwarding):
    def __init__(self, loader: DataLoader, tuner: LiveTuner) -> None:
        super().__init__(tuner)
        self._loader = stock_copy(loader)
        self._stream = _streams.setdefault(tuner, StreamTuning())
        self._counted_until = tuner.clock.now()
        self._delivered = 0
        self._marks = array("Q")  # of the samples that the loop has had
        self._rest: Iterator[object] | None = None
        self._length = length_of(self._loader)
        self._may_start_over = tuner.is_disposable and torch.is_grad_enabled()
        self._watch: StreamWatch | None = None
        self._begin(tuner.given if tuner.begin_epoch() else self._chosen())

    def __len__(self) -> int:
        return len(self._loader)

    def _chosen(self) -> Settings:
        with guarded(self._tuner):
            return self._stream.settings_for(self._loader, self._tuner)
        return self._tuner.given

    def _begin(self, settings: Settings) -> None:
        tuner, given = self._tuner, self._tuner.given
        is_open = may_be_tuned(tuner)
        self._settings, self._waited, self._taken = settings, 0.0, 0
        self._is_whole, self._watch = True, None
        self._can_go_back = settings != given and self._stream.samples_repeat
        is_new = settings.num_workers not in self._stream.counted
        self._samples: int | None = 0 if settings.batch_size or (is_open and is_new) else None
        with guarded(tuner):
            self._watch = StreamWatch(self._loader) if is_open and not given.num_workers else None
        self._stream.note_pass(self._watch)
        effort = tuner.effort_for(settings)
        try:
            loader = rebuild(self._loader, settings)
            if settings.batch_size:
                loader.collate_fn = partial(counted, loader.collate_fn, self._can_go_back)
            self._pass = OwnPass(
                loader, not given.num_workers, settings == given, bool(effort), tuner.open_untuned
            )
        except Exception as error:
            if settings == given or is_from_a_signal_handler(error):
                raise
            give_up(tuner, error)
            return self._begin(given)
        self._batches, tuner.passes.in_use = self._pass.batches, settings
        self._meter = effort and LoopMeter.of(tuner, settings, self._pass, True, effort)
        self._finished_meter: LoopMeter | None = None

    def _next(self) -> object:
        tuner = self._tuner
        if self._meter and self._meter.is_done():
            self._learn(epoch_ended=False)
        asked = tuner.clock.now()
        batch = self._counted(self._take())
        before, self._counted_until = self._counted_until, tuner.clock.now()
        tuner.time.add_batch(self._counted_until - asked, self._counted_until - before)
        self._waited += self._counted_until - asked
        self._taken += 1
        self._delivered += 1
        tuner.passes.note_delivered(self._delivered)
        if self._taken == self._length:  # a loop that knows the length never asks past the end
            self._note_epoch()
        return batch

    def _next_in_a_fork(self) -> object:
        return self._counted(next(self._rest or self._batches))

    def _take(self) -> object:
        if self._rest:
            return next(self._rest)
        try:
            return self._read()
        except StopIteration:
            self._end()
            raise
        except BaseException as error:
            self._is_whole = False
            is_ours = isinstance(error, Exception) and self._settings != self._tuner.given
            if not is_ours or is_from_a_signal_handler(error):
                raise
            if self._delivered and not self._can_go_back:  # the user has asked for these workers
                raise
            assert isinstance(error, Exception)
            self._fall_back(error)
        return self._take()

    def _read(self) -> object:
        if self._watch:
            self._watch.before_read()
        try:
            return self._meter.take(self._pass) if self._meter else next(self._pass)
        finally:
            if self._watch:
                self._watch.after_read()

    def _counted(self, taken: Any) -> object:
        """Of ready-made batches, the first shows whether their size can be seen at all."""
        if self._samples is None:
            return taken
        batch, size, marks = (
            taken if self._settings.batch_size else (taken, size_of(taken).samples, ())
        )
        self._marks.extend(marks)
        is_seen = self._settings.batch_size or self._taken or size > 1
        self._samples = self._samples + size if is_seen else None
        return batch

    def _fall_back(self, error: Exception) -> None:
        give_up(self._tuner, error)
        self._pass.stop(STOP_SECONDS)
        if not self._delivered:
            return self._begin(self._tuner.given)
        self._rest, self._meter, self._watch = rest_of(self._loader, self._marks), None, None
        self._tuner.passes.in_use = self._tuner.given

    def _note_epoch(self) -> None:
        if self._is_whole and self._taken:
            with guarded(self._tuner):
                epoch = Epoch(self._taken, self._samples, self._waited)
                self._stream.note_epoch(self._tuner, self._settings, epoch)
                self._estimate_again()

    def _estimate_again(self) -> None:
        """The first trial could not know how long an epoch is, and so left its start-up out."""
        tuner, meter = self._tuner, self._meter or self._finished_meter
        if meter and tuner.why_untuned == UNTIL_AN_EPOCH_ENDS:
            meter.workload = tuner.workload
            if not self._meter and tuner.trials and (trial := meter.trial()):
                tuner.amend_last_trial(trial)

    def _end(self) -> None:
        if self._taken != self._length:
            self._note_epoch()
        self._learn(epoch_ended=True)
        self._is_whole = False
        if self._watch:
            self._watch.end()
        with guarded(self._tuner):
            self._tuner.reporter.update(self._tuner)

    def _learn(self, epoch_ended: bool) -> None:
        tuner, meter, self._meter = self._tuner, self._meter, None
        if not meter:
            return
        self._finished_meter = meter
        with guarded(tuner):
            if not (trial := meter.trial(epoch_ended)):
                return
            if self._may_start_over and tuner.why_untuned == UNTIL_AN_EPOCH_ENDS:
                self._stream.begin_tuning(self._loader, tuner, trial)
            elif trial.settings == tuner.given or not tuner.why_untuned:
                tuner.learn(trial)
        if not may_be_tuned(tuner):
            self._watch = None
        if self._may_start_over and not epoch_ended and not tuner.why_untuned:
            if tuner.effort_for(settings := self._chosen()):
                self._pass.stop(STOP_SECONDS)
                self._begin(settings)
