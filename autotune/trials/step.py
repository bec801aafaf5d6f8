"""The user's step in the calling process: calibrated, run for real, and undone afterwards."""

from __future__ import annotations

import gc
import itertools
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from autotune.loaders.batches import size_of, tensors_in
from autotune.machine.device import Device
from autotune.machine.limits import free_memory
from autotune.records import Failure, Settings
from autotune.trials.failures import StepFailed, failure_of
from autotune.trials.replay import StepCost, calibrate, noting_blocking_copies, timed_step
from autotune.trials.state import Snapshot, TrainingState
from autotune.trials.team import Team

Step = Callable[[Any], object]


@dataclass(frozen=True)
class Calibration:
    cost: StepCost
    device_bytes: int | None  # torch's reserved peak
    copy_seconds: float


class CallerStep:
    def __init__(
        self, step_for: Callable[[Settings], Step], state: TrainingState, device: Device, team: Team
    ) -> None:
        self.step_for, self.state, self.device, self.team = step_for, state, device, team
        self.rewind = state.rewinder()
        self._snapshot = Snapshot(state, free_memory()[0])
        gc.collect()  # else one may fall due in a trial, where each forked worker would repeat it

    @contextmanager
    def undone(self, settings: Settings) -> Iterator[None]:
        threads = torch.get_num_threads()
        self.device.release()
        try:
            if settings.threads and settings.threads != threads:
                torch.set_num_threads(settings.threads)
            yield
        finally:
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)
            try:
                self._snapshot.restore()
            except KeyboardInterrupt:
                self._snapshot.restore()
                raise

    def free_after(self, failure: Failure) -> None:
        """Called once the error is gone: its frames held the failed step's tensors."""
        if failure.state == "out-of-memory":
            gc.collect()
            self.device.release()

    def calibrate(
        self, settings: Settings, batches: Sequence[bytes], seconds: float
    ) -> Calibration | Failure:
        """On pickled batches, the largest last. Every rank takes the same number of steps."""
        with self.undone(settings):
            outcome = self._rehearse(settings, batches[-1])
        if outcome is None:
            with self.undone(settings):
                outcome = self._calibrate(settings, batches, seconds)
        if isinstance(outcome, Failure):
            self.free_after(outcome)
        return outcome

    def _rehearse(self, settings: Settings, batch: bytes) -> Any:
        """One step with no gradient exchange: a rank that fails would leave the others waiting."""
        if self.team.size == 1:
            return None
        failure = None
        with ExitStack() as stack:
            for module in self.state.modules:
                if isinstance(module, DistributedDataParallel):
                    stack.enter_context(module.no_sync())
                    syncs = module.require_forward_param_sync
                    stack.callback(setattr, module, "require_forward_param_sync", syncs)
                    module.require_forward_param_sync = False
            try:
                self.step_for(settings)(pickle.loads(batch))
            except Exception as error:
                failure = step_failure(error)
        return next(filter(None, self.team.exchange(failure)), None)

    def _calibrate(
        self, settings: Settings, batches: Sequence[bytes], seconds: float
    ) -> Calibration | Failure:
        step, device = self.step_for(settings), self.device
        failures: list[Failure] = []
        pin_seconds: list[float] = []
        turns = itertools.chain([batches[-1]], itertools.cycle(batches[:-1] or batches))

        def fresh() -> Any:
            """A step may change its batch in place."""
            batch = pickle.loads(next(turns))
            began = time.perf_counter()
            try:
                batch = device.pin(batch) if settings.pin_memory else batch
            except RuntimeError as error:
                failures.append(Failure("error", f"cannot pin a batch: {failure_of(error).reason}"))
            pin_seconds.append(time.perf_counter() - began)
            return batch

        def run_step(batch: Any) -> tuple[float, float]:
            if not failures:
                try:
                    self.rewind()
                    return timed_step(step, batch)
                except Exception as error:
                    failures.append(step_failure(error))
            return seconds, 0.0

        cost = calibrate(fresh, run_step, device, self.team.largest, seconds)
        batch = fresh()
        if settings.pin_memory:
            with noting_blocking_copies(batch, device) as blocking:
                run_step(batch)
            cost = replace(cost, pin=min(pin_seconds), blocking_copies=bool(blocking))
        if failure := next(filter(None, self.team.exchange(failures and failures[0])), None):
            return failure
        return Calibration(cost, device.peak_bytes(), _copy_seconds(batch, device))

    def keep_pace(self, settings: Settings, batch: bytes, steps: int) -> None:
        """After this rank's loader failed, take the steps that the other ranks count on."""
        with suppress(Exception):
            for _ in range(steps):
                self.step_for(settings)(pickle.loads(batch))


def step_failure(error: Exception) -> Failure:
    wrapped = StepFailed()
    wrapped.__cause__ = error
    return failure_of(wrapped)


def _copy_seconds(batch: Any, device: Device) -> float:
    if not device.asynchronous or not size_of(batch).tensors:
        return 0.0
    device.synchronize()
    began = time.perf_counter()
    with suppress(RuntimeError):  # no room for a second copy
        copy_to(device, batch)
    device.synchronize()
    return time.perf_counter() - began


def copy_to(device: Device, batch: Any) -> None:
    for tensor in tensors_in(batch):
        device.copy(tensor)
