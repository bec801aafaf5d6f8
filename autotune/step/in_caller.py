"""The user's step in the calling process: calibrated, run for real, and undone afterwards."""

import gc
import itertools
import logging
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace

import torch
from torch.nn.parallel import DistributedDataParallel

from autotune.loaders.batches import size_of, tensors_in
from autotune.machine.clock import Clock
from autotune.machine.device import Device
from autotune.machine.limits import free_memory
from autotune.machine.rank_group import RankGroup
from autotune.process.failures import failure_of
from autotune.schema.records import Failure, Settings
from autotune.step.calibration import Step, StepCost, calibrate, noting_blocking_copies
from autotune.step.snapshot import Snapshot
from autotune.step.state import TrainingState

log = logging.getLogger(__name__)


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
        self._snapshot = Snapshot(state, free_memory()[0])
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

    def free_after(self, failure: Failure) -> None:
        """Called once the error is gone: its frames held the failed step's tensors."""
        if failure.state == "out-of-memory":
            gc.collect()
            self.device.release()

    def calibrate(
        self, settings: Settings, batches: Sequence[bytes], seconds: float
    ) -> Calibration | Failure:
        """On pickled batches, the largest last. Every rank takes the same number of steps."""
        with self.restoring_state(settings):
            outcome: Calibration | Failure | None = self._dry_run(settings, batches[-1])
        if outcome is None:
            with self.restoring_state(settings):
                outcome = self._calibrate(settings, batches, seconds)
        if isinstance(outcome, Failure):
            self.free_after(outcome)
        return outcome

    def _dry_run(self, settings: Settings, batch: bytes) -> Failure | None:
        """One step with no gradient exchange: a rank that fails would leave the others waiting."""
        if self.group.size == 1:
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
                failure = failure_of(error, in_step=True)
        return self.group.first(failure)

    def _calibrate(
        self, settings: Settings, batches: Sequence[bytes], seconds: float
    ) -> Calibration | Failure:
        step, device, clock = self.step_for(settings), self.device, self.clock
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
        batch = fresh()
        if settings.pin_memory:
            with noting_blocking_copies(batch, device) as blocking:
                run_step(batch)
            cost = replace(cost, pin=min(pin_seconds), blocking_copies=bool(blocking))
        if failure := self.group.first(failures[0] if failures else None):
            return failure
        log.debug("the step with %s costs %s", settings, cost)
        return Calibration(cost, device.peak_bytes(), _copy_seconds(batch, device, clock))

    def run_remaining_steps(self, settings: Settings, batch: bytes, steps: int) -> None:
        """After this rank's loader failed, take the steps that the other ranks count on."""
        with suppress(Exception):
            for _ in range(steps):
                self.step_for(settings)(pickle.loads(batch))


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
