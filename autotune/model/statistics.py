"""Pooling the runs of one setting, and comparing two settings."""

import math
from collections.abc import Sequence
from statistics import fmean, harmonic_mean, stdev

from autotune.schema.records import Comparison, PooledResult, Settings, Timing, Trial

UNKNOWN_ERROR = 0.25  # of a figure that was seen once


def relative_error(values: Sequence[float]) -> float:
    """Of their mean."""
    if len(values) < 2:
        return UNKNOWN_ERROR
    return stdev(values) / math.sqrt(len(values)) / fmean(values)


def pool(settings: Settings, trials: Sequence[Trial], host_bytes: int) -> PooledResult:
    """From the confirmation runs, since a search's winner was partly lucky; else from any."""
    own = [trial for trial in trials if trial.settings == settings and trial.timing]
    confirming = [trial for trial in own if trial.stage == "confirm"]
    runs = confirming or own
    timings = [trial.timing for trial in runs if trial.timing]
    speeds = [timing.samples_per_second for timing in timings]
    within = fmean(timing.error for timing in timings) / math.sqrt(len(speeds))
    return PooledResult(
        settings,
        samples_per_second=_overall_speed(timings),
        error=max(within, relative_error(speeds) if len(speeds) > 1 else 0.0),
        waiting=fmean(timing.waiting for timing in timings),
        host_memory_bytes=host_bytes,
        runs=len(runs),
        confirmed=bool(confirming),
        replayed=all(trial.step == "replay" for trial in runs),
        device_memory_bytes=max(
            (t.footprint.device for t in runs if t.footprint.device), default=None
        ),
    )


def _overall_speed(timings: Sequence[Timing]) -> float:
    """All their batches over all their time."""
    return harmonic_mean([t.samples_per_second for t in timings], [t.batches for t in timings])


def compare(
    one: Settings, other: Settings, trials: Sequence[Trial], student_t: Sequence[float]
) -> Comparison | None:
    """By Student's t on the logarithms of each round's ratio, so that a drift or a slow spell
    that meets both sides cancels. `student_t` starts at two rounds; None with fewer."""
    ours: list[Timing] = []
    theirs: list[Timing] = []
    latest: dict[Settings, Timing] = {}
    for trial in trials:
        if trial.stage == "confirm" and trial.timing and trial.settings in (one, other):
            latest[trial.settings] = trial.timing
            if len(latest) == 2:
                ours.append(latest.pop(one))
                theirs.append(latest.pop(other))
    if (rounds := len(ours)) < 2:
        return None
    pairs = list(zip(ours, theirs, strict=True))
    logs = [math.log(a.samples_per_second / b.samples_per_second) for a, b in pairs]
    between = student_t[min(rounds - 2, len(student_t) - 1)] * stdev(logs)
    # Rounds that agree by chance must not look surer than each run was of itself.
    within = min(2.0, student_t[-1]) * fmean(math.hypot(a.error, b.error) for a, b in pairs)
    spread = math.exp(min(10.0, max(between, within) / math.sqrt(rounds)))
    ratio = _overall_speed(ours) / _overall_speed(theirs)
    return Comparison(ratio, ratio / spread, ratio * spread, rounds)


def ratio_interval(one: PooledResult, other: PooledResult) -> tuple[float, float]:
    """Of the ratio of their speeds: two standard errors to each side."""
    ratio = one.samples_per_second / other.samples_per_second
    spread = math.exp(2 * min(1.0, math.hypot(one.error, other.error)))
    return ratio / spread, ratio * spread
