"""Checks, before each batch of an added worker is handed over, that the training process would
have read the same."""

from collections.abc import Sequence

from torch.utils.data import DataLoader

from autotune.checks import crossing
from autotune.checks.clearance import Clearance
from autotune.checks.file_writes import held_for_writes
from autotune.live.worker_side import Added, Delivery
from autotune.platform import system
from autotune.process.open_files import OpenFile
from autotune.schema.records import Settings
from autotune.state import file_events
from autotune.state.snapshot import Snapshot, objection, portable_digests
from autotune.state.trace import Tracer
from autotune.state.walk import ReadWalk


class Diverged(Exception):
    """Tuned settings would give other batches than the user's own. None of those was delivered."""

    def __init__(
        self, why: str, clearance: Clearance | None = None, is_stuck: bool = False
    ) -> None:
        super().__init__(why)
        self.clearance, self.is_stuck = clearance or Clearance(), is_stuck
        self.has_a_known_cause = not is_stuck  # in the program, so that no knob is under suspicion


class OrderDiverged(Diverged):
    def __init__(self) -> None:
        super().__init__("the sampler's order depends on the loop, so it cannot be read ahead")


def changed_by_loop(paths: Sequence[str]) -> Diverged:
    why = f"the loop changes {crossing.listed(paths)} in mid-epoch, which workers would not see"
    return Diverged(why, crossing.loop_writes(paths))


class Outdated(Diverged):
    """A file has changed since a worker read it. New workers would read the right one."""

    def __init__(self, path: str) -> None:
        why = f"{path} changes in mid-epoch, and workers read ahead"
        super().__init__(why, crossing.loop_writes([path]))


def unchecked(why: str) -> Diverged:
    return Diverged(why, crossing.unchecked_state(why))


class WorkersCopy:
    """The state that the user's own workers copy as they start. Workers that start later would see
    what the loop has changed since. `saved_seconds` is what other workers might save."""

    def __init__(self, walk: ReadWalk, saved_seconds: float) -> None:
        self._changed: list[str] = []
        self._state = None if objection(walk, saved_seconds) else Snapshot(walk)

    @property
    def is_blind(self) -> bool:
        return self._state is None

    def changed(self) -> list[str]:
        """Once it has, for good."""
        self._changed = self._changed or (self._state.changes() if self._state else [])
        return self._changed


class Watch:
    """Make it before the workers start. `known_writes` are the paths that reads write."""

    def __init__(
        self,
        loader: DataLoader,
        known_writes: Sequence[str],
        static_data: bool,
        saved_seconds: float,
    ) -> None:
        """Raises if the state cannot be checked for each batch, of which a worker saves that."""
        walk, self._known_writes, self._static_data = ReadWalk(loader), known_writes, static_data
        if why := objection(walk, saved_seconds):
            raise unchecked(why)
        shared = {probe.place.path for probe in walk.probes if probe.is_shared}
        self._state = Snapshot(walk, shared.intersection(known_writes), with_shared=True)
        self._tracer, self.has_read_here = Tracer(walk, static_data), False
        file_events.count_changes()

    def stage(self, files: Sequence[OpenFile]) -> Added:
        tables = frozenset(table.number for table in self._state.walk.tables)
        expected = None if system.FORKS else portable_digests(self._state)
        return Added(tables, self._known_writes, self._static_data, files, expected)

    def check_loop(self) -> None:
        if paths := self._state.changes():
            raise changed_by_loop(paths)

    def note_read_here(self) -> None:
        self.has_read_here |= bool(self._state.changes())  # those are the read's own

    def check_delivery(self, delivery: Delivery) -> None:
        if delivery.wrote:
            why = f"a read writes to {delivery.wrote}"
            raise Diverged(why, held_for_writes(f"A{why[1:]}", Settings()))
        if delivery.unchecked:
            raise unchecked(delivery.unchecked)
        if paths := delivery.lasting_writes:
            why = f"reads write to {crossing.listed(paths)}, which workers have copies of"
            raise Diverged(why, crossing.lasting_writes(paths, Settings()))
        if paths := delivery.moved_files:
            evidence = f"Reads use {crossing.listed(paths)}"
            why = "reads use a file that was opened before the workers"
            raise Diverged(why, crossing.shared_handle(evidence, Settings()))
        if path := self._tracer.changed_table(delivery.manifest):
            raise changed_by_loop([path])
        self._tracer.forget_signatures()
        if path := self._tracer.changed_file(delivery.manifest):
            raise Outdated(path)
        if delivery.unseen_since not in (None, file_events.changes):
            raise Outdated("a file that reads may use")
