"""The reported speed against the training that follows the tuning, in the same new process.

python benchmarks/same_process.py [WORKLOAD ...]

The arena judges minutes later and in another process, where the cores' pace and the heap differ.
"""

from __future__ import annotations

import multiprocessing
import statistics
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from itertools import islice

import judge
from tuners import TUNERS
from workloads import WORKLOADS

BOUND_BY_THE_MACHINE = ("photos", "tensors", "cpu_training", "volumes")
REPEATS = 3
EPOCHS = 4


def speed_error(name: str, run_step: str) -> float:
    multiprocessing.set_start_method("fork", force=True)  # a spawned process would spawn too
    warnings.filterwarnings("ignore", "This DataLoader will create")
    workload = WORKLOADS[name]
    settings = TUNERS[run_step](*workload())
    reported = settings.pop("claims")["speed"]
    epoch = statistics.median(islice(judge.epochs(workload, settings), EPOCHS))
    return reported * epoch / judge.epoch_samples(workload) - 1


def in_new_interpreter(name: str, run_step: str) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(speed_error, name, run_step).result()


def main() -> None:
    for name in sys.argv[1:] or BOUND_BY_THE_MACHINE:
        for run_step in ("child", "here"):
            errors = [f"{in_new_interpreter(name, run_step):+4.0%}" for _ in range(REPEATS)]
            print(f"{name:13} {run_step:6}", *errors, flush=True)


if __name__ == "__main__":
    main()
