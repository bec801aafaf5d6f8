"""The model's inputs, pooled from the trials. A cost that no trial has shown is guessed
optimistically, so that the settings that depend on it get tried."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, median, median_low

import numpy as np

from autotune.model.queue import Costs
from autotune.model.read_modes import as_read_by
from autotune.schema.records import Settings, Timing, Trial, Workload

_OPTIMISTIC_RECEIVE = 1e-4
_OPTIMISTIC_STARTUP_PER_WORKER = 0.005
_OPTIMISTIC_GAIN = 0.9  # of pinning, and of fewer threads
_OPTIMISTIC_INLINE_CPU = 0.3  # of a worker's, which also writes the batch to shared memory
_OPTIMISTIC_BESIDE_SLOTS = 0.7  # the same, where that memory is not fresh
_PARALLEL = 1.15  # cores: a step that keeps more busy uses its threads
_SATURATED = 0.8  # of its threads: one that keeps as many busy could use more
_FEW_WORKERS = 3
_CROWDED = 1.15  # reads that take this many times longer are more than noise

Timed = tuple[Settings, Timing]


def costs_for(
    target: Settings,
    trials: Sequence[Trial],
    workload: Workload,
    cores: float,
    first_epoch: bool = False,
) -> Costs:
    """For the batch size, threads, pinning and reads of `target`. Needs one timed trial."""
    trials = as_read_by(target, trials, workload.shortcuts, first_epoch)
    runs = [(trial.settings, trial.timing) for trial in trials if trial.timing]
    size = target.size

    def scale(settings: Settings) -> float:
        return size / settings.size

    with_workers = _nearest_size([run for run in runs if run[0].num_workers], size)
    inline = _nearest_size([run for run in runs if not run[0].num_workers], size)
    # Without workers a read saves the writing to shared memory, so it sets the calm pace only
    # where no trial had few workers.
    few = any(settings.num_workers <= _FEW_WORKERS for settings, _ in with_workers)
    paces = _read_paces(with_workers + ([] if few else inline))
    calmest = min(paces.values(), default=1.0)
    crowding = {
        w: pace / calmest if pace > _CROWDED * calmest else 1.0 for w, pace in paces.items()
    }
    reads = _pooled_reads(with_workers or inline, size, crowding)
    cpu, blocked = reads.mean(axis=0)
    inline_cpu = [fmean(cpu for cpu, _ in t.reads) * scale(s) for s, t in inline if t.reads]
    had_slots = all(settings.shared_slots for settings, _ in with_workers)
    hoped_share = _OPTIMISTIC_BESIDE_SLOTS if had_slots else _OPTIMISTIC_INLINE_CPU
    inline_read = blocked + min(inline_cpu, default=hoped_share * cpu)
    step, step_cpu, device = _step_cost(target, runs)

    def typical(name: str, hoped: float) -> float:
        values = [getattr(t, name) * min(1.0, scale(s)) for s, t in with_workers]
        return median_low(values or [hoped])

    return Costs(
        reads=tuple(map(tuple, reads)),
        inline_read=float(inline_read),
        step=step,
        step_cpu=step_cpu,
        device=device,
        receive=typical("receive", _OPTIMISTIC_RECEIVE),
        receive_cpu=typical("receive_cpu", _OPTIMISTIC_RECEIVE),
        send_cpu=typical("send_cpu", 0.0),
        startups=_startups(runs),
        startup_per_worker=startup_per_worker(workload, cores),
        step_pattern=max((timing.step_pattern for _, timing in runs), key=len),
        crowding=tuple(sorted(crowding.items())),
    )


def _read_paces(runs: list[Timed]) -> dict[int, float]:
    """The typical time to read a sample, by worker count."""
    paces: dict[int, list[float]] = defaultdict(list)
    for settings, timing in runs:
        if timing.reads:
            each = median(map(sum, timing.reads)) / timing.samples_per_batch
            paces[settings.num_workers].append(max(each, 1e-9))
    return {workers: median(values) for workers, values in paces.items()}


def _nearest_size(runs: list[Timed], size: int) -> list[Timed]:
    sizes = {settings.size for settings, _ in runs}
    nearest = min(sizes, key=lambda other: abs(np.log(other / size)), default=None)
    return [run for run in runs if run[0].size == nearest]


def _pooled_reads(runs: list[Timed], size: int, crowding: dict[int, float]) -> np.ndarray:
    """As they would have been at this batch size, and without a crowd."""
    arrays = [
        np.array(timing.reads) * size / s.size / crowding.get(s.num_workers, 1.0)
        for s, timing in runs
        if timing.reads
    ]
    return np.concatenate(arrays) if arrays else np.zeros((1, 2))


def _step_cost(target: Settings, runs: list[Timed]) -> tuple[float, float, float]:
    """Host time, CPU time and device time, from the most similar trials."""
    size = target.size

    def distance(settings: Settings) -> tuple[bool, float, bool]:
        apart = abs(np.log(settings.size / size))
        return settings.threads != target.threads, apart, settings.pin_memory != target.pin_memory

    known = min((settings for settings, _ in runs), key=distance)
    best = min((t for s, t in runs if distance(s) == distance(known)), key=lambda t: t.step_pace)
    factor = _size_factor(size, known, runs)
    if known.pin_memory != target.pin_memory and target.pin_memory:
        factor *= _OPTIMISTIC_GAIN
    step, cpu = best.on_the_host * factor, best.step_cpu * factor
    if known.threads and target.threads and known.threads != target.threads:
        if could_use_threads(best, known.threads, target.threads):
            if target.threads < known.threads:
                step, cpu = (
                    step * _OPTIMISTIC_GAIN,
                    min(cpu, step * target.threads) * _OPTIMISTIC_GAIN,
                )
            else:
                step *= known.threads / target.threads
    return step, cpu, best.device * factor


def could_use_threads(timing: Timing, had: int, other: int) -> bool:
    """Whether the step's CPU time with `had` threads shows that `other` would change its pace."""
    busy = timing.step_cpu / max(timing.step, 1e-9)
    return busy > (_PARALLEL if other < had else _SATURATED * had)


def _size_factor(size: int, known: Settings, runs: list[Timed]) -> float:
    """How much longer a step takes at `size` than at the known one: a fixed part plus one per
    sample, through the two nearest sizes."""
    paces: dict[int, float] = {}
    for settings, timing in sorted(runs, key=lambda run: -run[1].step_pace):
        if (settings.threads, settings.pin_memory) == (known.threads, known.pin_memory):
            paces[settings.size] = max(timing.step_pace, 1e-9)
    near = known.size
    others = sorted(paces.keys() - {near}, key=lambda other: abs(np.log(other / size)))
    lowest = min(1.0, size / near)
    if not others or size == near:
        return lowest
    slope = (paces[others[0]] - paces[near]) / (others[0] - near)
    return float(np.clip(1 + slope * (size - near) / paces[near], lowest, max(1.0, size / near)))


def _startups(runs: list[Timed]) -> tuple[tuple[int, float], ...]:
    return tuple(
        (count, median(t.startup_seconds for s, t in runs if s.num_workers == count))
        for count in sorted({settings.num_workers for settings, _ in runs} - {0})
    )


def startup_per_worker(workload: Workload, cores: float) -> float:
    """A spawned worker imports torch. Half is hoped for: the data check's workers import more."""
    return max(_OPTIMISTIC_STARTUP_PER_WORKER, workload.worker_start_cpu / cores / 2)
