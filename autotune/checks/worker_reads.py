"""Reading the data through real workers, to see what they make of it. Runs in a child."""

import multiprocessing.synchronize
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from time import perf_counter, process_time, thread_time
from types import SimpleNamespace
from typing import Any, NamedTuple

import psutil
import torch
from torch.utils.data import DataLoader, default_collate, default_convert, get_worker_info

from autotune.checks.file_writes import stop_before_writes
from autotune.engine.seeding import can_seed_all, generators_of
from autotune.loaders import rng, torch_internals
from autotune.loaders.batches import Digest, digest
from autotune.loaders.describe import start_method
from autotune.loaders.index_plan import Entry
from autotune.loaders.native_rng import NATIVE_GENERATORS
from autotune.loaders.reachable import reachable
from autotune.platform import system
from autotune.process.isolation import keep_alive, keep_temporaries_in
from autotune.process.memory import TreeMemory
from autotune.process.messages import MessageFile
from autotune.process.open_files import OpenFile, open_files, positions_in
from autotune.schema.records import Workload
from autotune.state.file_events import noting_inputs
from autotune.state.snapshot import SharedWrites
from autotune.state.walk import ReadWalk

SEED = 7
WATCHED_BATCHES = 3  # of a stream
MAX_SAMPLES = 200_000
MAX_INPUTS = 256  # of a stream's worker: the first say how the data is split


class Draw(NamedTuple):
    """A generator's state around one read."""

    kind: str
    before: int
    after: int
    follows_the_batch: bool  # during training, where each batch is seeded


@dataclass
class OneWorkersReads:
    """What one worker read."""

    digests: list[Digest] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)  # per batch
    draws: list[list[Draw]] = field(default_factory=list)  # per batch, for each watched generator
    asked_worker_count: bool = False
    start_cpu: float = 0.0  # seconds, until it could read
    cores: frozenset[int] = frozenset()  # that it may run on; empty where the system does not say
    moved: frozenset[OpenFile] = frozenset()  # inherited files, as seen after any read
    inputs: frozenset[str] = frozenset()  # of a stream: files and folders


@dataclass
class WorkerReads:
    workers: dict[int, OneWorkersReads]
    ended: bool  # the whole epoch was read
    moved_a_file: bool  # workers moved the position of a file that they inherited
    worker_bytes: int
    seconds: float
    shared_writes: list[str] = field(default_factory=list)  # paths in shared memory
    fork_cpu: float = 0.0  # of their parent, for each

    @property
    def digests(self) -> list[Digest]:
        return [d for own in self.workers.values() for d in own.digests]

    def added_to(self, workload: Workload) -> Workload:
        """With what one worker costs."""
        cpu = min((own.start_cpu for own in self.workers.values()), default=0.0)
        return replace(
            workload, worker_bytes=self.worker_bytes, worker_start_cpu=cpu, fork_cpu=self.fork_cpu
        )


class _Recorder:
    """Stands in for `worker_init_fn` and `collate_fn`, and sends hashes in place of batches."""

    def __init__(self, loader: DataLoader, stream: bool, seed: int, messages: MessageFile) -> None:
        self.user_init, self.batched = loader.worker_init_fn, loader.batch_sampler is not None
        self.user_collate = loader.collate_fn
        self.stream, self.seed, self.messages = stream, seed, messages
        self.asked_worker_count = False
        self.owned: list[rng.Generator] = []
        self.watched: list[tuple[rng.Generator, str]] = []  # generators, and what to call them
        self.following: list[rng.Generator] = []  # see `Draw`
        self.states: list[int] = []
        self.positions: dict[OpenFile, int] = {}  # before the workers started
        self.inputs: set[str] = set()
        self.sent_inputs = 0
        self.reads, self.since, self.start_cpu = 0, perf_counter(), 0.0

    def start(self, worker: int) -> None:
        keep_temporaries_in(self.messages.scratch)
        stop_before_writes(self.messages)
        info = torch_internals.worker_info()
        if self.stream:
            _notice_worker_count_reads(self)
            noting_inputs(self.inputs, MAX_INPUTS)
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
        elif not self.stream:
            self.watched += [(generator, generator.name) for generator in NATIVE_GENERATORS]
        if self.watched and not self.stream:
            reads = SimpleNamespace(dataset=info.dataset, collate_fn=self.user_collate)
            found = ReadWalk(reads, in_a_fork=True).generators if self.owned else []
            self.following = generators_of(found if can_seed_all(found) else [])
        self.states, self.since = self._hashes(), perf_counter()

    def _hashes(self) -> list[int]:
        return [rng.state_hash(generator) for generator, _ in self.watched]

    def _draws(self) -> list[Draw]:
        return [
            Draw(kind, before, rng.state_hash(one), any(one is other for other in self.following))
            for (one, kind), before in zip(self.watched, self.states, strict=True)
        ]

    def collate(self, samples: Any) -> tuple[int, OneWorkersReads]:
        seconds, self.reads = perf_counter() - self.since, self.reads + 1
        own = OneWorkersReads(
            [], [seconds], [], self.asked_worker_count, self.start_cpu, system.allowed_cores()
        )
        if not self.stream or self.reads <= WATCHED_BATCHES:
            own.moved = _moved_since(self.positions)  # the last read may leave one where it was
        if len(self.inputs) > self.sent_inputs:
            own.inputs, self.sent_inputs = frozenset(self.inputs), len(self.inputs)
        if self.stream:
            own.digests = list(map(digest, samples if self.batched else [samples]))
        if not self.stream or self.reads <= WATCHED_BATCHES:
            collated = digest_collated(samples, self.user_collate)
            own.digests = own.digests if self.stream else [collated]
            own.draws = [self._draws()]
            if not self.stream:
                rng.seed_globals(self.seed, self.owned)
            self.states = self._hashes()
        info = get_worker_info()
        self.since = perf_counter()
        return info.id if info else 0, own


def _moved_since(positions: dict[OpenFile, int]) -> frozenset[OpenFile]:
    now = positions_in(list(positions))
    return frozenset(file for file, position in now.items() if position != positions[file])


def digest_collated(samples: object, collate: Callable[[Any], object]) -> Digest:
    """Of the samples, and of what the user's collate_fn makes of them: it runs in workers too."""
    parts = digest(samples)
    if collate not in (default_collate, default_convert):
        with suppress(Exception):  # it may need a full batch
            parts |= {f"collated{path}": part for path, part in digest(collate(samples)).items()}
    return parts


def _notice_worker_count_reads(recorder: _Recorder) -> None:
    info = torch_internals.worker_info()

    class Spy(type(info)):  # type: ignore[misc]
        def __getattribute__(self, name: str) -> object:
            recorder.asked_worker_count |= name == "num_workers"
            return super().__getattribute__(name)

    torch_internals.set_worker_info(
        Spy(id=info.id, num_workers=info.num_workers, seed=info.seed, dataset=info.dataset)
    )


def read_samples(
    messages: MessageFile, loader: DataLoader, workers: int, requests: list[Entry]
) -> WorkerReads:
    """Request `i` goes to worker `i % workers`. Each one's first read has its usual seed."""
    recorder = _Recorder(loader, False, SEED, messages)
    sampling = {"batch_sampler": requests} if recorder.batched else {"sampler": requests}
    return _read_through_workers(
        messages,
        loader,
        recorder,
        workers,
        {**sampling, "batch_size": 1 if recorder.batched else None},
    )


def read_stream(
    messages: MessageFile, loader: DataLoader, workers: int, seed: int, seconds: float
) -> WorkerReads:
    """For that long once every worker has been seen, or to the end."""
    recorder = _Recorder(loader, True, seed, messages)
    rng.seed_globals(seed)
    arguments = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    return _read_through_workers(messages, loader, recorder, workers, arguments, seconds)


def _read_through_workers(
    messages: MessageFile,
    loader: DataLoader,
    recorder: _Recorder,
    workers: int,
    arguments: dict[str, Any],
    seconds: float = float("inf"),
) -> WorkerReads:
    torch.set_num_threads(1)  # as in a worker, so that sums round alike
    stop_before_writes(messages)
    memory, positions = TreeMemory(psutil.Process().pid), positions_in(open_files())
    sizes = {file: os.fstat(file.descriptor).st_size for file in positions}
    shared = SharedWrites(loader)
    if workers and start_method(loader) == "fork":
        recorder.positions = positions
    messages.send(memory.baseline)
    batches: Iterable[tuple[int, OneWorkersReads]] = DataLoader(
        loader.dataset,
        num_workers=workers,
        persistent_workers=workers > 0,  # to be measured afterwards
        prefetch_factor=16 if workers else None,  # so that no read waits for its request
        multiprocessing_context=loader.multiprocessing_context if workers else None,
        worker_init_fn=recorder.start,
        collate_fn=recorder.collate,
        **arguments,
    )
    keep_alive(batches)
    seen: dict[int, OneWorkersReads] = {}
    began, samples, ended = perf_counter(), 0, False
    before, iterator = thread_time(), iter(batches)
    fork_cpu = (thread_time() - before) / workers if workers else 0.0
    for count, (worker, new) in enumerate(iterator, 1):
        messages.expect("batch")
        own = seen.setdefault(worker, OneWorkersReads(start_cpu=new.start_cpu, cores=new.cores))
        own.draws += new.draws
        own.digests += new.digests
        own.moved |= new.moved
        own.inputs |= new.inputs
        own.seconds += new.seconds
        own.asked_worker_count = new.asked_worker_count
        samples += len(new.digests)
        began = perf_counter() if count <= max(1, workers) else began
        if count > workers and (perf_counter() - began > seconds or samples > MAX_SAMPLES):
            break
    else:
        ended = True
    moved = any(
        os.fstat(file.descriptor).st_size == sizes[file]  # else a log, which workers may share
        for file in _moved_since(recorder.positions).union(*(own.moved for own in seen.values()))
    )
    locked = any(
        issubclass(type(v), multiprocessing.synchronize.SemLock) for v in reachable(loader.dataset)
    )
    per_worker = memory.read()[1] // max(1, workers)
    took = perf_counter() - began
    return WorkerReads(
        seen, ended, moved and not locked, per_worker, took, shared.paths(), fork_cpu
    )
