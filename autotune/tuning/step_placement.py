"""Where the step runs during trials: in forked children, in the caller, or not at all."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from autotune.errors import TuneError
from autotune.machine import device as devices
from autotune.machine.device import Device
from autotune.machine.rank_group import RankGroup
from autotune.machine.ranks import process_group
from autotune.measure.step_writes import WatchedStep
from autotune.platform import system
from autotune.schema.records import Settings
from autotune.step.calibration import Step
from autotune.step.in_caller import CallerStep, copy_to
from autotune.step.parallel import can_recover
from autotune.tuning.request import Request

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StepPlacement:
    """With neither `caller` nor `forked`, trials get a wait of `seconds`."""

    no_pinning: str | None  # why batches cannot be pinned
    caller: CallerStep | None = None
    forked: Step | None = None
    rewind: Callable[[], None] | None = None
    seconds: float | None = None  # at the loader's own batch size
    watched: WatchedStep | None = None
    to_caller: Callable[[], CallerStep] | None = None  # for when children turn out not to work

    def in_caller(self) -> "StepPlacement | None":
        """None where the user has asked for children."""
        if self.caller or not self.to_caller:
            return self if self.caller else None
        log.debug("the step now runs in this process")
        return StepPlacement(self.no_pinning, self.to_caller(), watched=self.watched)


def place_step(request: Request, group: RankGroup) -> StepPlacement:
    state, device = request.state, _device_for(request)
    if request.space.batch_size != "keep" and not can_recover(state.modules):
        raise TuneError(
            "With this torch, FSDP cannot go on after a step that ran out of memory, so the batch"
            " size cannot be searched. No step was run. Keep batch_size, or upgrade torch."
        )
    step = None if request.step is None else WatchedStep(request.step, request.source.inner)
    step_for = partial(_stand_in, request, device) if step is None else lambda settings: step
    in_caller = partial(CallerStep, step_for, state, device, group, request.clock)
    movable = in_caller if request.run_step != "child" else None
    placed = partial(StepPlacement, device.why_no_pinning, watched=step, to_caller=movable)
    if step is None:
        return placed(in_caller()) if device.asynchronous else placed(seconds=request.step_time)
    can_fork = system.FORKS and not process_group()
    if request.run_step == "child" and not can_fork:
        why = "a process group does not survive it" if system.FORKS else "only Linux has it"
        raise TuneError(f'run_step="child" needs fork, and {why}. Use run_step="here".')
    if request.run_step == "here" or (
        request.run_step == "auto"
        and (not can_fork or device.asynchronous or devices.accelerator_visible())
    ):
        log.debug("the step runs in this process")
        return placed(in_caller())
    log.debug("the step runs in each forked trial")
    return placed(forked=step, rewind=state.rewinder())


def _device_for(request: Request) -> Device:
    wanted = request.state.device if request.device is None else request.device
    if request.run_step != "child":
        return devices.open_device(wanted)
    if wanted is not None and devices.open_device(wanted).asynchronous:
        raise TuneError('A forked trial cannot use the accelerator. Use run_step="here".')
    return Device()


def _stand_in(request: Request, device: Device, settings: Settings) -> Step:
    """Without a step, a batch is still copied to the device."""
    scale = request.source.scale(settings)

    def step(batch: object) -> None:
        copy_to(device, batch)
        if request.step_time:
            time.sleep(request.step_time * scale)

    return step
