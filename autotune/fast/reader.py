"""Makes one process's batches, from the store and on threads. Whatever is in doubt is read in the
stock way, with the random generators as the stock way would have found them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from enum import IntEnum
from time import monotonic
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from autotune.fast import batched
from autotune.fast.checked_store import CheckedStore
from autotune.fast.cut import Cut, are_alike, read_one
from autotune.fast.deferred import NeedsTheResult
from autotune.fast.helper_cache import HelperCache
from autotune.fast.randomness import Draws
from autotune.fast.state import DatasetState
from autotune.fast.store import Field, Pieces, SampleStore
from autotune.loaders.batches import shapes_in
from autotune.loaders.describe import reads_whole_batches
from autotune.loaders.native_rng import NUMBA
from autotune.platform.signal_errors import raise_if_from_a_handler
from autotune.platform.threads import on_the_main_thread
from autotune.schema.records import Settings, Shortcuts
from autotune.state.trace import Inputs, Stopped, pass_on
from autotune.state.walk import Reads

CHECK_SECONDS, MOST_CHECKS = 0.005, 4  # of cached samples that are read again as an epoch starts
CHECK_COST = 0.005  # of the time, for reading more of them again
SETBACKS = 4  # batches that had to be read again, before their share is looked at
SETBACK_SHARE = 0.5


class Dropped(IntEnum):
    CHANGED = 1
    DIFFERED = 2
    BY_WORKER = 3
    BY_BATCH = 4
    BY_READ = 5


def is_position(index: Any) -> bool:
    if type(index) is torch.Tensor:
        return not index.ndim and index.dtype in (torch.int32, torch.int64)
    return type(index) is int or isinstance(index, np.integer)


def _uneven_parts(samples: list[object]) -> set[str]:
    first, *others = map(shapes_in, samples)
    return {path for other in others for path, _ in first.items() ^ other.items()}


class Reader:
    def __init__(
        self,
        reads: Reads,
        settings: Settings,
        found: Shortcuts,
        store: SampleStore | None,
        state: DatasetState,
    ) -> None:
        self._dataset, self._collate = reads.dataset, reads.collate_fn
        self._found, self._store, self._state = found, store, state
        self._is_batched = settings.batched_reads and found.can_batch
        self._is_batched &= self._collate is default_collate
        self._threads = settings.read_threads if found.threads and settings.read_threads > 1 else 0
        depth = found.depth if store or self._threads else None
        self._cut = Cut(self._dataset, depth, found.is_in_place)
        self._helper = None
        if found.helper and store:
            self._helper = HelperCache(self._dataset, found.helper, store, state)
        self._checked = CheckedStore(store, state.tracer) if store else None
        self._traced: dict[int, Inputs] = {}  # by index, of the reads for this batch
        self._pool: ThreadPoolExecutor | None = None
        self._reads_batches, self._uneven = reads_whole_batches(self._dataset), set[str]()
        self._reads_batches &= hasattr(self._dataset, "__getitems__")
        self._has_read = False
        self._epoch, self._checks_due, self._next_check = -1, 0, 0.0
        self._batches = self._setbacks = 0
        self.changed: list[str] = []  # the paths by which the script ended the shortcuts

    def fetch(self, indices: Any, plain: Callable[[], object]) -> object:
        """`plain` reads and collates them in the stock way."""
        try:
            return self._fetch(indices, plain)
        finally:
            if self._state.was_outdated:
                self._end(Dropped.BY_READ)

    def _fetch(self, indices: Any, plain: Callable[[], object]) -> object:
        store, state = self._store, self._state
        # Putting generators back from another thread would undo the loop's own draws.
        if not on_the_main_thread():
            return plain()
        if self._is_batched:
            return self._in_one_step(indices, plain)
        if (store or self._threads) and (changed := state.changes()):
            self.changed = changed
            self._end(Dropped.CHANGED)
        elif store and store.header[Field.DROPPED]:
            self._store = None
        samples = None
        if (self._store or self._threads) and (positions := self._positions(indices)):
            self._batches += 1
            state.tracer.forget_signatures()
            samples = self._by_helper(positions) if self._helper else self._by_cut(positions)
        if samples is not None:
            return self._collate(samples)
        if not self._store:
            try:
                return plain()
            finally:
                if self._threads:
                    state.reads_left_no_trace()
        with self._noting_what_stays_open():
            return plain()

    @contextmanager
    def _noting_what_stays_open(self) -> Iterator[None]:
        """Around reads that are not stored. Those that are may rely on what these have opened."""
        inputs, tracer = Inputs(), self._state.tracer
        try:
            with tracer.opened(), tracer.tracing(inputs):
                yield
        finally:
            self._state.reads_left_no_trace([inputs])

    def _end(self, why: Dropped) -> None:
        if self._store:
            self._store.drop(why)
        self._store, self._threads = None, 0

    def _positions(self, indices: Any) -> list[int] | None:
        if type(indices) is not list or not indices:
            return None
        if not all(map(is_position, indices)):
            return None
        fits = not self._store or 0 <= min(indices) <= max(indices) < self._store.slots
        return indices if fits else None

    def _in_one_step(self, indices: Any, plain: Callable[[], object]) -> object:
        draws = Draws(self._state.generators)
        try:
            with draws.watching():
                batch = batched.read_batch(self._dataset, indices)
            if not draws.happened:
                return batch
        except Exception:
            raise_if_from_a_handler()
        draws.undo()
        self._is_batched = False
        return plain()

    def _plan_checks(self, store: SampleStore) -> None:
        seconds = max(1e-5, self._found.read_cpu + self._found.read_blocked)
        if (epoch := store.header[Field.EPOCH]) != self._epoch:
            self._epoch = epoch
            self._checks_due = max(1, min(MOST_CHECKS, int(CHECK_SECONDS / seconds)))
        elif monotonic() > self._next_check:
            self._checks_due = max(1, self._checks_due)
        else:
            return
        self._next_check = monotonic() + max(seconds, 1e-3) / CHECK_COST

    def _by_helper(self, indices: list[int]) -> list[object]:
        helper, store, state = self._helper, self._store, self._state
        assert helper and store
        self._plan_checks(store)
        helper.checks_due = self._checks_due
        try:
            samples = helper.read(indices)
        finally:
            is_clean = state.reads_left_no_trace([inputs for *_, inputs in helper.new])
            self._checks_due = helper.checks_due
        if helper.has_differed:
            self._end(Dropped.DIFFERED)
        elif is_clean and helper.new:
            helper.checked.put(helper.new)
        store.add(HITS=helper.hits, MISSES=len(indices) - helper.hits)
        return samples

    def _by_cut(self, indices: list[int]) -> list[object] | None:
        """None: the batch is still to be read."""
        store, state, cut = self._store, self._state, self._cut
        records: list[Any] = [None] * len(indices)
        wanted, checked, missing = list(range(len(indices))), [], set[int]()
        if store:
            self._plan_checks(store)
            assert self._checked
            records = list(map(self._checked.get, map(int, indices)))
            missing = {place for place, record in enumerate(records) if record is None}
            if missing and not state.is_quick:  # nobody would see a read outdate the next hit
                records = [None] * len(indices)
            wanted = [place for place, record in enumerate(records) if record is None]
            store.add(HITS=len(indices) - len(wanted), MISSES=len(wanted))
            if self._checks_due:
                checked = [p for p, record in enumerate(records) if record][: self._checks_due]
                self._checks_due -= len(checked)
            if wanted and store.is_full and not self._threads:
                wanted = []
            wanted = [place for place in wanted if not store.is_refused(indices[place])]
        if not (wanted or checked or cut.defers or self._reads_batches or None in records):
            return list(map(cut.finish, records))

        draws = Draws(state.generators)
        if wanted or checked:
            is_mixed = 0 < len(wanted) < len(indices)
            fresh = self._start([indices[place] for place in (*wanted, *checked)], draws, is_mixed)
            if fresh is None:
                return None
            if is_mixed and state.was_outdated:  # by the last of those reads
                after = wanted[min(len(fresh), len(wanted)) - 1] + 1
                records[after:], checked = [None] * (len(indices) - after), []
            pairs = zip(checked, fresh[len(wanted) :], strict=False)
            if not all(new is None or are_alike(records[place], new) for place, new in pairs):
                self._end(Dropped.DIFFERED)
                return None
            new = [(p, record) for p, record in zip(wanted, fresh, strict=False) if record]
            if store and self._checked and new and self._is_clean and not store.is_full:
                keyed = [(int(indices[place]), record) for place, record in new if place in missing]
                self._checked.put([(key, 0, record, self._traced[key]) for key, record in keyed])
            for place, record in new:
                records[place] = record
        samples = self._finish(indices, records, draws)
        if samples and self._reads_batches and not self._uneven.issuperset(_uneven_parts(samples)):
            draws.undo()
            return self._check_padding(indices, samples)
        return samples

    def _check_padding(self, indices: list[int], alone: list[object]) -> list[object]:
        """A read of a whole batch may even out what reads of single samples leave uneven."""
        together = self._dataset.__getitems__(indices)
        self._state.reads_left_no_trace()
        if list(map(shapes_in, together)) != list(map(shapes_in, alone)):
            self._end(Dropped.BY_BATCH)
        self._uneven |= _uneven_parts(alone)
        return together

    def _finish(self, indices: list[int], records: list[Any], draws: Draws) -> list[object] | None:
        samples, reads_afresh = [], None in records and self._store
        with self._noting_what_stays_open() if reads_afresh else nullcontext():
            try:
                # If it was outdated before, the records that are left come from before that read.
                is_watched = reads_afresh and any(records) and not self._state.was_outdated
                is_outdated = self._state.watch_reads() if is_watched else bool
                for place, index in enumerate(indices):
                    if (record := records[place]) is None:
                        samples.append(read_one(self._dataset, index))
                        if any(records[place + 1 : place + 2]) and is_outdated():
                            records = [None] * len(indices)
                        continue
                    try:
                        samples.append(self._cut.finish(record))
                    except Exception:  # the read may have meant to catch it
                        raise_if_from_a_handler()
                        draws.undo()
                        self._note_setback()
                        return None
            finally:
                if not reads_afresh:
                    self._state.reads_left_no_trace()
        return samples

    def _start(
        self, indices: list[int], draws: Draws, is_mixed: bool
    ) -> Sequence[bytes | None] | None:
        """The record of each read that is repeatable. None if the batch must be read again. In
        one that `is_mixed` with hits, it stops after a read that outdates them."""
        first: list[bytes | None] = []
        undo_all = self._state.undoing()
        self._traced, self._is_clean = {}, True
        if not self._has_read:  # a first read opens handles, so it has no company
            with self._opened(draws):
                self._has_read, first = True, [self._record(indices[0])]
            self._is_clean = self._state.reads_left_no_trace([*self._traced.values()])
        rest = indices[len(first) :]
        side_by_side = self._threads > 1 and len(rest) > 1
        undo_writes = self._state.undoing()
        if side_by_side and not self._pool:
            self._pool = ThreadPoolExecutor(self._threads, "autotune-read")
        with self._opened(draws):
            if side_by_side and self._pool:
                records = [*first, *self._pool.map(self._record, rest)]
            else:
                records, is_outdated = first, self._state.watch_reads() if is_mixed else bool
                for index in rest:
                    if records and is_outdated():
                        break
                    records.append(self._record(index))
        traced = [*self._traced.values()]
        self._is_clean &= self._state.reads_left_no_trace(traced, side_by_side)
        for inputs in traced if side_by_side else ():
            pass_on(inputs)
        if side_by_side and not self._is_clean:
            draws.undo()
            undo_writes()  # the stock reads will make them again
            self._threads = 0
            return None
        # The transforms would all see the last write, and a second read the first one's draw.
        if self._state.was_outdated and (self._cut.defers or draws.happened):
            draws.undo()
            undo_all()
            return None
        if draws.happened:
            draws.undo()
            self._note_setback()
            records = [self._record_unless_random(index, draws) for index in indices]
            self._state.reads_left_no_trace()
        return records

    @contextmanager
    def _opened(self, draws: Draws) -> Iterator[None]:
        with self._cut.opened(), self._state.tracer.opened(), draws.watching():
            yield

    def _record(self, index: int) -> bytes | None:
        self._traced[int(index)] = inputs = Inputs(stops="effects")
        numba = NUMBA.snapshot()  # each thread has a generator of its own
        try:
            with self._state.tracer.tracing(inputs, notes_errors=True):
                pieces: Pieces = self._cut.start(index)
        except NeedsTheResult:
            self._refuse(index)
        except Stopped:  # the stock read does it, in its turn
            pass
        except Exception:  # the stock read will raise it, in its turn
            raise_if_from_a_handler()
        else:
            if not on_the_main_thread() and NUMBA.snapshot() != numba:
                self._refuse(index)
                return None
            # At once: the next read may fill the same buffer.
            return None if inputs.was_stopped else b"".join(pieces)
        return None

    def _record_unless_random(self, index: int, draws: Draws) -> bytes | None:
        with self._opened(draws):
            record = self._record(index)
        if not draws.happened:
            return record
        draws.undo()
        self._refuse(index)
        return None

    def _refuse(self, index: int) -> None:
        if self._store:
            self._store.refuse(index)

    def _note_setback(self) -> None:
        """A store remembers which reads are random. Threads alone would pay again and again."""
        self._setbacks += 1
        if self._setbacks >= max(SETBACKS, SETBACK_SHARE * self._batches):
            self._threads = 0
