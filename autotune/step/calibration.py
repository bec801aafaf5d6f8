"""What one step costs on the host and on the device, once it has warmed up."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

import torch

from autotune.loaders.batches import tensors_in
from autotune.machine.clock import Clock
from autotune.machine.device import Device

Step = Callable[[Any], object]  # the user's: takes a batch
MAX_WARM_UP_STEPS = 12
TIMED_SECONDS = 0.25
STEADY = 1.25  # two steps within this ratio end the warm-up
STALL = 20  # times the median step


@dataclass(frozen=True)
class StepCost:
    """Seconds for one step."""

    host: float  # until the call returns, on an idle device
    cpu: float = 0.0  # over all threads
    device: float = 0.0  # from step to step, where queued work sets the pace
    pin: float = 0.0  # pinning a batch in the training process
    blocking_copies: bool = False


def calibrate(
    fresh_batch: Callable[[], object],
    run_step: Callable[[object], tuple[float, float]],
    device: Device,
    agree: Callable[[float], float],
    seconds: float,
    clock: Clock,
) -> StepCost:
    """`run_step` returns a step's wall and CPU time. `agree` gives the largest value of any rank,
    so that all take the same number of steps."""

    def alone() -> tuple[float, float, float]:
        wall, cpu = run_step(fresh_batch())
        return wall, cpu, wall + clock.time(device.synchronize)

    # cuDNN's autotuning and torch.compile make the first steps, or the first of a shape, slow.
    history = [agree(alone()[2])]
    while len(history) < MAX_WARM_UP_STEPS and (len(history) < 2 or sum(history[1:]) < seconds):
        history.append(agree(alone()[2]))
        enough = len(history) > 3 or history[-1] > TIMED_SECONDS
        if enough and 1 / STEADY < history[-1] / history[-2] < STEADY:
            break
    each = history[-1] + agree(clock.time(fresh_batch))
    count = max(1 if each > seconds / 3 else 3, min(1000, int(TIMED_SECONDS / each)))
    walls, cpus, _ = zip(*(alone() for _ in range(count)), strict=True)
    if not device.asynchronous:
        return StepCost(_typical(walls), _typical(cpus))
    batches = [fresh_batch() for _ in range(min(count, 8))]
    began = clock.now()
    for batch in batches:
        run_step(batch)
    device.synchronize()
    return StepCost(_typical(walls), _typical(cpus), (clock.now() - began) / len(batches))


def _typical(values: Sequence[float]) -> float:
    """The mean, so that every n-th step may be an optimizer's; but without one-off stalls."""
    ceiling = STALL * median(values)
    return fmean(value for value in values if value <= ceiling)


@contextmanager
def noting_blocking_copies(batch: object, device: Device) -> Iterator[list[bool]]:
    """Yields a list that gets an entry for each copy of a batch's tensor that blocks the host."""
    watched = {id(tensor) for tensor in tensors_in(batch)}
    blocking: list[bool] = []

    def spy(name: str) -> Callable[..., torch.Tensor]:
        original = getattr(torch.Tensor, name)

        def copy(tensor: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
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
