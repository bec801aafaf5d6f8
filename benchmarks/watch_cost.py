"""What the watch of `adaptive` adds to each batch of a settled loop with a 5 ms step.

    python benchmarks/watch_cost.py

It compares the time that the loop spends in `next` with a plain DataLoader's at the same settings.
"""

import itertools
import statistics
import time
import warnings
from collections.abc import Iterator

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import autotune

STEP, BATCHES, ROUNDS = 0.005, 300, 5


class Table(Dataset):
    """A list and an array with a row for each sample, and a pipeline."""

    def __init__(self, length: int) -> None:
        self.files = [(f"{index}.jpg", index % 10) for index in range(length)]
        self.weights = np.ones(length)
        self.transform = torch.nn.Sequential(*(torch.nn.Identity() for _ in range(6)))

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[float, int]:
        time.sleep(0.0001)
        return self.transform(self.weights[index]), self.files[index][1]


def seconds_in_next(batches: Iterator[object]) -> float:
    waits = []
    for _ in range(BATCHES):
        began = time.perf_counter()
        next(batches)
        waits.append(time.perf_counter() - began)
        time.sleep(STEP)
    return statistics.median(waits)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "This DataLoader will create")
    for length in (100_000, 10_000_000):
        data = Table(length)
        watched = iter(autotune.adaptive(DataLoader(data, 32, shuffle=True)))
        for _ in itertools.islice(watched, 2 * BATCHES):
            time.sleep(STEP)
        workers = len(watched._workers)
        plain = iter(DataLoader(data, 32, shuffle=True, num_workers=workers))
        added = statistics.median(
            seconds_in_next(watched) - seconds_in_next(plain) for _ in range(ROUNDS)
        )
        print(f"{length:,} rows, {workers} workers: {added * 1e6:.0f} us, {added / STEP:.1%}")
        del watched, plain
