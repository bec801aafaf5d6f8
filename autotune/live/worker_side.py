"""What runs in the workers of an adaptive loader, around each read."""

from __future__ import annotations

import io
import itertools
import os
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from autotune.live.seeding import MAX_GENERATORS, BatchSeeds, generators_of
from autotune.loaders import torch_internals
from autotune.loaders.index_plan import Entry
from autotune.loaders.read_state import ReadState
from autotune.loaders.read_walk import Reads
from autotune.loaders.read_writes import WriteJudge, records_in
from autotune.loaders.sample_rows import SampleRows
from autotune.loaders.torch_internals import Fetch
from autotune.process.open_files import OpenFile, positions_in

WATCHED_FILES = 64


class Request(NamedTuple):
    entry: Entry
    epoch: int  # of persistent workers
    position: int


class Delivery(NamedTuple):
    batch: object
    drawn: int = 0  # a bit for each generator
    rows: Sequence[int] = ()  # checksums, as the worker's copy of the dataset has them
    lasting_writes: Sequence[str] = ()
    moved_files: Sequence[str] = ()
    printed: str = ""  # to come out in its place, and only if the batch is used


class SharedKeys:
    """The keys of worker 0, whose state after `worker_init_fn` is what sets ranks apart."""

    def __init__(self, context: Any) -> None:
        self._keys, self._are_set = context.RawArray("Q", MAX_GENERATORS + 1), context.Event()

    def publish(self, keys: Sequence[int]) -> None:
        self._keys[: len(keys) + 1] = [len(keys), *keys]
        self._are_set.set()

    def wait(self) -> list[int]:
        self._are_set.wait()
        return self._keys[1 : self._keys[0] + 1]


@dataclass(frozen=True)
class Added:
    """For workers that stand in for reads in the training process."""

    keys: tuple[int, ...]
    rows: SampleRows
    harmless: Sequence[str]  # paths that reads are known to write
    files: Sequence[OpenFile] = ()  # inherited


@dataclass(frozen=True)
class WorkerSetup:
    """A `worker_init_fn` that runs the user's, and then answers each `Request`."""

    user_init: Callable[[int], None] | None
    role: Added | SharedKeys
    users_workers: int

    def __call__(self, worker: int) -> None:
        info = torch_internals.worker_info()
        if not worker and self.users_workers:  # its seeds may depend on the count
            torch_internals.pose_as_worker(0, self.users_workers, info.seed, info.dataset)
        try:
            if self.user_init:
                self.user_init(worker)
        except BaseException:
            if not worker and isinstance(self.role, SharedKeys):
                self.role.publish(())
            raise
        finally:
            torch_internals.set_worker_info(info)
            torch_internals.wrap_fetches(self._answering)

    def _answering(self, plain: Fetch) -> Fetch:
        def fetch(fetcher: Any, request: object) -> object:
            if type(request) is not Request:  # a dataset may run a DataLoader of its own
                return plain(fetcher, request)
            if not _readers:
                _readers.append(_Reader(fetcher, self.role))
            return _readers[0].answer(request, partial(plain, fetcher, request.entry))

        return fetch


_readers: list[_Reader] = []  # a worker has one


class _Reader:
    def __init__(self, reads: Reads, role: Added | SharedKeys) -> None:
        self._info, self._reads = torch_internals.worker_info(), reads
        self._added = role if isinstance(role, Added) else None
        self._harmless = list(self._added.harmless if self._added else ())
        self._state = ReadState(reads, self._harmless)
        generators = generators_of(self._state.walk.generators)
        if isinstance(role, Added):
            self._seeds, self._judge = (
                BatchSeeds(generators, role.keys),
                WriteJudge(reads, is_at_the_start=False),
            )
            self._has_read = False
            read_files = itertools.islice((f for f in role.files if f.is_read), WATCHED_FILES)
            # A duplicate keeps the position if a read closes the file and opens its own.
            self._files = [file._replace(descriptor=_duplicate(file)) for file in read_files]
            self._positions = positions_in(self._files)
        elif self._info.id:
            self._seeds = BatchSeeds(generators, role.wait())
        else:
            self._seeds = BatchSeeds(generators)
            role.publish(self._seeds.keys)

    def _seed(self, request: Request) -> None:
        info = self._info
        self._seeds.seed(request.epoch, request.position)
        torch_internals.pose_as_worker(
            info.id, info.num_workers, torch.initial_seed(), info.dataset
        )

    def answer(self, request: Request, read: Callable[[], object]) -> Delivery:
        self._seed(request)
        if not self._added:
            return Delivery(read())
        rows, seeded = self._added.rows.checksums(request.entry), self._seeds.glimpses()
        with redirect_stdout(io.StringIO()) as output:
            batch = read()
        drawn, lasting = self._seeds.drawn_since(seeded), []
        if self._state.changes(only_users=True):
            self._seed(request)
            with redirect_stdout(None):
                self._judge.observe(read)
            lasting = self._judge.lasting(ignored=self._harmless)
            lasting += self._judge.used_by_the_script(also_set_once=True, ignored=self._harmless)
            self._harmless += self._judge.paths.difference(self._harmless)
            self._state = ReadState(self._reads, self._harmless)
        if rows != (after := self._added.rows.checksums(request.entry)):
            sums = zip(self._added.rows.tables, rows, after, strict=True)
            lasting += [path for path, then, now in sums if then != now]
        if not self._has_read and self._harmless:
            # A list that the first reads fill may be an index. If it grows on, it is a record.
            self._has_read, self._judge = True, WriteJudge(self._reads, is_at_the_start=False)
            records = records_in(self._judge.first)
            self._harmless = [path for path in self._harmless if path not in records]
            self._state = ReadState(self._reads, self._harmless)
        moved = [f.path for f, at in positions_in(self._files).items() if at != self._positions[f]]
        return Delivery(batch, drawn, rows, lasting, moved, output.getvalue())


def _duplicate(file: OpenFile) -> int:
    """-1 if worker_init_fn has closed it, or the fork has, as with matplotlib's fonts. Its
    descriptor may since have gone to another file."""
    try:
        is_same = os.readlink(f"/proc/self/fd/{file.descriptor}") == file.path
        return os.dup(file.descriptor) if is_same else -1
    except OSError:
        return -1
