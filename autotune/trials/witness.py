"""Reading the data through real workers, to see what they make of it. Runs in a child."""

from __future__ import annotations

import hashlib
import itertools
import multiprocessing.synchronize
import os
import pickle
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from time import perf_counter, process_time
from typing import Any, NamedTuple

import psutil
import torch
from torch.utils.data import DataLoader, default_collate, default_convert, get_worker_info
from torch.utils.data._utils import worker as worker_module

from autotune.loaders import rng
from autotune.loaders.batches import digest
from autotune.loaders.reach import reachable
from autotune.records import Workload
from autotune.trials.child import Link
from autotune.trials.isolation import keep_alive, keep_temporaries_in, read_positions
from autotune.trials.memory import TreeMemory

Digest = dict[str, bytes]
SEED = 7
WATCHED_BATCHES = 3  # of a stream
MAX_SAMPLES = 200_000


class Draw(NamedTuple):
    """A generator's state around one read."""

    kind: str
    before: bytes
    after: bytes


@dataclass
class Testimony:
    """What one worker read."""

    digests: list[Digest] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)  # per batch
    draws: list[list[Draw]] = field(default_factory=list)  # per batch, for each watched generator
    asked_worker_count: bool = False
    start_cpu: float = 0.0  # seconds, until it could read


@dataclass
class Hearing:
    workers: dict[int, Testimony]
    ended: bool  # the whole epoch was read
    moved_a_file: bool  # workers moved the position of a file that they inherited
    worker_bytes: int
    seconds: float

    @property
    def digests(self) -> list[Digest]:
        return [d for testimony in self.workers.values() for d in testimony.digests]

    def added_to(self, workload: Workload) -> Workload:
        """With what one worker costs."""
        cpu = min((testimony.start_cpu for testimony in self.workers.values()), default=0.0)
        return replace(workload, worker_bytes=self.worker_bytes, worker_start_cpu=cpu)


class _Witness:
    """Stands in for `worker_init_fn` and `collate_fn`, and sends hashes in place of batches."""

    def __init__(self, loader: DataLoader, stream: bool, seed: int, scratch: Path) -> None:
        self.user_init, self.batched = loader.worker_init_fn, loader.batch_sampler is not None
        self.user_collate = loader.collate_fn
        self.stream, self.seed, self.scratch = stream, seed, scratch
        self.asked_worker_count = False
        self.owned: list[Any] = []
        self.watched: list[tuple[Any, str]] = []  # generators, and what to call them
        self.states: list[bytes] = []
        self.reads, self.since, self.start_cpu = 0, perf_counter(), 0.0

    def start(self, worker: int) -> None:
        keep_temporaries_in(self.scratch)
        info: Any = get_worker_info()
        if self.stream:
            worker_module._worker_info = _spy_on(info, self)
        if self.user_init:
            self.user_init(worker)
        self.start_cpu = process_time()
        if self.stream:
            rng.seed_globals(self.seed)  # equal seeds: augmentation cannot hide a duplicate
        self.owned = rng.owned_generators(info.dataset, self.user_collate)
        self.watched = [(g, f"a {type(g).__name__} of its own") for g in self.owned]
        if self.user_init and not self.stream:
            seeded = "a global generator that worker_init_fn seeds"
            self.watched += [(generator, seeded) for generator in rng.global_generators()]
        self.states, self.since = self._hashes(), perf_counter()

    def _hashes(self) -> list[bytes]:
        return [_hash(generator) for generator, _ in self.watched]

    def collate(self, samples: Any) -> tuple[int, Testimony]:
        seconds, self.reads = perf_counter() - self.since, self.reads + 1
        testimony = Testimony([], [seconds], [], self.asked_worker_count, self.start_cpu)
        if self.stream:
            testimony.digests = list(map(digest, samples if self.batched else [samples]))
        if not self.stream or self.reads <= WATCHED_BATCHES:
            collated = digest_collated(samples, self.user_collate)
            testimony.digests = testimony.digests if self.stream else [collated]
            pairs = zip(self.watched, self.states, strict=True)
            testimony.draws = [[Draw(kind, state, _hash(g)) for (g, kind), state in pairs]]
            if not self.stream:
                rng.seed_globals(self.seed, self.owned)
            self.states = self._hashes()
        info = get_worker_info()
        self.since = perf_counter()
        return info.id if info else 0, testimony


def digest_collated(samples: Any, collate: Callable[[Any], Any]) -> Digest:
    """Of the samples, and of what the user's collate_fn makes of them: it runs in workers too."""
    parts = digest(samples)
    if collate not in (default_collate, default_convert):
        with suppress(Exception):  # it may need a full batch
            parts |= {f"collated{path}": part for path, part in digest(collate(samples)).items()}
    return parts


def _spy_on(info: Any, witness: _Witness) -> Any:
    class Spy(type(info)):  # type: ignore[misc]
        def __getattribute__(self, name: str) -> Any:
            witness.asked_worker_count |= name == "num_workers"
            return super().__getattribute__(name)

    return Spy(id=info.id, num_workers=info.num_workers, seed=info.seed, dataset=info.dataset)


def _hash(generator: Any) -> bytes:
    state = rng.state_of(generator)
    data = state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(state)
    return hashlib.sha1(data, usedforsecurity=False).digest()


def read_samples(link: Link, loader: DataLoader, workers: int, requests: list[Any]) -> Hearing:
    """Request `i` goes to worker `i % workers`. Each one's first read has its usual seed."""
    witness = _Witness(loader, False, SEED, link.scratch)
    feed = {"batch_sampler": requests} if witness.batched else {"sampler": requests}
    return _hear(
        link, loader, witness, workers, {**feed, "batch_size": 1 if witness.batched else None}
    )


def read_stream(link: Link, loader: DataLoader, workers: int, seed: int, seconds: float) -> Hearing:
    """For that long once every worker has been heard, or to the end."""
    witness = _Witness(loader, True, seed, link.scratch)
    rng.seed_globals(seed)
    arguments = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    return _hear(link, loader, witness, workers, arguments, seconds)


def _hear(
    link: Link,
    loader: DataLoader,
    witness: _Witness,
    workers: int,
    arguments: dict[str, Any],
    seconds: float = float("inf"),
) -> Hearing:
    torch.set_num_threads(1)  # as in a worker, so that sums round alike
    memory, positions = TreeMemory(psutil.Process().pid), read_positions()
    sizes = {file: os.fstat(file).st_size for file in positions}
    link.send("memory", memory.baseline)
    batches: Iterable[Any] = DataLoader(
        loader.dataset,
        num_workers=workers,
        persistent_workers=workers > 0,  # to be measured afterwards
        prefetch_factor=16 if workers else None,  # so that no read waits for its request
        multiprocessing_context=loader.multiprocessing_context if workers else None,
        worker_init_fn=witness.start,
        collate_fn=witness.collate,
        **arguments,
    )
    keep_alive(batches)
    heard: dict[int, Testimony] = {}
    began, samples, ended = perf_counter(), 0, False
    for count, (worker, new) in zip(itertools.count(1), batches):
        link.expect("batch")
        testimony = heard.setdefault(worker, Testimony(start_cpu=new.start_cpu))
        testimony.draws += new.draws
        testimony.digests += new.digests
        testimony.seconds += new.seconds
        testimony.asked_worker_count = new.asked_worker_count
        samples += len(new.digests)
        began = perf_counter() if count <= max(1, workers) else began
        if count > workers and (perf_counter() - began > seconds or samples > MAX_SAMPLES):
            break
    else:
        ended = True
    moved = workers > 0 and any(
        # A file that grew is a log, which workers may share.
        position != positions.get(file, position) and os.fstat(file).st_size == sizes[file]
        for file, position in read_positions().items()
    )
    locked = any(
        isinstance(v, multiprocessing.synchronize.SemLock) for v in reachable(loader.dataset)
    )
    per_worker = memory.read()[1] // max(1, workers)
    return Hearing(heard, ended, moved and not locked, per_worker, perf_counter() - began)
