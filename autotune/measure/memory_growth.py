"""Memory that builds up as a dataset is read, which a short trial would miss. Runs in a child."""

import itertools
import sys
from collections.abc import Iterator
from time import perf_counter

import numpy as np
import psutil
from torch.utils.data import DataLoader

from autotune.loaders.describe import start_method
from autotune.loaders.index_plan import IndexPlan
from autotune.loaders.reachable import reachable
from autotune.process.memory import anonymous_bytes, private_bytes
from autotune.schema.records import Growth
from autotune.schema.units import MIB

PAGE = 4096
_PROBED_ITEMS = 32
LONG_CONTAINER = 10_000  # members
NOTABLE_OBJECTS = 8 * MIB


def measure_growth(
    loader: DataLoader, plan: IndexPlan, samples: Iterator[object], stretch: float
) -> Growth:
    process = psutil.Process()
    objects, item_bytes = python_objects(loader.dataset)
    private, anonymous = private_bytes(process), [anonymous_bytes(process)]
    counts = []
    for _ in range(3):
        counts.append(_read_for(samples, stretch))
        anonymous.append(anonymous_bytes(process))
    slopes = np.diff(anonymous) / counts
    steady = slopes.min() > max(256, slopes.max() / 3) and anonymous[-1] - anonymous[0] > MIB / 4
    kept = float(np.median(slopes)) if steady else 0.0

    # Counting a reference writes to the object, and so copies its page into the forked reader.
    copied = private_bytes(process) - private - (anonymous[-1] - anonymous[0])
    per_page = max(1.0, PAGE / item_bytes / (plan.indices_per_entry if _in_sequence(plan) else 1))
    touched = _in_sequence(plan) or copied > min(sum(counts) * PAGE / 4, objects / 20)
    if objects < NOTABLE_OBJECTS or not touched or start_method(loader) != "fork":
        return Growth(kept_per_sample=kept)
    return Growth(objects, per_page, kept)


def _read_for(samples: Iterator[object], seconds: float) -> int:
    began = perf_counter()
    for count in itertools.count(1):
        next(samples)
        elapsed = perf_counter() - began
        if (count >= 4 and elapsed > seconds) or elapsed > 4 * seconds:
            break
    return count


def _in_sequence(plan: IndexPlan) -> bool:
    first, second, third = itertools.islice(plan.indices(), 3)
    return (
        all(isinstance(i, int) for i in (first, second, third)) and first + 2 == second + 1 == third
    )


def python_objects(dataset: object) -> tuple[int, float]:
    """The bytes of Python objects in the dataset's long containers, and those of a typical one."""
    total, count = 0.0, 0
    for value in reachable(dataset, width=8, depth=5):
        array = issubclass(type(value), np.ndarray) and value.dtype == object and value.ndim > 0
        if (array or type(value) in (list, tuple, dict)) and len(value) >= LONG_CONTAINER:
            items = list(itertools.islice(_items(value), _PROBED_ITEMS))
            members = value.size if array else len(value)
            total += members * _deep_size(items) / len(items)
            count = max(count, members)
    return int(total), total / count if total else PAGE


def _items(container: np.ndarray | list | tuple | dict) -> Iterator[object]:
    if isinstance(container, dict):
        return iter(container.values())
    flat = container.flat if isinstance(container, np.ndarray) else container
    return (flat[i] for i in range(0, len(flat), len(flat) // _PROBED_ITEMS))


def _deep_size(items: list[object]) -> int:
    """An array's buffer is not written to by reading, so only its header counts."""
    values = reachable(*items, opaque=(type,), width=1024, depth=3)
    return sum(
        PAGE if size > PAGE else -(-size // 16) * 16
        for value in values
        if not isinstance(value, type) and not (isinstance(value, int) and -5 <= value <= 256)
        if (size := sys.getsizeof(value))
    )
