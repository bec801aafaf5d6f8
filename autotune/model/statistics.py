"""Pooling the runs of one setting, and comparing two settings."""

import math
from collections.abc import Sequence
from statistics import fmean, harmonic_mean, stdev

from autotune.schema.records import PooledResult, Settings, Trial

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
        samples_per_second=harmonic_mean(speeds),
        error=max(within, relative_error(speeds) if len(speeds) > 1 else 0.0),
        waiting=fmean(max(0.0, 1 - t.step_pace / t.period) for t in timings),
        host_memory_bytes=host_bytes,
        runs=len(runs),
        confirmed=bool(confirming),
        replayed=all(trial.step == "replay" for trial in runs),
        device_memory_bytes=max(
            (t.footprint.device for t in runs if t.footprint.device), default=None
        ),
    )


def ratio_interval(one: PooledResult, other: PooledResult) -> tuple[float, float]:
    """Of the ratio of their speeds: two standard errors to each side."""
    ratio = one.samples_per_second / other.samples_per_second
    spread = math.exp(2 * min(1.0, math.hypot(one.error, other.error)))
    return ratio / spread, ratio * spread
