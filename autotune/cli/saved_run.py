"""Reading a run that figures are computed from."""

import math
from collections.abc import Sequence
from pathlib import Path

from autotune.errors import TuneError
from autotune.result import load_run
from autotune.schema.records import Run


def load_measured_run(path: Path) -> Run:
    """An edited file must end in a message. A crash would exit with 1, as a regression does."""
    run = load_run(path)
    timings = [trial.timing for trial in run.trials if trial.timing]
    if not timings:
        raise TuneError(
            f"{path} lacks a timed trial. Record a run in which the loader runs longer."
        )
    speeds = [one.samples_per_second for one in (run.recommended, run.yours) if one]
    positive: dict[str, Sequence[float]] = {
        "cores": [run.limits.cores],
        "ranks": [run.limits.ranks],
        "samples_per_second": speeds + [timing.samples_per_second for timing in timings],
        "samples_per_batch": [timing.samples_per_batch for timing in timings],
        "period": [timing.period for timing in timings],
        "batches": [timing.batches for timing in timings],
    }
    times = {
        "reads": [seconds for timing in timings for read in timing.reads for seconds in read],
        "step": [seconds for t in timings for seconds in (t.step, t.step_cpu, t.device)],
    }
    wrong = [name for name, each in positive.items() if not all(0 < v < math.inf for v in each)]
    wrong += [name for name, each in times.items() if not all(0 <= v < math.inf for v in each)]
    if wrong:
        raise TuneError(f"{path} is damaged: {wrong[0]} has an impossible value. Record it again.")
    return run
