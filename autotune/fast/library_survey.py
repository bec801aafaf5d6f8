"""What `call_cache` and `fast_transforms` would gain, by a few reads. For a child.

Both are right for any dataset, so only their worth is in question.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from time import perf_counter, process_time
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset, default_collate

from autotune.fast.calls import pillow
from autotune.fast.calls.store_files import private_store
from autotune.fast.library_stage import LibraryStage
from autotune.loaders import torch_internals
from autotune.loaders.batches import size_of
from autotune.platform.procfs import run_queue_clock
from autotune.platform.signal_errors import suppress
from autotune.schema.records import Shortcuts
from autotune.schema.units import GIB

MOST_SAMPLES, PASS_SECONDS = 12, 0.02
HIT_SECONDS, COPY_SECONDS = 2e-5, 1e-10  # for each call, and each byte
COLLATED = 4  # samples, with which a collate_fn is tried
NOTABLE = 0.1  # of a read, that a stage must take to be named


class LibraryCosts(NamedTuple):
    found: Shortcuts  # as if the call cache were the one to use
    output_bytes: int  # of a sample
    collate_cpu: float = 0.0  # that each of those times includes


def samples_of(loader: DataLoader) -> Iterator[object]:
    if isinstance(loader.dataset, IterableDataset):
        return iter(loader.dataset)
    is_batched = loader.batch_sampler is not None
    read = torch_internals.uncollated_reader(loader.dataset, is_batched)
    entries = iter(torch_internals.index_sampler(loader))
    return map(read, ([index] for entry in entries for index in entry) if is_batched else entries)


def _small_batches(loader: DataLoader) -> Iterator[list[object]]:
    samples: Any = samples_of(loader)
    if not isinstance(loader.dataset, IterableDataset):  # each comes in a list
        samples = itertools.chain.from_iterable(samples)
    return iter(lambda: list(itertools.islice(samples, COLLATED)), [])


def measure(loader: DataLoader, knobs: frozenset[str], on_read: Callable[[], None]) -> LibraryCosts:
    costs = _measure(loader, samples_of(loader), knobs, on_read)
    if loader.batch_sampler is None or loader.collate_fn is default_collate:
        return costs
    with suppress(Exception):  # it may need a whole batch
        if _collating_could_gain(loader, knobs):
            collated = map(loader.collate_fn, _small_batches(loader))
            whole = _measure(loader, collated, knobs, on_read, COLLATED)
            more = max(0.0, whole.found.kernel_cpu - costs.found.kernel_cpu)
            return whole._replace(collate_cpu=more)
    return costs


def _collating_could_gain(loader: DataLoader, knobs: frozenset[str]) -> bool:
    """It may decode or transform, as where that depends on the batch."""
    store = private_store(GIB) if "call_cache" in knobs else None
    stage = LibraryStage(store, "fast_transforms" in knobs)
    if stage.pipelines:
        stage.pipelines.seconds = Counter()
    samples = next(_small_batches(loader))
    with stage.opened(loader):
        loader.collate_fn(samples)
    return bool(
        (stage.answers and stage.answers.stored) or (stage.pipelines and stage.pipelines.known)
    )


def _measure(
    loader: DataLoader,
    samples: Iterator[object],
    knobs: frozenset[str],
    on_read: Callable[[], None],
    size: int = 1,
) -> LibraryCosts:
    """Each of `samples` holds `size` of them. Each way of reading gets its own."""
    sizes, queued = list[int](), run_queue_clock()

    def cost(stage: LibraryStage, most: int = MOST_SAMPLES) -> tuple[float, float, int]:
        """Of a sample, the CPU time and the time blocked; and how many were read."""
        sample, count = None, 0
        with stage.opened(loader):
            began, cpu, without_core = perf_counter(), process_time(), queued()
            for count, sample in enumerate(itertools.islice(samples, most), 1):  # noqa: B007
                if count >= 2 and perf_counter() - began > PASS_SECONDS:
                    break
            cpu, seconds = process_time() - cpu, perf_counter() - began - (queued() - without_core)
        count = size * max(1, count)
        sizes.append(size_of(sample).bytes // size)
        on_read()
        return cpu / count, max(0.0, seconds - cpu) / count, count

    kernels = LibraryStage(None, "fast_transforms" in knobs)
    if pipelines := kernels.pipelines:
        pipelines.seconds = Counter()
    cost(kernels, 3)  # first reads import, and kernels are proven
    cpu, blocked, _ = cost(LibraryStage(None, False))
    found = Shortcuts(cpu, blocked, kernel_cpu=cpu)
    if pipelines and pipelines.known:
        others = pipelines.seconds = Counter()
        kernel_cpu, _, count = cost(kernels)
        slowest = [
            name for name, seconds in others.most_common(1) if seconds > NOTABLE * cpu * count
        ]
        found = replace(
            found,
            kernels=tuple(pipelines.known),
            slowest_stage="".join(slowest),
            kernel_cpu=min(cpu, kernel_cpu),
        )
    if "call_cache" in knobs:
        stage = LibraryStage(private_store(GIB), False)
        answers, stage.pipelines = stage.answers, pipelines
        assert answers
        if pipelines:
            pipelines.resize_is_cached = partial(pillow.is_worth_keeping, answers)
        fill_cpu, _, count = cost(stage)
        stored, counts = sum(answers.stored.values()) // count, answers.store.header().counts
        # As a share, which a change in the machine's pace between two passes leaves alone.
        reading = max(1e-9, fill_cpu * count - answers.storing_seconds)
        left = found.kernel_cpu * max(0.0, 1 - answers.saved_seconds / reading)
        if counts["hits"]:  # samples share calls, so this pass has had a part of the gain
            left = min(left, max(0.0, reading - answers.saved_seconds) / count)
        copying = HIT_SECONDS * counts["entries"] / count + COPY_SECONDS * stored
        found = replace(
            found,
            calls=tuple(answers.stored),
            hit_cpu=left + copying,
            fill_cpu=fill_cpu,
            sample_bytes=stored,
            source_bytes=counts["source_bytes"] // count,
        )
    return LibraryCosts(found, max(sizes))
