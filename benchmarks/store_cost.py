"""What each store itself costs for each entry, as the dataset grows tenfold.

python benchmarks/store_cost.py
"""

from __future__ import annotations

import random
import time

import numpy as np
import torch

from autotune.fast import codec
from autotune.fast.calls.store_files import private_store
from autotune.fast.store import Field, SampleStore

BATCH = 32


def microseconds(count: int, values: int) -> tuple[float, float, float]:
    """For a write and for a hit, both in random order; and the index's bytes for each sample."""
    store, sample = SampleStore.open("bench", count, 2**34), (torch.rand(values), 3)
    index_bytes, order = store.header[Field.END] / count, random.sample(range(count), count)
    began = time.perf_counter()
    for first in range(0, count, BATCH):
        store.put([(i, 0, [b"".join(codec.encode(sample))]) for i in order[first : first + BATCH]])
    written = time.perf_counter()
    for index in range(count):
        codec.decode(store.get(index, 0))
    return (
        1e6 * (written - began) / count,
        1e6 * (time.perf_counter() - written) / count,
        index_bytes,
    )


def call_microseconds(count: int, values: int) -> tuple[float, float]:
    """For a write to the call store, and for a hit with its copy."""
    store, array = private_store(2**34), np.ones(values, np.float32)
    keys = [random.getrandbits(128) for _ in range(count)]
    began = time.perf_counter()
    for key in keys:
        store.put(key, array, None, 0)
    random.shuffle(keys)
    written = time.perf_counter()
    for key in keys:
        store.get(key)[0].copy()
    return 1e6 * (written - began) / count, 1e6 * (time.perf_counter() - written) / count


if __name__ == "__main__":
    for values, counts in ((784, (20_000, 200_000)), (150_528, (200, 2000))):
        for count in counts:
            write, hit, index = microseconds(count, values)
            costs = f"write {write:5.1f} us, hit {hit:5.1f} us, index {index:.1f} B"
            costs += "; calls: write {:5.1f} us, hit {:5.1f} us".format(
                *call_microseconds(count, values)
            )
            print(f"{count:7} of {4 * values:6} B: {costs}")
