"""Reading samples one by one, apart from the timed trials: what they cost and what they are.

Runs in a child, and changes that child's copy of the dataset.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing import sharedctypes
from statistics import median
from time import perf_counter, process_time, thread_time
from typing import Any

import threadpoolctl
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from autotune.loaders import rng
from autotune.loaders.batches import digest, size_of
from autotune.loaders.describe import name_of, transforms_of
from autotune.loaders.hooks import epoch_hook, other_change
from autotune.loaders.plan import Plan
from autotune.loaders.reach import reachable
from autotune.records import Growth, Part
from autotune.trials.child import Link
from autotune.trials.failures import EmptyLoader, failure_of, needs_caller
from autotune.trials.growth import measure_growth
from autotune.trials.stopwatch import run_queue_clock
from autotune.trials.witness import SEED, Digest, digest_collated

COMPARED_SAMPLES = 12


@dataclass
class Survey:
    first_seconds: float = 0.0  # the very first read
    cold_seconds: float = 0.0  # a sample's first read
    warm_seconds: float | None = None  # its second
    stays_warm: bool = False  # after reading others too, and no cache shows a bound
    digests: list[Digest] = field(default_factory=list)  # of the plan's first samples
    steady_parts: set[str] = field(default_factory=set)  # those that a second read reproduces
    epoch_hook: str | None = None  # set_epoch, or another way in which the loop changes the data
    epoch_hook_matters: bool = False  # it changes samples, in memory that workers do not share
    extra_threads: float = 0.0  # CPU time on other threads, for each second on the reading one
    thread_setting: str = ""
    parts: tuple[Part, ...] = ()  # seconds a sample
    deterministic: tuple[str, ...] = ()  # the leading transforms that use no randomness
    growth: Growth = field(default_factory=Growth)
    indices_read: int = 0


def survey(
    link: Link, loader: DataLoader, plan: Plan | None, slow: float, phase: float = 0.08
) -> Survey:
    """Each phase lasts about `phase` seconds. Most are left out where a sample takes `slow`."""
    torch.set_num_threads(1)
    reader, found = _Reader(link, loader, plan), Survey()
    digests, seconds = reader.seeded(COMPARED_SAMPLES, slow, phase)
    if not digests:
        raise EmptyLoader
    found.digests, found.indices_read = digests, len(digests)
    found.first_seconds, found.cold_seconds = seconds[0], median(seconds[1:] or seconds)
    hook = epoch_hook(loader)
    found.epoch_hook = hook.__qualname__ if hook else other_change(loader)
    if found.cold_seconds > slow:
        return found

    again, seconds = reader.seeded(len(digests))
    found.warm_seconds = median(seconds[1:] or seconds or [found.cold_seconds])
    pairs = list(zip(digests, again, strict=False))
    found.steady_parts = {p for p in digests[0] if all(a.get(p) == b.get(p) for a, b in pairs)}

    samples = reader.from_start(skip=len(digests) if plan else 0)
    _profile(found, loader, samples, phase)
    if plan and found.cold_seconds < 0.25:
        found.growth = measure_growth(loader, plan, samples, phase / 2)
    found.indices_read = reader.furthest
    if plan and found.warm_seconds < found.cold_seconds / 2 and not _bounds_a_cache(loader, plan):
        found.stays_warm = median(reader.seeded(len(digests))[1]) < found.cold_seconds / 2
    # Only a setter is called: another hook may rotate files.
    is_setter = hook and hook.__name__.startswith("set")
    if is_setter and loader.persistent_workers and not _holds_shared_memory(hook.__self__):
        with suppress(Exception):
            hook(*[3][: len(inspect.signature(hook).parameters)])
            later, _ = reader.seeded(len(digests))
            changed = (
                a.get(p) != b.get(p)
                for a, b in zip(digests, later, strict=False)
                for p in found.steady_parts
            )
            found.epoch_hook_matters = any(changed)
    return found


class _Reader:
    def __init__(self, link: Link, loader: DataLoader, plan: Plan | None) -> None:
        self.link, self.loader, self.plan = link, loader, plan
        self.furthest = 0

    def from_start(self, skip: int = 0) -> Iterator[Any]:
        """What the collate_fn would get for batches of one."""
        dataset, batched = self.loader.dataset, self.loader.batch_sampler is not None
        if self.plan is None:
            assert isinstance(dataset, IterableDataset)
            items: Iterator[Any] = ([sample] if batched else sample for sample in dataset)
        else:
            fetcher = _MapDatasetFetcher(dataset, batched, lambda data: data, False)
            indices = itertools.islice(self.plan.indices(), skip, None)
            items = (fetcher.fetch([index] if batched else index) for index in indices)
        for count, item in enumerate(items, skip + 1):
            self.furthest = max(self.furthest, count)
            self.link.expect("batch")
            yield item

    def seeded(
        self, count: int, slow: float = math.inf, phase: float = math.inf
    ) -> tuple[list[Digest], list[float]]:
        """The first samples, each read under the same seed, and how long each took."""
        digests: list[Digest] = []
        seconds: list[float] = []
        collate = self.loader.collate_fn
        owned = rng.owned_generators(self.loader.dataset, collate)
        rng.seed_globals(SEED, owned)
        began = perf_counter()
        for sample in itertools.islice(self.from_start(), count):
            seconds.append(perf_counter() - began)
            digests.append(digest_collated(sample, collate))
            spent = sum(seconds[1:])
            if spent > slow or (len(digests) >= 4 and spent > phase):
                break
            rng.seed_globals(SEED, owned)
            began = perf_counter()
        return digests, seconds


class _Clocked(nn.Module):
    """A transform with a clock around it. A module, so that nn.Sequential accepts it."""

    def __init__(self, transform: Any, record: Callable[[str, float, bool], None]) -> None:
        super().__init__()
        vars(self).update(transform=transform, record=record, watch_randomness=True)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["transform"], name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        before = _randomness(self.transform) if self.watch_randomness else None
        began = perf_counter()
        result = self.transform(*args, **kwargs)
        seconds = perf_counter() - began
        drew = before is not None and before != _randomness(self.transform)
        vars(self)["watch_randomness"] = False
        self.record(name_of(self.transform), seconds, drew)
        return result


def _randomness(transform: Any) -> list[Digest]:
    owned = rng.owned_generators(transform, depth=3)
    states = map(rng.state_of, [*rng.global_generators(), *owned])
    return [digest(state) for state in states]


def _profile(found: Survey, loader: DataLoader, samples: Iterator[Any], phase: float) -> None:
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
        found.parts = (Part("reading", "read", found.cold_seconds),)
        return
    total, own_cpu = perf_counter() - began, thread_time() - own_cpu
    # Waiting for a core is no part of the cost.
    running = max(0.01, 1 - (without_core + queued()) / total)
    found.extra_threads = (process_time() - all_cpu - own_cpu) / (total * running)
    found.thread_setting = _thread_setting() if found.extra_threads > 0.2 else ""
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


def _collate_seconds(loader: DataLoader, held: list[Any], phase: float) -> float:
    """The quickest of a few calls: the first ones pay for fresh memory."""
    times: list[float] = []
    in_hand: deque[Any] = deque(maxlen=1)  # as in a loop, which changes how memory is reused
    while len(times) < 12 and (sum(times) < phase or (len(times) < 6 and sum(times) < 5 * phase)):
        data = held[0] if loader.batch_sampler is None else [s for one in held for s in one]
        began = perf_counter()
        in_hand.append(loader.collate_fn(data))
        times.append(perf_counter() - began)
    return min(times)


def _bounds_a_cache(loader: DataLoader, plan: Plan) -> bool:
    """Whether the dataset has an `lru_cache` with room for less than an epoch."""
    caches = (v for v in reachable(loader.dataset) if type(v) is functools._lru_cache_wrapper)
    return any((cache.cache_info().maxsize or math.inf) < (plan.samples or 0) for cache in caches)


def _thread_setting() -> str:
    variables = {"openblas": "OPENBLAS_NUM_THREADS=1", "mkl": "MKL_NUM_THREADS=1"}
    pools = [pool for pool in threadpoolctl.threadpool_info() if pool["num_threads"] > 1]
    settings = {variables.get(pool["internal_api"], "OMP_NUM_THREADS=1") for pool in pools}
    if "cv2" in sys.modules:
        settings.add("OPENCV_FOR_THREADS_NUM=1")
    return " and ".join(sorted(settings))


def _holds_shared_memory(holder: Any) -> bool:
    """Then workers see its changes, and so would the caller."""
    for value in reachable(holder, depth=3):
        if isinstance(value, torch.Tensor) and value.is_shared():
            return True
        if isinstance(value, sharedctypes.SynchronizedBase) or "multiprocessing" in str(
            type(value)
        ):
            return True
    return False
