"""What one run measured, in terms that can be set beside another's."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from statistics import fmean

from autotune.model.statistics import relative_error
from autotune.schema.records import PooledResult, Run, Settings, Timing

WAITING, READING, MOVING = "waiting on storage", "reading", "between processes"


@dataclass(frozen=True)
class Figure:
    value: float
    error: float  # relative standard error, within the run
    cpu_share: float  # how much of it follows the pace of the cores


def timings_alike(
    old: Run, new: Run, kinds: Sequence[Callable[[Settings], Hashable]], need_reads: bool
) -> tuple[list[Timing], list[Timing]] | None:
    """Each run's timings of one kind of settings. Two tunings rarely end on the same settings,
    so the first of `kinds` that both runs share decides. Stock reads hide no cost, so they lead."""
    for kind in kinds:
        groups: dict[tuple[bool, Hashable], tuple[list[Timing], list[Timing]]] = defaultdict(
            lambda: ([], [])
        )
        for side, run in enumerate((old, new)):
            for trial in run.trials:
                if trial.timing and (trial.timing.reads or not need_reads):
                    key = not any(trial.settings.read_knobs), kind(trial.settings)
                    groups[key][side].append(trial.timing)
        batches = {
            key: min(sum(timing.batches for timing in side) for side in sides)
            for key, sides in groups.items()
            if all(sides)
        }
        if batches:
            return groups[max(batches, key=lambda key: (key[0], batches[key]))]
    return None


def _calmer_half(timings: Sequence[Timing], cost: Callable[[Timing], float]) -> list[Timing]:
    """Other programs and slow spells only ever add time."""
    return sorted(timings, key=cost)[: math.ceil(len(timings) / 2)]


def loading_of(run: Run, timings: Sequence[Timing]) -> tuple[Figure, dict[str, float]]:
    """Seconds for a sample, in all and by stage."""
    calm = _calmer_half(timings, lambda t: fmean(map(sum, t.reads)) / t.samples_per_batch)
    reads = [
        (cpu / t.samples_per_batch, blocked / t.samples_per_batch)
        for t in calm
        for cpu, blocked in t.reads
    ]
    seconds = [max(cpu + blocked, 1e-12) for cpu, blocked in reads]
    blocked = fmean(blocked for _, blocked in reads)
    stages = _stages(run, fmean(seconds), blocked)
    if moving := fmean((t.send_cpu + t.receive_cpu) / t.samples_per_batch for t in calm):
        stages[MOVING] = moving
    total = fmean(seconds) + moving
    return Figure(total, relative_error(seconds), 1 - blocked / total), stages


def _stages(run: Run, seconds: float, blocked: float) -> dict[str, float]:
    """The run's breakdown divides `seconds`. Which functions it names for the reading depends on
    a sampling profiler's luck, so those count as one stage."""
    shares: dict[str, float] = defaultdict(float)
    for part in run.breakdown:
        if part.kind in ("read", "transform", "collate"):
            shares[READING if part.kind == "read" else part.name] += part.seconds
    whole = sum(shares.values())
    stages = {name: seconds * share / whole for name, share in shares.items() if whole}
    reading = stages.pop(READING, 0.0 if stages else seconds)
    waiting = min(blocked, reading)
    return {WAITING: waiting, READING: reading - waiting, **stages}


def step_of(run: Run, timings: Sequence[Timing]) -> Figure:
    """Seconds for a sample."""
    calm = _calmer_half(timings, lambda t: t.step_pace / t.samples_per_batch)
    paces = [max(t.step_pace / t.samples_per_batch, 1e-12) for t in calm]
    error = relative_error(paces) if len(paces) > 1 else calm[0].error
    return Figure(fmean(paces), error, fmean(_cpu_share_of_step(run, t) for t in calm))


def _cpu_share_of_step(run: Run, timing: Timing) -> float:
    # A host that waits for its device spins, but at the device's pace.
    return 0.0 if run.card else min(1.0, timing.step_cpu / max(timing.step_pace, 1e-12))


def speed_of(run: Run, result: PooledResult) -> Figure:
    if not (timing := run.timing(result.settings)):
        return Figure(result.samples_per_second, result.error, 1.0)
    step = _cpu_share_of_step(run, timing) * timing.step_pace
    read = fmean([cpu for cpu, _ in timing.reads] or [timing.wait])
    busy = step + read
    if result.settings.num_workers:  # the loop's own core, or all of them
        shared = (busy + timing.send_cpu + timing.receive_cpu) / run.limits.cores
        busy = max(step + timing.receive_cpu, shared)
    return Figure(result.samples_per_second, result.error, min(1.0, busy / timing.period))
