"""The step's cost, measured in the caller, and a stand-in for it that children can run."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean, median
from time import perf_counter, process_time
from typing import Any

import torch

from autotune.loaders.batches import tensors_in
from autotune.machine.device import Device

MAX_WARM_UP_STEPS = 12
TIMED_SECONDS = 0.25
_FILLER = bytes(8192)


@dataclass(frozen=True)
class StepCost:
    """Seconds for one step."""

    host: float  # until the call returns, on an idle device
    cpu: float = 0.0  # over all threads
    device: float = 0.0  # from step to step, where queued work sets the pace
    pin: float = 0.0  # pinning a batch in the training process
    blocking_copies: bool = False


def calibrate(
    fresh_batch: Callable[[], Any],
    run_step: Callable[[Any], tuple[float, float]],
    device: Device,
    agree: Callable[[float], float],
    seconds: float,
) -> StepCost:
    """`run_step` returns a step's wall and CPU time. `agree` gives the largest value of any rank,
    so that all take the same number of steps."""

    def alone() -> tuple[float, float, float]:
        wall, cpu = run_step(fresh_batch())
        return wall, cpu, wall + _timed(device.synchronize)

    # cuDNN's autotuning and torch.compile make the first steps, or the first of a shape, slow.
    history = [agree(alone()[2])]
    while len(history) < MAX_WARM_UP_STEPS and (len(history) < 2 or sum(history[1:]) < seconds):
        history.append(agree(alone()[2]))
        enough = len(history) > 3 or history[-1] > TIMED_SECONDS
        if enough and 0.8 < history[-1] / history[-2] < 1.25:
            break
    each = history[-1] + agree(_timed(fresh_batch))
    count = max(1 if each > seconds / 3 else 3, min(1000, int(TIMED_SECONDS / each)))
    walls, cpus, _ = zip(*(alone() for _ in range(count)), strict=True)
    if not device.asynchronous:
        return StepCost(_typical(walls), _typical(cpus))
    batches = [fresh_batch() for _ in range(min(count, 8))]
    began = perf_counter()
    for batch in batches:
        run_step(batch)
    device.synchronize()
    return StepCost(_typical(walls), _typical(cpus), (perf_counter() - began) / len(batches))


def _typical(values: Sequence[float]) -> float:
    """The mean, so that every n-th step may be an optimizer's; but without one-off stalls."""
    ceiling = 20 * median(values)
    return fmean(value for value in values if value <= ceiling)


class Replay:
    """Takes as long as the step, keeps as many cores busy, and queues as much device time."""

    def __init__(self, cost: StepCost, has_workers: bool) -> None:
        self._device, self._device_free = cost.device, 0.0
        threads = torch.get_num_threads()
        parallel = has_workers and threads > 1 and cost.cpu > 1.3 * cost.host
        busy = min(cost.host, cost.cpu)
        self._burn = _parallel_burner(busy) if parallel else _burner(busy)
        self._pin = _burner(0.0 if has_workers else cost.pin)
        self._idle = cost.host - busy
        self._oversleep = median(_timed(lambda: time.sleep(1e-4)) for _ in range(9)) - 1e-4

    def __call__(self, batch: Any) -> None:
        self._pin()
        if self._device:
            self._sleep(self._device_free - self._device - perf_counter())  # a queue has an end
            self._device_free = max(self._device_free, perf_counter()) + self._device
        self._burn()
        self._sleep(self._idle)

    def synchronize(self) -> None:
        self._sleep(self._device_free - perf_counter())

    def _sleep(self, seconds: float) -> None:
        if seconds > self._oversleep:
            time.sleep(seconds - self._oversleep)


def _timed(function: Callable[[], object]) -> float:
    began = perf_counter()
    function()
    return perf_counter() - began


def _burner(seconds: float) -> Callable[[], None]:
    def burn() -> None:
        end = time.thread_time() + seconds
        while time.thread_time() < end:
            hashlib.sha1(_FILLER, usedforsecurity=False)  # like torch, it releases the GIL

    def spin() -> None:
        end = perf_counter() + seconds
        while perf_counter() < end:
            pass

    coarse = time.get_clock_info("thread_time").implementation.startswith("GetThreadTimes")
    return spin if coarse or seconds < 1e-4 else burn


def _parallel_burner(seconds: float) -> Callable[[], None]:
    """Many short parallel operations, which stall at each barrier when a core is taken."""
    block = torch.ones(65_536 * torch.get_num_threads())
    result = torch.empty_like(block)

    def operate() -> None:
        torch.sin(block, out=result)

    count = round(seconds / median(_timed(operate) for _ in range(160)))

    def burn() -> None:
        for _ in range(count):
            operate()

    return burn


def timed_step(step: Callable[[Any], object], batch: Any) -> tuple[float, float]:
    began, cpu = perf_counter(), process_time()
    step(batch)
    return perf_counter() - began, process_time() - cpu


@contextmanager
def noting_blocking_copies(batch: Any, device: Device) -> Iterator[list[bool]]:
    """Yields a list that gets an entry for each copy of a batch's tensor that blocks the host."""
    watched = {id(tensor) for tensor in tensors_in(batch)}
    blocking: list[bool] = []

    def spy(name: str) -> Callable[..., Any]:
        original = getattr(torch.Tensor, name)

        def copy(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            result = original(tensor, *args, **kwargs)
            waits = not (kwargs.get("non_blocking") or any(arg is True for arg in args))
            if id(tensor) in watched and waits and device.holds(result):
                blocking.append(True)
            return result

        return copy

    for name in ("to", "cuda"):
        setattr(torch.Tensor, name, spy(name))
    try:
        yield blocking
    finally:
        for name in ("to", "cuda"):
            delattr(torch.Tensor, name)  # they are inherited
