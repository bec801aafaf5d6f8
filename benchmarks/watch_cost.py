"""What the watch of `adaptive` adds to each batch of a settled loop with a 5 ms step.

    python benchmarks/watch_cost.py

It times the watch's own checks, and all that `next` does around torch's iterator and the sampler.
"""

import itertools
import statistics
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from unittest import mock

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import autotune
from autotune.engine.order import EpochOrder
from autotune.live.watch import Watch
from autotune.loaders.torch_internals import WatchedIterator

STEP, BATCHES = 0.005, 1000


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


def timing(owner: type, method: str, seconds: list[float]) -> AbstractContextManager[object]:
    plain = getattr(owner, method)

    def timed(*arguments: object) -> object:
        began = time.perf_counter()
        outcome = plain(*arguments)
        seconds.append(time.perf_counter() - began)
        return outcome

    return mock.patch.object(owner, method, timed)


def added_seconds(batches: Iterator[object]) -> list[tuple[float, float]]:
    """By the watch and in all, for each batch that came from a worker."""
    watch, stock, added = [], [], []
    with (
        timing(Watch, "check_loop", watch),
        timing(Watch, "check_delivery", watch),
        timing(WatchedIterator, "__next__", stock),
        timing(EpochOrder, "ask", stock),
    ):
        for _ in range(BATCHES):
            began, batch = time.perf_counter(), next(batches)
            whole = time.perf_counter() - began
            added += [(sum(watch), whole - sum(stock))] if len(stock) == 2 else []
            del watch[:], stock[:], batch
            time.sleep(STEP)
    return added


if __name__ == "__main__":
    for length in (100_000, 10_000_000):
        loader = autotune.adaptive(DataLoader(Table(length), 32, shuffle=True))
        batches = iter(loader)
        for _ in itertools.islice(batches, BATCHES // 2):
            time.sleep(STEP)
        watch, whole = map(statistics.median, zip(*added_seconds(batches), strict=True))
        print(
            f"{length:,} rows: the watch takes {watch * 1e6:.0f} us a batch ({watch / STEP:.1%} of"
            f" the step), and `adaptive` in all {whole * 1e6:.0f} us ({whole / STEP:.1%})"
        )
        del batches, loader
