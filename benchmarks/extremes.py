"""Tuning a very large dataset, very slow jobs, and a machine that is busy half the time.

python benchmarks/extremes.py [large] [slow] [busy]
"""

from __future__ import annotations

import multiprocessing
import resource
import sys
import time

from judge import in_child
from torch.utils.data import DataLoader
from workloads import Waiting, accelerator, photos

import autotune


def large(samples: int) -> str:
    loader = DataLoader(Waiting(samples, lambda i: 0.001), 16, shuffle=True)
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    result = autotune.tune(loader, accelerator(0.006), progress=False)
    seconds = time.perf_counter() - start
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    start = time.perf_counter()
    next(iter(loader.sampler))
    return (
        f"{samples:>10,} samples: {seconds:.1f} s for {len(result.trials)} trials, the caller grew"
        f" {grown:.0f} MiB; the sampler alone takes {time.perf_counter() - start:.2f} s to start"
    )


def slow(seconds_a_batch: float, seconds_a_step: float) -> str:
    loader = DataLoader(Waiting(100_000, lambda i: seconds_a_batch / 8), 8, shuffle=True)
    result = autotune.tune(loader, accelerator(seconds_a_step), progress=False)
    return f"--- {seconds_a_batch} s a batch, {seconds_a_step} s a step\n{result}\n"


def burn_half_the_time() -> None:
    while True:
        end = time.monotonic() + 2
        while time.monotonic() < end:
            pass
        time.sleep(2)


def busy() -> str:
    return str(autotune.tune(*photos(), progress=False))


def main() -> None:
    parts = sys.argv[1:] or ["large", "slow", "busy"]
    for samples in (100_000, 10_000_000) if "large" in parts else ():
        print(in_child(large, samples), flush=True)
    for job in ((2.5, 1.0), (10.0, 0.5)) if "slow" in parts else ():
        print(in_child(slow, *job), flush=True)
    if "busy" in parts:
        multiprocessing.get_context("fork").Process(target=burn_half_the_time, daemon=True).start()
        print(in_child(busy))


if __name__ == "__main__":
    main()
