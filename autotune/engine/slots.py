"""Shared buffers that batches are collated into, and that are used again. Linux only.

A worker owns a few slots, and makes a slot's file. The training process keeps that file for later
workers, and frees the slot once nothing can see its batch any more.
"""

from __future__ import annotations

import errno
import mmap
import os
import secrets
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from autotune.engine.sending import (
    ALIGNMENT,
    Arriving,
    Packer,
    Part,
    TooLarge,
    storage_from,
    storage_over,
    unpack,
)
from autotune.engine.stages import Fetch, Layer, Stage
from autotune.loaders import torch_internals
from autotune.loaders.patches import calls_to, item_slot, patched
from autotune.platform import allocator, files, layouts, system
from autotune.platform.signal_errors import raise_if_from_a_handler, suppress
from autotune.process.workers import worker_pids
from autotune.schema.units import GIB
from autotune.state.walk import Reads

FREE, BUSY, RETIRED = range(3)  # a retired slot needs a new file
MAX_SLOTS = 2**14
MAX_BYTES = GIB  # of a slot. Its file takes only the pages that are written.
SPARE = 2  # slots of a worker beyond its prefetch: the loop's batch, and the one before it
SMALL_PART = 2**16  # bytes that are copied out, so that kept labels hold no slot
GATHERED_PART = 2**22  # the same in a loop that gathers batches, which would leave no slot free
NAME = f"{files.OWN_PREFIX}slot"

_pools: weakref.WeakValueDictionary[str, SlotPool] = weakref.WeakValueDictionary()


class _File:
    def __init__(self, descriptor: int, length: int = 0) -> None:
        """With a `length`, it is new."""
        weakref.finalize(self, files.close_in, os.getpid(), descriptor)
        if length:
            os.ftruncate(descriptor, length)
        self.descriptor, self.inode = descriptor, os.fstat(descriptor).st_ino
        self.memory = mmap.mmap(descriptor, 0)

    def __reduce__(self) -> tuple[object, ...]:
        """For a worker that is spawned."""
        return _held_by, (os.getpid(), self.descriptor)


def _held_by(pid: int, descriptor: int) -> _File:
    return _File(files.open_held_by(pid, descriptor))


class _Loan(NamedTuple):
    iterator: weakref.ref[Any]
    pids: list[int]
    stage: SlotSending

    @property
    def is_open(self) -> bool:
        """Workers that another thread is ending may still be filling a slot."""
        return torch_internals.has_workers(self.iterator()) or any(
            map(system.is_running, self.pids)
        )


class SlotPool:
    """In the training process. All its slots together take at most `most_bytes`."""

    def __init__(self, most_bytes: int) -> None:
        self.name, self._most_bytes, self._pid = secrets.token_hex(8), most_bytes, os.getpid()
        self._states = _File(files.memory_file(NAME), MAX_SLOTS)
        self._files: dict[int, _File] = {}
        self._held: dict[int, object] = {}  # by slot, a token for the batch that the program has
        self._retired: set[object] = set()  # the tokens of batches whose slots have other files
        self._loans: list[_Loan] = []
        _pools[self.name] = self

    def stage(self, workers: int, prefetch: int) -> SlotSending:
        """Call `lend` with the iterator whose workers get it. Raises OSError where descriptors
        are scarce."""
        self._loans = [loan for loan in self._loans if loan.is_open]
        lent = {slot for loan in self._loans for lane in loan.stage.lanes for slot in lane}
        count = workers * (prefetch + SPARE)
        slots = [slot for slot in range(min(MAX_SLOTS, count + len(lent))) if slot not in lent][
            :count
        ]
        if not system.can_spare(2 * len(set(slots) - self._files.keys())):  # a mapping has its own
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        for slot in slots:
            if slot not in self._held and self._states.memory[slot] == BUSY:
                self._states.memory[slot] = FREE  # its batch never came
        for slot in self._files.keys() - lent - set(slots):
            del self._files[slot]
        own = {slot: self._files[slot] for slot in slots if slot in self._files}
        each = min(MAX_BYTES, self._most_bytes // max(1, count + len(lent)))
        lanes = [slots[worker::workers] for worker in range(workers)]
        return SlotSending(self, lanes, self._states, own, each)

    def lend(self, stage: SlotSending, iterator: object) -> None:
        stage.own = {}  # the workers have them now
        vars(iterator)["slot_pool"] = self  # the program may drop the loader in mid-pass
        self._loans.append(_Loan(weakref.ref(iterator), worker_pids(iterator), stage))

    def receive(self, slot: int, source: tuple[int, int, int], skeleton: Part) -> object:
        pid, descriptor, inode = source
        if slot not in self._files or self._files[slot].inode != inode:
            self._files[slot] = _held_by(pid, descriptor)
        memory, token = self._files[slot].memory, object()
        whole, self._held[slot] = np.frombuffer(memory, np.uint8), token
        weakref.finalize(whole, _release, self.name, slot, token).atexit = False
        # A loop that keeps a part of each batch would hold ever more whole ones.
        keeps_parts = len(self._retired) > SPARE * len(self._loans) + len(self._files)
        copies = keeps_parts or os.getpid() != self._pid  # the owner cannot see what a fork holds

        gathers = len(self._held) > SPARE * sum(len(loan.pids) for loan in self._loans)
        most_copied = GATHERED_PART if gathers else SMALL_PART

        def storage_at(start: int, length: int) -> torch.UntypedStorage:
            make = storage_from if copies or length <= most_copied else storage_over
            return make(whole[start : start + length])

        return unpack(memory[skeleton[0] : sum(skeleton)], storage_at)

    def release(self, slot: int, token: object) -> None:
        self._retired.discard(token)
        if os.getpid() == self._pid and self._held.get(slot) is token:
            self._held.pop(slot, None)
            self._states.memory[slot] = FREE

    def retire_what_is_held(self) -> None:
        """Before a fork, which may go on looking at those batches."""
        for slot in list(self._held) if os.getpid() == self._pid else ():
            if token := self._held.pop(slot, None):
                self._retired.add(token)
                self._files.pop(slot, None)
                self._states.memory[slot] = RETIRED


def _receive(pool: str, *arguments: Any) -> object:
    return _pools[pool].receive(*arguments)


def _release(pool: str, slot: int, token: object) -> None:
    if owner := _pools.get(pool):
        owner.release(slot, token)


def _before_a_fork() -> None:
    for pool in list(_pools.values()):
        pool.retire_what_is_held()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_a_fork)


class SlotSending(Stage):
    """A batch that finds no free slot, or does not fit, goes in torch's own way."""

    layer = Layer.SENDING

    def __init__(
        self,
        pool: SlotPool,
        lanes: list[list[int]],
        states: _File,
        own: dict[int, _File],
        most_bytes: int,
    ) -> None:
        self._pool, self.lanes, self._states = pool.name, lanes, states
        self.own, self._most_bytes = own, most_bytes
        self._seen: dict[int, weakref.ref[np.ndarray]] = {}  # alive while this worker sees a slot

    def start(self, worker: int, init: Callable[[], None]) -> None:
        self._lane = self.lanes[worker]
        allocator.keep_freed_memory()
        init()

    def fetch(self, reads: Reads, request: object, inner: Fetch) -> object:
        if (slot := self._take_slot()) is None:
            return inner(request)
        file, filling = self.own[slot], _Filling(self.own[slot], self._most_bytes)
        self._seen[slot] = weakref.ref(filling.whole)
        stacking = item_slot(torch_internals.COLLATE_FUNCTIONS, torch.Tensor)
        with patched([calls_to(stacking, filling.stack)]):
            batch = inner(request)
        try:
            packer = Packer(filling.place)
            packer.dump(batch)
            skeleton = filling.append(packer.file.getvalue())
        except Exception:  # torch says in its own way what is wrong with it
            raise_if_from_a_handler()
            return batch
        finally:
            filling.close()
        self._states.memory[slot] = BUSY
        source = os.getpid(), file.descriptor, file.inode
        return Arriving(_receive, self._pool, slot, source, skeleton)

    def _take_slot(self) -> int | None:
        states = self._states.memory
        slot = next((slot for slot in self._lane if states[slot] != BUSY), None)
        if slot is None:
            return None
        is_kept = slot in self._seen and self._seen[slot]() is not None  # as by a collate_fn
        if is_kept or slot not in self.own or states[slot] == RETIRED:
            self.own.pop(slot, None)
            with suppress(OSError):
                self.own[slot] = _File(files.memory_file(NAME), MAX_BYTES)
                states[slot] = FREE
        return slot if slot in self.own else None


class _Filling:
    """One batch's use of a slot."""

    def __init__(self, file: _File, most_bytes: int) -> None:
        self.whole, self._end, self._most = np.frombuffer(file.memory, np.uint8), 0, most_bytes
        self._address = self.whole.ctypes.data
        self._stacked: dict[int, torch.UntypedStorage] = {}  # by id

    def close(self) -> None:
        del self.whole, self._stacked

    def _reserve(self, length: int) -> int:
        if self._end + length > self._most:
            raise TooLarge
        start, self._end = self._end, self._end + length + -length % ALIGNMENT
        return start

    def stack(self, usual: Callable[..., object], batch: Sequence[Any], **named: object) -> object:
        """In place of the default collate_fn's part for tensors."""
        first = batch[0]
        length = len(batch) * first.nbytes if torch_internals.is_plain_tensor(first) else 0
        if not 0 < length <= self._most - self._end:
            return usual(batch, **named)
        start = self._reserve(length)
        storage = storage_over(self.whole[start : start + length])
        self._stacked[id(storage)] = storage
        out = first.new_empty(0).set_(storage, 0, (len(batch), *first.shape))
        return torch.stack(batch, 0, out=out)  # type: ignore[arg-type]

    def place(self, storage: torch.UntypedStorage) -> Part:
        start, length = storage.data_ptr() - self._address, storage.nbytes()
        if id(storage) not in self._stacked or not 0 <= start < self._end:
            start = self._reserve(length)
            layouts.copy_memory(self._address + start, storage.data_ptr(), length)
        return start, length

    def append(self, content: bytes) -> Part:
        start = self._reserve(len(content))
        self.whole.data[start : start + len(content)] = content
        return start, len(content)
