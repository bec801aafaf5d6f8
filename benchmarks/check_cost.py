"""What it costs to check all that reads use, at a usual size and at ten times that.

python benchmarks/check_cost.py
"""

from __future__ import annotations

import random
import statistics
import time
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas
from torch.utils.data import DataLoader, Dataset

from autotune.state.snapshot import Snapshot
from autotune.state.trace import Inputs, Tracer
from autotune.state.walk import ReadWalk

BATCH = 32


class Indexed(Dataset):
    def __init__(self, rows: Any) -> None:
        self.rows = rows

    def __getitem__(self, index: int) -> object:
        return self.rows[index]


class Frame(Indexed):
    def __getitem__(self, index: int) -> object:
        return self.rows.iloc[index]


SHAPES: dict[str, tuple[int, Callable[[int], Dataset]]] = {
    "file list": (1_300_000, lambda n: Indexed([(f"{i}.jpg", i % 1000) for i in range(n)])),
    "image array": (50_000, lambda n: Indexed(np.ones((n, 32, 32, 3), np.uint8))),
    "annotations": (100_000, lambda n: Indexed({i: {"boxes": [[i, 2, 3]]} for i in range(n)})),
    "data frame": (100_000, lambda n: Frame(pandas.DataFrame({"a": range(n), "b": "x.jpg"}))),
}


def milliseconds(call: Callable[[], object]) -> float:
    return 1e3 * statistics.median(timeit.repeat(call, timer=time.thread_time, number=1, repeat=21))


def costs(dataset: Dataset, rows: int) -> tuple[float, float]:
    """Of the look as an epoch begins, and of the check of one batch and its rows."""
    loader = DataLoader(dataset)
    snapshot = Snapshot(ReadWalk(loader))
    tracer = Tracer(snapshot.walk, static_data=False)
    with tracer.opened(), tracer.tracing(inputs := Inputs()):
        for index in random.sample(range(rows), BATCH):
            dataset[index]
    manifest = tracer.manifest_of(inputs)
    return (
        milliseconds(lambda: Snapshot(ReadWalk(loader))),
        milliseconds(lambda: (snapshot.changes(), tracer.changed_table(manifest))),
    )


if __name__ == "__main__":
    for name, (usual, make) in SHAPES.items():
        for rows in (usual, 10 * usual):
            epoch, batch = costs(make(rows), rows)
            print(f"{name:12} {rows:11,} rows: {epoch:6.2f} ms an epoch, {batch:5.2f} ms a batch")
