"""Each check tunes a job, and holds what the tuner said against what the hardware then does."""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from statistics import median
from typing import Literal, NamedTuple

import torch
from torch.utils.data import DataLoader

from autotune import api
from autotune.live.adaptive import adaptive
from autotune.schema.units import GIB, MIB, format_bytes, format_rate, format_seconds
from autotune.selftest.job import Batch, Samples, Training, epoch_seconds, queued_work, seconds_of

TOLERANCE = 1.35  # the ratio by which two timings may differ: single ones move by 15% or more
MEMORY_TOLERANCE = 1.15
DEVICE_SECONDS = 0.04  # of queued work in a step
MEMORY_CAP = 2 * GIB  # so that a shared card is not filled
FITTING_SAMPLES = 100

tune = partial(api.tune, time_budget=35, progress=False, run_step="here")


class Row(NamedTuple):
    outcome: Literal["ok", "MISMATCH", "skipped"]
    tuner: str  # what it said
    observed: str = ""


_NO_DEVICE = Row("skipped", "there is no accelerator")


def _row(agrees: bool, tuner: str, observed: str) -> Row:
    return Row("ok" if agrees else "MISMATCH", tuner, observed)


def _close(one: float | None, other: float, tolerance: float = TOLERANCE) -> bool:
    return one is not None and other / tolerance <= one <= other * tolerance


def gain(device: torch.device) -> Row:
    data, step = Samples(640, 0.005), Training(device).step
    loader = DataLoader(data, 8, shuffle=True)
    result = tune(loader, step, device=device, space={"num_workers": [0, 1, 2, 3]})
    plain, tuned = epoch_seconds([loader, result.loader], step, device)
    speed = len(data) / tuned
    return _row(
        _close(result.speedup, plain / tuned)
        and _close(result.samples_per_second, speed)
        and plain > tuned * TOLERANCE,
        f"{result.speedup or 0:.2f}x, {format_rate(result.samples_per_second)} samples/s",
        f"{plain / tuned:.2f}x, {format_rate(speed)} samples/s",
    )


def pinning(device: torch.device) -> Row:
    if device.type in ("cpu", "mps"):
        return _NO_DEVICE if device.type == "cpu" else Row("skipped", "MPS pins no memory")
    data, work = Samples(320, 0.0, MIB // 8), queued_work(DEVICE_SECONDS, device)

    def step(batch: Batch) -> None:
        batch[0].to(device, non_blocking=True)
        work()

    loaders = [DataLoader(data, 8, num_workers=2, pin_memory=pins) for pins in (False, True)]
    space = {"num_workers": "keep", "prefetch_factor": "keep"}
    result = tune(loaders[0], step, device=device, space=space)
    seconds, pins = epoch_seconds([*loaders], step, device), bool(result.config.pin_memory)
    timed = {trial.settings.pin_memory for trial in result.trials if trial.timing}
    is_applied = next(iter(result.loader))[0].is_pinned() == pins
    return _row(
        len(timed) == 2 and is_applied and _close(seconds[pins], min(seconds)),
        f"pin_memory={pins}",
        f"pinned batches are {seconds[0] / seconds[1]:.2f}x as fast",
    )


def overlap(device: torch.device) -> Row:
    """With no workers, a batch loads while the device works on the one before."""
    if device.type == "cpu":
        return _NO_DEVICE
    work = queued_work(DEVICE_SECONDS, device)
    busy = median(seconds_of(work, device) for _ in range(5))
    data = Samples(200, busy / 5)
    loader = DataLoader(data, 4)

    def step(batch: Batch) -> None:
        batch[0].to(device)
        work()

    result = tune(loader, step, device=device, space={"num_workers": 0, "pin_memory": False})
    queued = max(trial.timing.device for trial in result.trials if trial.timing)
    speed = len(data) / epoch_seconds([loader], step, device)[0]
    return _row(
        _close(result.samples_per_second, speed) and _close(queued, busy),
        f"{format_rate(result.samples_per_second)} samples/s, {format_seconds(queued)} queued",
        f"{format_rate(speed)} samples/s, {format_seconds(busy)} queued",
    )


def batch_size(device: torch.device) -> Row:
    if device.type == "cpu":
        return _NO_DEVICE
    backend = torch.get_device_module(device.type)
    if not all(hasattr(backend, name) for name in ("mem_get_info", "max_memory_reserved")):
        return Row("skipped", "the device has no memory statistics")
    training = Training(device)
    with _capped_memory(device) as room:
        each = room // FITTING_SAMPLES

        def step(batch: Batch) -> None:
            def take_memory(gradient: torch.Tensor) -> None:
                torch.empty(each * len(batch[0]), dtype=torch.uint8, device=device)

            with next(training.model.parameters()).register_hook(take_memory):
                training.step(batch)
            time.sleep(DEVICE_SECONDS)  # a cost for each step, so that larger batches gain

        space = {"batch_size": [8, 16, 32, 64, 128, 256], "num_workers": 0, "pin_memory": False}
        result = tune(DataLoader(Samples(100_000, 0.0), 8), step, device=device, space=space)
        backend.empty_cache()
        backend.reset_peak_memory_stats(device)
        for batch in itertools.islice(result.loader, 3):
            step(batch)
        peak = backend.max_memory_reserved(device)
    size = result.config.batch_size or 0
    said = max(t.footprint.device or 0 for t in result.trials if t.settings.batch_size == size)
    met_the_limit = any(trial.state == "out-of-memory" for trial in result.trials)
    return _row(
        met_the_limit and size > FITTING_SAMPLES / 4 and _close(said, peak, MEMORY_TOLERANCE),
        f"{size} samples in {format_bytes(said)}",
        f"{format_bytes(peak)} of {format_bytes(room)}",
    )


@contextmanager
def _capped_memory(device: torch.device) -> Iterator[int]:
    backend = torch.get_device_module(device.type)
    backend.empty_cache()
    free, total = backend.mem_get_info(device)
    if free <= MEMORY_CAP or not hasattr(backend, "get_per_process_memory_fraction"):
        yield free
        return
    backend.set_per_process_memory_fraction(MEMORY_CAP / total, device)
    try:
        yield MEMORY_CAP
    finally:
        backend.set_per_process_memory_fraction(1.0, device)


def state(device: torch.device) -> Row:
    def weights(tuned: bool) -> list[torch.Tensor]:
        training = Training(device)
        loader = DataLoader(Samples(160, 0.002), 8, shuffle=True)
        if tuned:
            loader = tune(loader, training.step, device=device, space={"num_workers": 1}).loader
        for batch in loader:
            training.step(batch)
        return [tensor.cpu() for tensor in training.model.state_dict().values()]

    same = all(map(torch.equal, weights(tuned=True), weights(tuned=False)))
    return _row(
        same, "restored", f"an untuned twin ends with {'the same' if same else 'other'} weights"
    )


def during_training(device: torch.device) -> Row:
    data, training = Samples(1600, 0.005), Training(device)
    loader = adaptive(DataLoader(data, 8, pin_memory=device.type not in ("cpu", "mps")))
    seen: list[int] = []

    def epoch() -> None:
        for batch in loader:
            training.step(batch)
            seen.extend(batch[1].tolist())

    plain = DataLoader(Samples(len(data) // 10, 0.005), 8)
    ratio = 10 * epoch_seconds([plain], training.step, device)[0] / seconds_of(epoch, device)
    same = seen == list(range(len(data)))
    return _row(
        same and ratio > 1,
        "the same batches, sooner",
        f"{'the same' if same else 'other'} batches, {ratio:.2f}x as fast",
    )


CHECKS: dict[str, Callable[[torch.device], Row]] = {
    "gain": gain,
    "pinning": pinning,
    "overlap": overlap,
    "batch-size": batch_size,
    "state": state,
    "adaptive": during_training,
}
