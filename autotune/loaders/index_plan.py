"""The indices that trials read: drawn from the user's sampler once, then handed out in turn.

So no trial pays for the sampler or changes it, and none reads what an earlier one has cached.
"""

from __future__ import annotations

import copy
import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from autotune.loaders.describe import length_of
from autotune.loaders.torch_internals import index_sampler

Entry = Any  # what the user's sampler yields: a list of indices, or a single one
MAX_INDICES = 100_000  # more than all trials together read
MAX_SECONDS = 0.3  # spent on a slow sampler


@dataclass(frozen=True)
class IndexPlan:
    entries: list[Entry]
    batched: bool
    batch_size: int | None
    batches: int | None  # in an epoch
    samples: float | None  # in an epoch; None where only the data can tell
    first_seconds: float
    seconds_per_entry: float

    @classmethod
    def of(cls, loader: DataLoader, entries: list[Entry]) -> IndexPlan:
        """From entries that were drawn already."""
        batches, batched = length_of(index_sampler(loader)), loader.batch_sampler is not None
        return cls(entries, batched, loader.batch_size, batches, epoch_samples(loader), 0.0, 0.0)

    def indices(self, start: int = 0) -> Iterator[Entry]:
        """Single indices from entry `start` on, without end."""
        entries = self.entries_from(start)
        return itertools.chain.from_iterable(entries) if self.batched else entries

    def entries_from(self, start: int) -> Iterator[Entry]:
        return (self.entries[i % len(self.entries)] for i in itertools.count(start))

    @property
    def indices_per_entry(self) -> float:
        return sum(map(len, self.entries)) / len(self.entries) if self.batched else 1


def epoch_samples(loader: DataLoader) -> int | None:
    """Where the sampler's length tells."""
    sampler = loader.batch_sampler
    size = getattr(sampler, "batch_size", None)
    batches = length_of(sampler) if sampler is not None else None
    if not (isinstance(size, int) and batches):
        return None
    return min(batches * size, length_of(getattr(sampler, "sampler", None)) or batches * size)


def draw_plan(loader: DataLoader) -> IndexPlan:
    """Advances the sampler and the global RNG: for a child process."""
    sampler, batched = index_sampler(loader), loader.batch_sampler is not None
    batches = length_of(sampler) or length_of(loader)
    entries: list[Entry] = []
    count, started = 0, time.perf_counter()
    first = last = started
    for entry in sampler:
        entries.append(list(entry) if batched else entry)
        count += len(entries[-1]) if batched else 1
        last = time.perf_counter()
        first = last if len(entries) == 1 else first
        if count >= MAX_INDICES or last - first > MAX_SECONDS:
            break
    else:
        batches = len(entries)
    samples: float | None = None
    if batched and batches:
        exact = epoch_samples(loader) if loader.batch_size else None
        samples = exact or count * batches / len(entries)
    each = (last - first) / max(1, len(entries) - 1)
    return IndexPlan(entries, batched, loader.batch_size, batches, samples, first - started, each)


def draw_plan_from_copy(loader: DataLoader) -> IndexPlan:
    """Where no child can do it."""
    twin, shared = copy.copy(loader), {id(loader.dataset): loader.dataset}
    for name in ("sampler", "batch_sampler"):
        vars(twin)[name] = copy.deepcopy(vars(loader)[name], shared)
    return draw_plan(twin)


class PlanSampler:
    """Stands in for a loader's sampler: an epoch of the usual length, from a place in the plan."""

    def __init__(self, plan: IndexPlan, start: int, size: int | None, batches: int | None) -> None:
        self.plan, self.start, self.size, self.batches = plan, start, size, batches
        self.original: object = None
        self.requested, self.has_ended = 0, False

    def install(self, loader: DataLoader) -> None:
        name = "batch_sampler" if self.plan.batched else "sampler"
        self.original = copy.copy(vars(loader)[name])
        vars(loader)[name] = self

    def __getattr__(self, name: str) -> object:
        """Subclasses of DataLoader look into their samplers."""
        if name.startswith("__") or name == "original":
            raise AttributeError(name)
        return getattr(self.original, name)

    def __bool__(self) -> bool:
        return True  # also where it has no length

    def __len__(self) -> int:
        if self.batches is None:
            raise TypeError("this sampler has no length")
        return self.batches

    def __iter__(self) -> Iterator[Entry]:
        plan, scale = self.plan, self._scale
        entries = plan.entries_from(self.start)
        if scale != 1:
            indices = plan.indices(self.start)
            if plan.samples:
                indices = itertools.islice(indices, int(plan.samples))
            entries = iter(lambda: list(itertools.islice(indices, self.size)), [])
        for entry in itertools.islice(entries, self.batches):
            if self.has_ended:
                return
            ready = time.perf_counter() + plan.seconds_per_entry * scale
            while time.perf_counter() < ready:  # a slow sampler holds up the job too
                pass
            self.requested += 1
            yield entry

    @property
    def _scale(self) -> float:
        return self.size / self.plan.batch_size if self.size and self.plan.batch_size else 1

    @property
    def entries_used(self) -> int:
        return int(self.requested * self._scale) + 1
