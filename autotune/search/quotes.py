"""The figures that a report may quote."""

from __future__ import annotations

import math
from statistics import fmean, harmonic_mean, pstdev, stdev

from autotune.records import Quote, Settings
from autotune.search.advisor import Advisor


def quote(settings: Settings, advisor: Advisor) -> Quote | None:
    """From the confirmation runs, since a search's winner was partly lucky; else from any."""
    trials = advisor.trials
    own = [trial for trial in trials if trial.settings == settings and trial.timing]
    confirming = [trial for trial in own if trial.stage == "confirm"]
    runs = confirming or own
    timings = [trial.timing for trial in runs if trial.timing]
    if not timings:
        return None
    speeds = [timing.samples_per_second for timing in timings]
    between = stdev(speeds) / fmean(speeds) if len(speeds) > 1 else 0.0
    within = fmean(timing.error for timing in timings)
    if not settings.num_workers:  # a short run can miss the rare slow reads that others met
        alike = [
            t.timing for t in trials if t.timing and t.settings.batch_size == settings.batch_size
        ]
        stalls = [
            max(0.0, wait - 3 * min(w for _, w in t.reads)) for t in alike for _, wait in t.reads
        ]
        within = max(
            within, pstdev(stalls or [0.0]) / timings[0].period / timings[0].batches ** 0.5
        )
    # Slow reads come with a share of the samples, slow spells of the cores with one of the time.
    average = fmean if advisor.hangs_on_cores(settings) else harmonic_mean
    return Quote(
        settings,
        samples_per_second=average(speeds),
        error=max(between, within) / math.sqrt(len(speeds)),
        waiting=fmean(max(0.0, 1 - max(t.step, t.device) / t.period) for t in timings),
        host_memory_bytes=advisor.forecast.host_bytes(settings),
        runs=len(runs),
        confirmed=bool(confirming),
        replayed=all(trial.step == "replay" for trial in runs),
        device_memory_bytes=max(
            (t.footprint.device for t in runs if t.footprint.device), default=None
        ),
    )
