"""The stage that skips, threads or batches the reads of samples."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from autotune.engine.stages import Fetch, Layer, Stage
from autotune.fast.reader import Dropped, Reader
from autotune.fast.state import DatasetState
from autotune.fast.store import SampleStore
from autotune.loaders import torch_internals
from autotune.schema.records import Settings, Shortcuts
from autotune.state.walk import Reads


@dataclass
class SampleStage(Stage):
    layer = Layer.SAMPLES
    settings: Settings
    found: Shortcuts
    store: SampleStore | None
    static_data: bool
    state: DatasetState | None = None  # a worker makes its own
    reader: Reader | None = None

    @property
    def signature(self) -> object:
        return self.settings.read_knobs, self.found, self.store

    def start(self, worker: int, init: Callable[[], None]) -> None:
        dataset = torch_internals.worker_info().dataset
        look = partial(DatasetState, dataset, self.found, self.static_data, in_worker=True)
        self.state, self.reader = look(), None
        before = self.state.summaries()
        init()
        if self.state.changes():
            self.state = look()
            if self.store and self.state.summaries() != before:
                self.store.drop(Dropped.BY_WORKER)

    def end_pass(self) -> None:
        self.state = self.reader = None

    def fetch(self, reads: Reads, request: object, inner: Fetch) -> object:
        assert self.state
        self.reader = self.reader or Reader(
            reads, self.settings, self.found, self.store, self.state
        )
        return self.reader.fetch(request, partial(inner, request))
