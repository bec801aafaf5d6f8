"""Stands in for the hardware that tests lack: cores that nothing else uses.

Tests run side by side, so how long a trial takes says little. Here a trial's speed follows from
what its reads and its step took by themselves, as in a pipeline that loses no time. Which setting
wins then depends on the test's own sleeps. `@pytest.mark.measured` keeps the real timings, for a
test whose outcome a busy machine cannot turn. A test that depends on a device's queued work needs
it, since the step here is the host's alone.

No test may depend on how soon the background checks end. `CHECKS=first` or `CHECKS=last` in the
environment shows those that do.
"""

import os
import time
from dataclasses import replace
from statistics import median

LATE_SECONDS = 4.0


def quiet_trials(module):
    real = module.estimate

    def estimate(seen):
        timing = real(seen)
        return timing if os.environ.get("TIMINGS") == "measured" else quiet(timing, seen)

    module.estimate = estimate


def wait_for_the_last_checks(module):
    module.LAST_SECONDS = 120.0


def move_the_checks(module):
    real = module.HeadStart.has_verdict

    def has_verdict(self, seconds=0.0):
        when = os.environ.get("CHECKS")
        left = vars(self).setdefault("due", time.monotonic() + LATE_SECONDS) - time.monotonic()
        if when == "last" and seconds < left:
            return False
        return real(self, max(seconds, left) if when == "first" else seconds)

    module.HeadStart.has_verdict = has_verdict


CHANGES = {
    "autotune.measure.estimate": quiet_trials,
    "autotune.live.tuners": wait_for_the_last_checks,
    "autotune.live.head_start": move_the_checks,
}


def quiet(timing, seen):
    workers, marks = max(1, timing.active_workers), seen.passes[0].marks
    steps = sorted(mark.step for mark in marks)
    step = timing.step if timing.step_pattern else steps[len(steps) // 4]
    if not seen.settings.num_workers:
        period, reads = step + median(mark.wait for mark in marks), timing.reads
    elif timing.reads:
        reads = (sorted(timing.reads, key=sum)[len(timing.reads) // 4],) * len(timing.reads)
        period = max(step, sum(reads[0]) / workers) + 2e-4
    else:
        return timing
    return replace(
        timing,
        samples_per_second=timing.samples_per_batch / period,
        error=0.005,
        period=period,
        wait=period - step,
        step=step,
        step_cpu=min(step, timing.step_cpu),
        reads=reads,
        receive=min(timing.receive, 2e-4),
        receive_cpu=min(timing.receive_cpu, 2e-4),
        send_cpu=min(timing.send_cpu, 2e-4),
        startup_seconds=min(timing.startup_seconds, 0.002 * workers),
    )
