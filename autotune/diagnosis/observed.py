"""What bounds a loop that was only observed, as far as clocks can show."""

from typing import Literal

from autotune.schema.observed import Observed

Bottleneck = Literal[
    "step",
    "start-up",
    "computing",  # with no workers
    "blocked",  # with no workers
    "cores",
    "few-workers",
    "transfer",
    "blocked-workers",
    "unknown",
]
IDLE = 0.1  # a loop that waits for less of its time has little to gain
FULL = 0.85  # of the cores' time
MOSTLY = 0.6
MIN_SECONDS = 0.2  # the system counts CPU time in hundredths


def bottleneck_of(seen: Observed) -> Bottleneck:
    workers, later_waits = seen.settings.num_workers, seen.waited - seen.first_waits
    if seen.waiting < IDLE:
        return "step"
    if seen.loop < MIN_SECONDS:
        return "unknown"
    if seen.first_waits > later_waits:
        return "start-up"
    is_computing = seen.wait_cpu > later_waits / 2
    if not workers:
        return "computing" if is_computing else "blocked"
    if seen.watched < MIN_SECONDS:
        return "unknown"
    if seen.worker_cpu + seen.main_cpu > FULL * seen.cores * seen.watched:
        return "cores"
    if seen.worker_cpu > MOSTLY * min(workers, seen.cores) * seen.watched:
        return "few-workers" if workers < seen.cores else "cores"
    return "transfer" if is_computing else "blocked-workers"
