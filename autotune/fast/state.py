"""The state that a cached read depends on, and whether the script has changed it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from autotune.schema.records import Shortcuts
from autotune.state.probes import is_within
from autotune.state.snapshot import FREE_SECONDS, Snapshot
from autotune.state.trace import Inputs, Tracer
from autotune.state.walk import ReadWalk


@dataclass
class DatasetAlone:
    """The collate_fn runs for every batch, so its state does not matter."""

    dataset: Any
    collate_fn: Any = None


class DatasetState:
    """In a worker it leaves out large values that are the worker's own copy. Nothing but reads
    can change those, and the training process has looked at them as the epoch began."""

    def __init__(
        self, dataset: object, found: Shortcuts, static_data: bool, in_worker: bool = False
    ) -> None:
        self._dataset, self._found, self._in_worker = dataset, found, in_worker
        self._most_seconds = FREE_SECONDS if in_worker else math.inf
        self._written: set[str] = set()
        self._look()
        self.tracer = Tracer(self.walk, static_data)

    def _look(self) -> None:
        self.walk = walk = ReadWalk(
            DatasetAlone(self._dataset), self._found.harmless, in_a_fork=self._in_worker
        )
        most = max([self._most_seconds, *(p.seconds for p in walk.probes if p.is_shared)])
        self._now = Snapshot(walk, with_shared=True, most_seconds=most)
        self.generators = walk.generators

    def changes(self) -> list[str]:
        """Since the last look."""
        return [path for path in self._now.changes() if not is_within(path, self._found.scratch)]

    def reads_left_no_trace(
        self, traced: Sequence[Inputs] = (), side_by_side: bool = False
    ) -> bool:
        """Call it after reads. False if skipping them would lose a write, or if they made a
        generator, whose draws nobody has watched."""
        written, known = self.changes(), len(self.generators)
        self.tracer.hold(traced, kept_content=bool(written))
        if not self._written.issuperset(written):
            self._written.update(written)
            self._look()
            self.tracer.follow(self.walk)
        own = (
            {probe.place.path for probe in self.walk.probes if probe.place.is_users}
            if written
            else ()
        )
        written = [path for path in written if path in own]
        is_harmless = all(not side_by_side and is_within(p, self._found.harmless) for p in written)
        return is_harmless and len(self.generators) <= known and not self.walk.unseedable

    def summaries(self, anywhere: bool = False) -> dict[str, object]:
        """By path. With `anywhere`, they are equal in any process whose dataset is the same."""
        return {
            path: value
            for path, value in self._now.summaries(not anywhere, anywhere).items()
            if value is not None and not isinstance(value, type)
            if not is_within(path, self._found.harmless)
        }
