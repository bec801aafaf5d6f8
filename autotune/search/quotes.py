"""The figures that a report may quote, and the final choice among them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean, harmonic_mean, pstdev, stdev

from autotune.records import Quote, Settings, Trial
from autotune.search.advisor import BATCH_TIE, Advisor
from autotune.search.forecast import Forecast

TIE = 0.03


def quote(settings: Settings, trials: Sequence[Trial], forecast: Forecast) -> Quote | None:
    """From the confirmation runs, since a search's winner was partly lucky; else from any."""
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
    return Quote(
        settings,
        samples_per_second=harmonic_mean(speeds),
        error=max(between, within) / math.sqrt(len(speeds)),
        waiting=fmean(max(0.0, 1 - max(t.step, t.device) / t.period) for t in timings),
        host_memory_bytes=forecast.host_bytes(settings),
        runs=len(runs),
        confirmed=bool(confirming),
        replayed=all(trial.step == "replay" for trial in runs),
        device_memory_bytes=max(
            (t.footprint.device for t in runs if t.footprint.device), default=None
        ),
    )


def decide(quotes: Sequence[Quote], advisor: Advisor) -> Quote:
    """The smallest batch that is as fast; then, among ties, fewer workers and less memory."""
    fastest = max(q.samples_per_second for q in quotes)
    close = [q for q in quotes if q.samples_per_second * (1 + BATCH_TIE) >= fastest]
    size = min(q.settings.batch_size or 0 for q in close)
    close = [q for q in close if (q.settings.batch_size or 0) == size]
    fastest = max(q.samples_per_second for q in close)
    ties = [q for q in close if q.samples_per_second * (1 + TIE) >= fastest]
    return min(
        ties,
        key=lambda q: (
            q.settings.num_workers,
            q.settings != advisor.given,
            -advisor.merit(q.settings, q.samples_per_second),
        ),
    )
