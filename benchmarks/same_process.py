"""The reported speed against the training that follows the tuning, in the same new process.

python benchmarks/same_process.py [WORKLOAD ...]

The arena judges minutes later and in another process, where the cores' pace and the heap differ.
"""

from __future__ import annotations

import sys
from itertools import islice

import judge
from tuners import TUNERS
from workloads import WORKLOADS

BOUND_BY_THE_MACHINE = ("photos", "tensors", "cpu_training", "volumes")
REPEATS = 3
EPOCHS = 4


def speed_error(name: str, run_step: str) -> float:
    workload = WORKLOADS[name]
    settings = TUNERS[run_step](*workload())
    reported = settings.pop("claims")["speed"]
    return judge.speed_error(workload, reported, islice(judge.epochs(workload, settings), EPOCHS))


def main() -> None:
    for name in sys.argv[1:] or BOUND_BY_THE_MACHINE:
        for run_step in ("child", "here"):
            errors = [judge.in_child(speed_error, name, run_step) for _ in range(REPEATS)]
            print(f"{name:13} {run_step:6}", *(f"{e:+4.0%}" for e in errors), flush=True)


if __name__ == "__main__":
    main()
