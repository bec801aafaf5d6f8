"""Tells a training loop's own time from the work that it queues on the device."""

from dataclasses import replace
from statistics import fmean

from autotune.machine.clock import Clock
from autotune.machine.device import Device, device_in_use
from autotune.platform.threads import on_the_main_thread
from autotune.schema.records import Timing

PROBED_STEPS = 3
QUEUED = 0.1  # of a step's time: less than this, left on the device, is not worth modelling


class DeviceProbe:
    """Lets a few steps start on an idle device, and times what each leaves queued."""

    def __init__(self, device: Device, clock: Clock) -> None:
        self._device, self._clock = device, clock
        self._backlog = clock.time(device.synchronize_stream)
        self._steps: list[tuple[float, float]] = []  # on the host, then on the device alone
        self._got: float | None = None

    @classmethod
    def of_this_loop(cls, clock: Clock) -> "DeviceProbe":
        """Another thread is not the one that steps, and may have another device."""
        is_main = on_the_main_thread()
        return cls(device_in_use() if is_main else Device(), clock)

    def begin_step(self) -> None:
        self._got = self._clock.now()

    def end_step(self) -> None:
        if self._got is not None:
            host, self._got = self._clock.now() - self._got, None
            self._steps.append((host, self._clock.time(self._device.synchronize_stream)))

    @property
    def is_done(self) -> bool:
        return not self._device.asynchronous or len(self._steps) >= PROBED_STEPS

    def applied_to(self, timing: Timing) -> Timing:
        """In `timing`, the step includes waiting for the step before it."""
        if self._steps:
            host, queued = (fmean(column) for column in zip(*self._steps, strict=True))
            device = host + queued
        else:  # the epoch ended first
            queued = device = min(self._backlog, timing.period)
            host = max(0.0, timing.step - queued)
        if not self._device.asynchronous or queued < QUEUED * host:
            return timing
        if self._backlog > 2 * device > 2 * timing.period:  # the loop ran ahead of the device
            speed = timing.samples_per_second * timing.period / device
            timing = replace(timing, period=device, samples_per_second=speed)
        host = min(host, timing.step)
        return replace(
            timing,
            step=host,
            step_cpu=min(host, timing.step_cpu),
            device=min(device, timing.period),
        )
