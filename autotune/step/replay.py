"""A stand-in for the step, for children that cannot run the step itself."""

import hashlib
import itertools
import time
from collections.abc import Callable
from statistics import median
from time import perf_counter

import torch

from autotune.machine.clock import SYSTEM_CLOCK
from autotune.step.calibration import StepCost

_FILLER = bytes(8192)
_COARSE = time.get_clock_info("thread_time").implementation.startswith("GetThreadTimes")


class Replay:
    """Takes as long as the step, keeps as many cores busy, and queues as much device time."""

    def __init__(self, cost: StepCost, has_workers: bool) -> None:
        self._device, self._device_free = cost.device, 0.0
        threads = torch.get_num_threads()
        parallel = has_workers and threads > 1 and cost.cpu > 1.3 * cost.host
        busy = min(cost.host, cost.cpu)
        self._burn = _parallel_cpu_load() if parallel else _cpu_load
        self._busy, self._pin = busy, 0.0 if has_workers else cost.pin
        self._pattern = itertools.cycle(cost.pattern or (1.0,))
        self._idle = cost.host - busy
        self._oversleep = (
            median(SYSTEM_CLOCK.time(lambda: time.sleep(1e-4)) for _ in range(9)) - 1e-4
        )

    def __call__(self, batch: object) -> None:
        scale = next(self._pattern)
        _cpu_load(self._pin)
        if self._device:
            self._sleep(self._device_free - self._device - perf_counter())  # a queue has an end
            self._device_free = max(self._device_free, perf_counter()) + scale * self._device
        self._burn(scale * self._busy)
        self._sleep(scale * self._idle)

    def synchronize(self) -> None:
        self._sleep(self._device_free - perf_counter())

    def _sleep(self, seconds: float) -> None:
        if seconds > self._oversleep:
            time.sleep(seconds - self._oversleep)


def _cpu_load(seconds: float) -> None:
    if _COARSE or seconds < 1e-4:
        end = perf_counter() + seconds
        while perf_counter() < end:
            pass
        return
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        hashlib.sha1(_FILLER, usedforsecurity=False)  # like torch, it releases the GIL


def _parallel_cpu_load() -> Callable[[float], None]:
    """Many short parallel operations, which stall at each barrier when a core is taken."""
    block = torch.ones(65_536 * torch.get_num_threads())
    result = torch.empty_like(block)

    def operate() -> None:
        torch.sin(block, out=result)

    each = median(SYSTEM_CLOCK.time(operate) for _ in range(160))

    def burn(seconds: float) -> None:
        for _ in range(round(seconds / each)):
            operate()

    return burn
