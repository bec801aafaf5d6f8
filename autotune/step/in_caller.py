"""The user's step in the calling process: calibrated, run for real, and undone afterwards."""

import gc
import itertools
import logging
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace

import torch

from autotune.loaders.batches import size_of, tensors_in
from autotune.machine.clock import Clock
from autotune.machine.device import Device
from autotune.machine.rank_group import RankGroup
from autotune.process.failures import failure_of
from autotune.schema.records import Failure, Settings
from autotune.step import parallel
from autotune.step.calibration import Step, StepCost, calibrate, noting_blocking_copies
from autotune.step.restorable import refuse_unless_restorable
from autotune.step.snapshot import Snapshot
from autotune.step.state import TrainingState

log = logging.getLogger(__name__)

REHEARSED_STEPS = 2  # the second has the optimizer's state in memory too


@dataclass(frozen=True)
class Calibration:
    cost: StepCost
    device_bytes: int | None  # torch's reserved peak
    copy_seconds: float


class CallerStep:
    def __init__(
        self,
        step_for: Callable[[Settings], Step],
        state: TrainingState,
        device: Device,
        group: RankGroup,
        clock: Clock,
    ) -> None:
        self.clock = clock
        self.step_for, self.state, self.device, self.group = step_for, state, device, group
        self.rewind = state.rewinder()
        refuse_unless_restorable(state, group)
        self._snapshot = Snapshot(state)
        gc.collect()  # else one may fall due in a trial, where each forked worker would repeat it

    @contextmanager
    def restoring_state(self, settings: Settings) -> Iterator[None]:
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

    def recover_from(self, failure: Failure | None) -> None:
        """Called on every rank, once the error is gone: its frames held the step's tensors."""
        if failure := self.group.first(failure if failure and failure.is_the_steps else None):
            parallel.recover(self.state.modules)
            if failure.state == "out-of-memory":
                gc.collect()
                self.device.release()

    def calibrate(
        self,
        open_step: Callable[[], AbstractContextManager[Step]],
        settings: Settings,
        batches: Sequence[bytes],
        seconds: float,
    ) -> Calibration | Failure:
        """On pickled batches, the largest last. Every rank takes the same number of steps."""
        if self.group.size > 1 or parallel.replicas_in(self.state.modules):
            with self.restoring_state(settings), open_step() as step:
                if failure := self._rehearse(step, batches[-1]):
                    self.recover_from(failure)
                    return failure
        with self.restoring_state(settings), open_step() as step:
            outcome = self._calibrate(step, settings, batches, seconds)
            self.recover_from(outcome if isinstance(outcome, Failure) else None)
        return outcome

    def _rehearse(self, step: Step, batch: bytes) -> Failure | None:
        """With no gradient exchange: a rank that fails would leave the others waiting."""
        with parallel.without_exchange(self.state.modules):
            for _ in range(REHEARSED_STEPS):
                failure = None
                try:
                    self.rewind()
                    step(pickle.loads(batch))
                except Exception as error:
                    failure = failure_of(error, in_step=True)
                failures = self.group.exchange(failure)
                if all(one and one.state == "step-error" for one in failures):
                    parallel.recover(self.state.modules)
                    break  # the real step shows whether the rehearsal itself was at fault
                if failure := next(filter(None, failures), None):
                    return failure
        return None

    def _calibrate(
        self, step: Step, settings: Settings, batches: Sequence[bytes], seconds: float
    ) -> Calibration | Failure:
        device, clock = self.device, self.clock
        failures: list[Failure] = []
        pin_seconds: list[float] = []
        turns = itertools.chain([batches[-1]], itertools.cycle(batches[:-1] or batches))

        def fresh() -> object:
            """A step may change its batch in place."""
            batch = pickle.loads(next(turns))
            began = clock.now()
            try:
                batch = device.pin(batch) if settings.pin_memory else batch
            except RuntimeError as error:
                reason = f"cannot pin a batch: {failure_of(error).reason}"
                failures.append(Failure("error", reason, cause="pinning"))
            pin_seconds.append(clock.now() - began)
            return batch

        def run_step(batch: object) -> tuple[float, float]:
            if not failures:
                try:
                    self.rewind()
                    cpu = clock.cpu()
                    return clock.time(lambda: step(batch)), clock.cpu() - cpu
                except Exception as error:
                    failures.append(failure_of(error, in_step=True))
            return seconds, 0.0

        cost = calibrate(fresh, run_step, device, self.group.largest, seconds, clock)
        if device.asynchronous:
            # The first step of a shape tries algorithms whose workspaces no later one needs.
            device.release()
            for _ in range(REHEARSED_STEPS):
                run_step(pickle.loads(batches[-1]))
        batch = fresh()
        if settings.pin_memory:
            with noting_blocking_copies(batch, device) as blocking:
                run_step(batch)
            cost = replace(cost, pin=min(pin_seconds), blocking_copies=bool(blocking))
        if failure := self.group.first(failures[0] if failures else None):
            return failure
        log.debug("the step with %s costs %s", settings, cost)
        return Calibration(cost, device.peak_bytes(), _copy_seconds(batch, device, clock))

    def run_remaining_steps(self, step: Step, batch: bytes, steps: int) -> None:
        """After this rank's loader failed, take the steps that the other ranks count on."""
        with suppress(Exception):
            for _ in range(steps):
                step(pickle.loads(batch))


def _copy_seconds(batch: object, device: Device, clock: Clock) -> float:
    if not device.asynchronous or not size_of(batch).tensors:
        return 0.0
    device.synchronize()
    began = clock.now()
    with suppress(RuntimeError):  # no room for a second copy
        copy_to(device, batch)
    device.synchronize()
    return clock.now() - began


def copy_to(device: Device, batch: object) -> None:
    for tensor in tensors_in(batch):
        device.copy(tensor)
