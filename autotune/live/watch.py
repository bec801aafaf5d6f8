"""Checks, before each batch of an added worker is handed over, that the training process would
have read the same."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.utils.data import DataLoader

from autotune.checks import crossing
from autotune.checks.clearance import Clearance
from autotune.live.worker_side import Delivery
from autotune.loaders.batches import leaves
from autotune.loaders.contents import content_of, summary_of
from autotune.loaders.describe import length_of
from autotune.loaders.index_plan import Entry
from autotune.loaders.read_state import ReadState, is_within
from autotune.loaders.sample_rows import SampleRows, whole_checksums
from autotune.process import child
from autotune.schema.records import Settings


class Diverged(Exception):
    """Tuned settings would give other batches than the user's own. None of those was delivered."""

    def __init__(
        self, why: str, clearance: Clearance | None = None, is_stuck: bool = False
    ) -> None:
        super().__init__(why)
        self.clearance, self.is_stuck = clearance or Clearance(), is_stuck


class OrderDiverged(Diverged):
    def __init__(self) -> None:
        super().__init__("the sampler's order depends on the loop, so it cannot be read ahead")


def changed_by_loop(paths: Sequence[str]) -> Diverged:
    why = f"the loop changes {crossing.listed(paths)} in mid-epoch, which workers would not see"
    return Diverged(why, crossing.loop_writes(paths))


class WorkersCopy:
    """The state that the user's own workers copy as they start. Workers that start later would see
    what the loop has changed since."""

    def __init__(self, state: ReadState, harmless: Sequence[str]) -> None:
        self._state, self._changed = state, list[str]()
        self._tables = {p: t for p, t in state.walk.tables.items() if not is_within(p, harmless)}
        self._sums = whole_checksums(self._tables)

    def changed(self) -> list[str]:
        """Once it has, for good."""
        if not self._changed:
            sums = whole_checksums(self._tables)
            rewritten = [path for path in sums if sums[path] != self._sums.get(path)]
            self._changed = self._state.changes() or rewritten
        return self._changed


class Watch:
    """Make it before the workers fork. `harmless` are the paths that reads themselves write."""

    def __init__(self, loader: DataLoader, harmless: Sequence[str], gives_views: bool) -> None:
        self._gives_views = gives_views  # then a write to a batch is one to the dataset
        self._last: tuple[object, object] | None = None  # a batch, and a glance at it
        self._state = ReadState(loader, harmless, with_shared=True)
        tables = self._state.walk.tables if child.FORKS else {}  # addresses hold in forks alone
        self.rows = SampleRows(
            loader, {path: table for path, table in tables.items() if not is_within(path, harmless)}
        )
        length = length_of(loader.dataset)
        arrays = [
            p for p, t in self.rows.tables.items() if type(t) is np.ndarray and t.shape == (length,)
        ]
        self._state.leave_out(arrays)

    def check_loop(self) -> None:
        if paths := self._state.changes():
            raise changed_by_loop(paths)
        if self._last and _glance_at(self._last[0]) != self._last[1]:
            raise changed_by_loop(["the dataset, through a batch that shares its memory,"])

    def note_read_here(self, batch: object) -> None:
        self._state.changes()  # those are the read's own
        self._hand_over(batch)

    def _hand_over(self, batch: object) -> None:
        self._last = (batch, _glance_at(batch)) if self._gives_views else None

    def check_delivery(self, delivery: Delivery, entry: Entry) -> None:
        if paths := delivery.lasting_writes:
            why = f"reads write to {crossing.listed(paths)}, which workers have copies of"
            raise Diverged(why, crossing.lasting_writes(paths, Settings()))
        if paths := delivery.moved_files:
            evidence = f"Reads use {crossing.listed(paths)}"
            why = "reads use a file that was opened before the workers"
            raise Diverged(why, crossing.shared_handle(evidence, Settings()))
        if (own := self.rows.checksums(entry)) != tuple(delivery.rows):
            sums = zip(self.rows.tables, delivery.rows, own, strict=True)
            raise changed_by_loop([path for path, theirs, ours in sums if theirs != ours])
        self._hand_over(delivery.batch)


def _glance_at(batch: object) -> object:
    return [
        (path, content_of(leaf) if issubclass(type(leaf), torch.Tensor) else summary_of(leaf))
        for path, leaf in leaves(batch)
    ]
