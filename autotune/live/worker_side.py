"""What runs in the workers of an adaptive loader, around each read."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from autotune.engine.seeding import MAX_GENERATORS, BatchSeeds, generators_of
from autotune.engine.stages import Fetch, Layer, Stage
from autotune.live.held_output import HeldOutput, holding_output
from autotune.loaders import torch_internals
from autotune.loaders.index_plan import Entry
from autotune.loaders.patches import calls_to, item_slot, patched
from autotune.platform import procfs
from autotune.process.open_files import OpenFile, positions_in
from autotune.state.file_events import lock_patches
from autotune.state.own_caches import CachedSamples
from autotune.state.probes import is_within
from autotune.state.snapshot import Snapshot, portable_digests
from autotune.state.trace import UNSEEN, Inputs, Manifest, Stopped, Tracer
from autotune.state.walk import Reads, ReadWalk
from autotune.state.writes import WriteJudge, records_in

WATCHED_FILES = 64
NATIVE_DRAW = 1 << MAX_GENERATORS  # among the bits of `drawn`


class Request(NamedTuple):
    entry: Entry
    epoch: int  # of persistent workers
    position: int  # -1: it only takes a worker's turn
    salt: int = 0  # differs from pass to pass, and from rank to rank
    keys: tuple[int, ...] = ()  # of the training process's generators, where it has no workers
    file_changes: int = 0  # that the training process had made by then


class Delivery(NamedTuple):
    batch: object
    drawn: int = 0  # a bit for each generator
    manifest: Manifest = ((), ())
    unseen_since: int | None = None  # the request's `file_changes`, if it read files unseen
    lasting_writes: Sequence[str] = ()
    moved_files: Sequence[str] = ()
    unchecked: str = ""  # why its state cannot vouch for the batch
    wrote: str = ""  # the file before which the read was stopped
    output: HeldOutput | None = None


class SharedKeys:
    """The keys of worker 0, whose state after `worker_init_fn` is what sets ranks apart."""

    def __init__(self, context: Any) -> None:
        self._keys, self._are_set = context.RawArray("Q", MAX_GENERATORS + 1), context.Event()

    def publish(self, keys: Sequence[int]) -> None:
        self._keys[: len(keys) + 1] = [len(keys), *keys]
        self._are_set.set()

    def clear(self) -> None:
        self._are_set.clear()

    def wait(self) -> list[int]:
        self._are_set.wait()
        return self._keys[1 : self._keys[0] + 1]


class _Answering(Stage):
    """Turns each `Request` into a `Delivery`."""

    layer = Layer.REQUESTS
    _seeds: BatchSeeds

    def _seed(self, request: Request) -> None:
        info = torch_internals.worker_info()
        self._seeds.seed(request.epoch, request.position)
        self._seeds.seed_unreadable(request.salt, request.position)
        torch_internals.pose_as_worker(
            info.id, info.num_workers, torch.initial_seed(), info.dataset
        )


@dataclass
class InPlaceOfWorkers(_Answering):
    """For workers that stand in for the user's own. Without `keys`, batches are not seeded, and
    their draws are reported."""

    keys: SharedKeys | None
    users_workers: int
    _tracer: Tracer | None = None

    @property
    def signature(self) -> object:
        return self.keys is None, self.users_workers

    def before_restart(self) -> None:
        if self.keys:
            self.keys.clear()

    def start(self, worker: int, init: Callable[[], None]) -> None:
        info, self._tracer = torch_internals.worker_info(), None
        if not worker and self.keys:  # its seeds may depend on the count
            torch_internals.pose_as_worker(0, self.users_workers, info.seed, info.dataset)
        try:
            init()
        except BaseException:
            if not worker and self.keys:
                self.keys.publish(())
            raise
        finally:
            torch_internals.set_worker_info(info)

    def fetch(self, reads: Reads, request: Request, inner: Fetch) -> Delivery:
        if not self._tracer:
            walk = ReadWalk(reads, in_a_fork=True)
            self._tracer, generators = (
                Tracer(walk, static_data=True),
                generators_of(walk.generators),
            )
            is_first = not (self.keys and torch_internals.worker_info().id)
            self._seeds = BatchSeeds(
                generators, None if is_first or not self.keys else self.keys.wait()
            )
            if is_first and self.keys:
                self.keys.publish(self._seeds.keys)
        if request.position < 0:
            return Delivery(None)
        if self.keys:
            self._seed(request)
            return Delivery(inner(request.entry))
        before, inputs = self._seeds.raw_states(), Inputs()
        with self._tracer.opened(), self._tracer.tracing(inputs):
            batch = inner(request.entry)
        return Delivery(batch, self._seeds.drawn_since(before) | NATIVE_DRAW * inputs.drew)


@dataclass
class Added(_Answering):
    """For workers that stand in for reads in the training process."""

    seeds_batches = True
    tables: frozenset[int]  # that the training process checks row by row
    known_writes: Sequence[str]  # paths that reads are known to write
    static_data: bool
    files: Sequence[OpenFile] = ()  # inherited
    expected: Mapping[str, int] | None = None  # for a worker that is spawned: the program's state

    def start(self, worker: int, init: Callable[[], None]) -> None:
        self._is_open = False
        self._files: list[OpenFile] = getattr(self, "_files", [])
        init()

    def end_pass(self) -> None:
        if self._is_open:
            self._is_open = False
            del self._state, self._tracer, self._judge, self._cached

    @property
    def signature(self) -> object:
        return (
            self.tables,
            self.known_writes,
            [file for file in self.files if file.is_read],
            self.expected,
        )

    def _open(self, reads: Reads, keys: Sequence[int]) -> None:
        walk, self._is_open, self._has_read = ReadWalk(reads, in_a_fork=True), True, False
        self._differing: list[str] = []
        if self.expected is not None:
            own = portable_digests(Snapshot(walk, with_shared=True))
            self._differing = [
                path for path, value in self.expected.items() if own.get(path) != value
            ]
        self._known_writes = list(self.known_writes)
        self._state, self._tracer = (
            Snapshot(walk, self._known_writes),
            Tracer(walk, self.static_data),
        )
        self._seeds = BatchSeeds(generators_of(walk.generators), keys)
        self._cached = CachedSamples(walk, self._known_writes, self._seeds.raw_states)
        self._judge = WriteJudge(reads, is_at_the_start=False)
        read_files = itertools.islice((f for f in self.files if f.is_read), WATCHED_FILES)
        # A duplicate keeps the position if a read closes the file and opens its own.
        self._files = self._files or [
            file._replace(descriptor=_duplicate(file)) for file in read_files
        ]
        self._positions = positions_in(self._files)

    def _read(self, request: Request, inner: Fetch) -> tuple[object, Inputs, int, HeldOutput]:
        """Also what it used, the generators that it drew from, and what it printed."""
        self._seed(request)
        batch, seeded, inputs = None, self._seeds.raw_states(), Inputs(stops="writes", waits=True)
        with (
            patched([*lock_patches(), *self._cached.patches, STACKING_AS_WITHOUT_WORKERS]),
            holding_output() as output,
            self._tracer.opened(),
            _until_stopped(inputs),
            self._tracer.tracing(inputs),
        ):
            batch = inner(request.entry)
        drawn = self._seeds.drawn_since(seeded) | NATIVE_DRAW * inputs.drew
        return batch, inputs, drawn, output

    def fetch(self, reads: Reads, request: Request, inner: Fetch) -> Delivery:
        if not self._is_open:
            self._open(reads, request.keys)
        if self._differing:
            return Delivery(None, unchecked=f"a spawned worker has another {self._differing[0]}")
        had_opencv = "cv2" in sys.modules
        batch, inputs, drawn, output = self._read(request, inner)
        if not had_opencv and "cv2" in sys.modules and not inputs.was_stopped:  # nor was it seeded
            batch, inputs, drawn, output = self._read(request, inner)
        if inputs.was_stopped:
            return Delivery(None, wrote=inputs.wrote)
        self._tracer.hold([inputs], kept_content=False)
        lasting = [
            path for path in inputs.written_tables() if not is_within(path, self._known_writes)
        ]
        stock = reads.fetch  # type: ignore[attr-defined]  # a cache would hide that a write repeats
        read_again = partial(self._read, request, stock)
        lasting += self._lasting_writes(reads, read_again)
        files, rows = self._tracer.manifest_of(inputs)
        return Delivery(
            batch,
            drawn,
            (files, [row for row in rows if row[0] in self.tables]),
            request.file_changes if inputs.outside == UNSEEN else None,
            lasting,
            [f.path for f, at in positions_in(self._files).items() if at != self._positions[f]],
            inputs.unchecked and f"reads use {inputs.unchecked} in other ways than by rows",
            output=output if output.printed or output.warned else None,
        )

    def _lasting_writes(self, reads: Reads, read_again: Callable[[], object]) -> list[str]:
        first_states = self._seeds.raw_states()
        lasting = [*self._cached.edited(read_again), *self._cached.with_draws]
        if changed := self._state.changes(only_users=True):
            self._judge.observe(read_again)
            lasting += self._judge.lasting(ignored=self._known_writes)
            if first_states != self._seeds.raw_states():  # so the first read has kept a draw
                lasting += changed
            lasting += self._judge.used_by_the_script(
                also_set_once=True, ignored=self._known_writes
            )
            lasting += self._judge.filled_for_the_script(self._known_writes)
            if self._has_read and self._judge.made_a_generator:
                lasting.append("a new generator")
            self._known_writes += self._judge.paths.difference(self._known_writes)
            walk = ReadWalk(reads, in_a_fork=True)
            self._state = Snapshot(walk, self._known_writes)
            self._cached = CachedSamples(walk, self._known_writes, self._seeds.raw_states)
        if not self._has_read and self._known_writes:
            # A list that the first reads fill may be an index. If it grows on, it is a record.
            self._judge = WriteJudge(reads, is_at_the_start=False)
            records = records_in(self._judge.first.walk)
            self._known_writes = [path for path in self._known_writes if path not in records]
            self._state = Snapshot(self._judge.first.walk, self._known_writes)
        self._has_read = True
        return lasting


def _stack(usual: Callable[..., object], batch: Sequence[Any], **named: object) -> object:
    """A worker would cast all to the type of the first."""
    is_mixed = len({getattr(one, "dtype", None) for one in batch}) > 1
    return torch.stack(list(batch)) if is_mixed else usual(batch, **named)


STACKING_AS_WITHOUT_WORKERS = calls_to(
    item_slot(torch_internals.COLLATE_FUNCTIONS, torch.Tensor), _stack
)


@contextmanager
def _until_stopped(inputs: Inputs) -> Iterator[None]:
    try:
        yield
    except (Stopped, Exception):  # a library may turn the one into the other
        if not inputs.was_stopped:
            raise


def _duplicate(file: OpenFile) -> int:
    """-1 if worker_init_fn has closed it, or the fork has, as with matplotlib's fonts. Its
    descriptor may since have gone to another file."""
    with suppress(OSError):
        return os.dup(file.descriptor) if procfs.target_of(file.descriptor) == file.path else -1
    return -1
