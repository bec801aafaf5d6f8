"""What one step costs on the host and on the device, once it has warmed up."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import torch

from autotune.loaders.batches import tensors_in
from autotune.machine.clock import Clock
from autotune.machine.device import Device
from autotune.model.step_pattern import pattern_of, slow_calls

Step = Callable[[Any], object]  # the user's: takes a batch
MAX_WARM_UP_STEPS = 12
TIMED_SECONDS = 0.25
STEADY = 1.25  # two steps within this ratio end the warm-up
WANTED_STEPS = 34  # timed if the time allows, to meet a slow call that recurs
MAX_TIMED_STEPS = 1000
QUEUED_STEPS = 8  # back to back, to time the device


@dataclass(frozen=True)
class StepCost:
    """Seconds for one step."""

    host: float  # until the call returns, on an idle device
    cpu: float = 0.0  # over all threads
    device: float = 0.0  # from step to step, where queued work sets the pace
    pin: float = 0.0  # pinning a batch in the training process
    blocking_copies: bool = False
    pattern: tuple[float, ...] = ()  # of a periodic step: each call, over the mean one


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
    timed, began = [alone()], clock.now()
    while agree(not _is_enough([total for *_, total in timed], clock.now() - began, seconds)):
        timed.append(alone())
    walls, cpus, totals = zip(*timed, strict=True)
    slow = slow_calls(totals, sum(totals))
    if slow.every:
        kept: Sequence[int] = range(len(totals) // slow.every * slow.every)
        pattern = pattern_of(totals[: len(kept)], slow.every)
    else:
        once = slow.places if len(slow.places) == 1 else []
        kept, pattern = [place for place in range(len(totals)) if place not in once], ()
    cost = StepCost(fmean(walls[i] for i in kept), fmean(cpus[i] for i in kept), pattern=pattern)
    if not device.asynchronous:
        return cost
    count = int(agree(slow.every or min(len(timed), QUEUED_STEPS)))
    batches = [fresh_batch() for _ in range(count)]
    began = clock.now()
    for batch in batches:
        run_step(batch)
    device.synchronize()
    return replace(cost, device=(clock.now() - began) / count)


def _is_enough(steps: Sequence[float], elapsed: float, limit: float) -> bool:
    if len(steps) >= MAX_TIMED_STEPS or elapsed + steps[-1] > limit * (
        0.5 if len(steps) < 3 else 1
    ):
        return True
    if len(steps) < 3 or elapsed < TIMED_SECONDS or slow_calls(steps, sum(steps)).is_unclear:
        return False
    return len(steps) >= WANTED_STEPS or elapsed > limit / 3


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
