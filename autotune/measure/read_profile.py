"""Where the time of a read goes: the dataset, each transform, and the collate_fn.

Runs in a child, and changes that child's copy of the dataset.
"""

import itertools
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import perf_counter, process_time, thread_time
from typing import Any

import threadpoolctl
from torch import nn
from torch.utils.data import DataLoader

from autotune.loaders import rng
from autotune.loaders.batches import Digest, digest, size_of
from autotune.loaders.describe import name_of, transforms_of
from autotune.measure.read_log import run_queue_clock
from autotune.process.failures import failure_of, needs_caller
from autotune.schema.records import Part

NOTABLE_THREADS = 0.2  # cores


@dataclass
class ReadProfile:
    parts: tuple[Part, ...] = ()  # seconds a sample
    deterministic: tuple[str, ...] = ()  # the leading transforms that use no randomness
    extra_threads: float = 0.0  # CPU time on other threads, for each second on the reading one
    thread_setting: str = ""  # the variables that would end those threads


class _Clocked(nn.Module):
    """A transform with a clock around it. A module, so that nn.Sequential accepts it."""

    def __init__(self, transform: object, record: Callable[[str, float, bool], None]) -> None:
        super().__init__()
        vars(self).update(transform=transform, record=record, watch_randomness=True)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["transform"], name)

    def __call__(self, *args: object, **kwargs: object) -> object:
        before = _randomness(self.transform) if self.watch_randomness else None
        began = perf_counter()
        result = vars(self)["transform"](*args, **kwargs)
        seconds = perf_counter() - began
        drew = before is not None and before != _randomness(self.transform)
        vars(self)["watch_randomness"] = False
        vars(self)["record"](name_of(self.transform), seconds, drew)
        return result


def _randomness(transform: object) -> list[Digest]:
    owned = rng.owned_generators(transform, depth=3)
    states = map(rng.state_of, [*rng.global_generators(), *owned])
    return [digest(state) for state in states]


def profile_reads(
    loader: DataLoader, samples: Iterator[object], phase: float
) -> ReadProfile | None:
    """Reads for `phase` seconds. None where the transforms cannot be timed one by one."""
    found = ReadProfile()
    spent: dict[str, float] = defaultdict(float)
    random: dict[str, bool] = {}

    def record(name: str, seconds: float, drew: bool) -> None:
        spent[name] += seconds
        random[name] = random.get(name, False) or drew

    slots = list(transforms_of(loader.dataset))
    for transform, put in slots:
        put(_Clocked(transform, record))
    held: list[Any] = []
    count, queued = 0, run_queue_clock()
    try:
        next(samples)  # the pass that looks for randomness is slower
        spent.clear()
        began, own_cpu, all_cpu = perf_counter(), thread_time(), process_time()
        without_core = -queued()
        for count, sample in enumerate(samples, 1):
            if count <= (loader.batch_size or 1):
                held.append(sample)
            if perf_counter() - began > phase:
                break
    except Exception:  # a pipeline may insist on the types of its stages
        count = 0
    finally:
        for transform, put in slots:
            put(transform)
    if not count:
        return None
    total, own_cpu = perf_counter() - began, thread_time() - own_cpu
    # Waiting for a core is no part of the cost.
    running = max(0.01, 1 - (without_core + queued()) / total)
    found.extra_threads = (process_time() - all_cpu - own_cpu) / (total * running)
    found.thread_setting = _thread_setting() if found.extra_threads > NOTABLE_THREADS else ""
    found.deterministic = tuple(itertools.takewhile(lambda name: not random[name], random))
    ready_made = size_of(held[0]).samples if loader.batch_sampler is None else 1
    reads = count * ready_made / running
    parts = [Part("reading", "read", max(0.0, total - sum(spent.values())) / reads)]
    parts += [Part(name, "transform", seconds / reads) for name, seconds in spent.items()]
    try:
        seconds = _collate_seconds(loader, held, phase)
        parts.append(Part("collate", "collate", seconds / len(held) / ready_made))
    except Exception as error:  # it may need a full batch
        if needs_caller(failure_of(error)):
            raise
    found.parts = tuple(parts)
    return found


def _collate_seconds(loader: DataLoader, held: list[Any], phase: float) -> float:
    """The quickest of a few calls: the first ones pay for fresh memory."""
    times: list[float] = []
    in_hand: deque[object] = deque(maxlen=1)  # as in a loop, which changes how memory is reused
    while len(times) < 12 and (sum(times) < phase or (len(times) < 6 and sum(times) < 5 * phase)):
        data = held[0] if loader.batch_sampler is None else [s for one in held for s in one]
        began = perf_counter()
        in_hand.append(loader.collate_fn(data))
        times.append(perf_counter() - began)
    return min(times)


def _thread_setting() -> str:
    variables = {"openblas": "OPENBLAS_NUM_THREADS=1", "mkl": "MKL_NUM_THREADS=1"}
    pools = [pool for pool in threadpoolctl.threadpool_info() if pool["num_threads"] > 1]
    settings = {variables.get(pool["internal_api"], "OMP_NUM_THREADS=1") for pool in pools}
    if "cv2" in sys.modules:
        settings.add("OPENCV_FOR_THREADS_NUM=1")
    return " and ".join(sorted(settings))
