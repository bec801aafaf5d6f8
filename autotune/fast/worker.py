"""The shortcuts in a worker."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from autotune.fast import codec
from autotune.fast.reader import Dropped, Reader
from autotune.fast.state import DatasetState
from autotune.fast.store import SampleStore
from autotune.loaders import torch_internals
from autotune.loaders.torch_internals import Fetch
from autotune.schema.records import Settings, Shortcuts

SMALL_BATCH = 2**19  # bytes


@dataclass
class _Packed:
    """Arrives as the batch. torch would hand each tensor over through a connection of its own,
    which for a small batch costs more than all the rest of a cached read."""

    record: bytes

    def __reduce__(self) -> tuple[object, ...]:
        return codec.decode, (self.record,)


@dataclass
class WorkerStart:
    """A `worker_init_fn` around the user's."""

    user_init: Callable[[int], None] | None
    settings: Settings
    found: Shortcuts
    store: SampleStore | None
    _packs: bool = True

    def __call__(self, worker: int) -> None:
        dataset = self._dataset = torch_internals.worker_info().dataset
        self._state = DatasetState(dataset, self.found.harmless)
        torch_internals.wrap_fetches(self._wrap)  # first, so that any other wrapper is around it
        if self.user_init:
            before = self._state.values()
            self.user_init(worker)
            if self._state.now.changes():
                self._state = DatasetState(dataset, self.found.harmless)
                if self.store and self._state.values() != before:
                    self.store.drop(Dropped.BY_WORKER)

    def _wrap(self, plain: Fetch) -> Fetch:
        readers: list[Reader] = []

        def fetch(fetcher: Any, indices: object) -> object:
            if fetcher.dataset is not self._dataset:  # a dataset may run a DataLoader of its own
                return plain(fetcher, indices)
            if not readers:
                readers.append(Reader(fetcher, self.settings, self.found, self.store, self._state))
            return self._packed(readers[0].fetch(indices, partial(plain, fetcher, indices)))

        return fetch

    def _packed(self, batch: object) -> object:
        if self._packs:
            self._packs = False  # unless this one is small too
            with suppress(Exception):  # torch can send what a plain pickle cannot
                if sum(map(len, pieces := codec.encode(batch))) <= SMALL_BATCH:
                    self._packs = True
                    return _Packed(b"".join(pieces))
        return batch
