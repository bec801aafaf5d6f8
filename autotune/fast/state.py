"""The state that a cached read depends on, and whether the script has changed it."""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from autotune.schema.records import Shortcuts
from autotune.state.probes import is_within
from autotune.state.snapshot import CHECK_SHARE, FREE_SECONDS, Snapshot
from autotune.state.trace import Inputs, Tracer
from autotune.state.walk import ReadWalk

QUICK_SECONDS = 1e-4


@dataclass
class DatasetAlone:
    """The collate_fn runs for every batch, so its state does not matter."""

    dataset: Any
    collate_fn: Any = None


class DatasetState:
    """In a worker, nothing but reads can change the large values that are its own copy. So they
    are looked at only after reads."""

    def __init__(
        self, dataset: object, found: Shortcuts, static_data: bool, in_worker: bool = False
    ) -> None:
        self._dataset, self._found, self._in_worker = dataset, found, in_worker
        self._most_seconds = FREE_SECONDS if in_worker else math.inf
        self._written: set[str] = set()
        self._harmless = [_in_any_member(path) for path in found.harmless]
        self.was_outdated = False  # by a read, whose write a cached sample may depend on
        self._look()
        self.tracer = Tracer(self.walk, static_data)

    def _look(self) -> None:
        self.walk = walk = ReadWalk(
            DatasetAlone(self._dataset), self._found.harmless, in_a_fork=self._in_worker
        )
        most = max([self._most_seconds, *(p.seconds for p in walk.probes if p.is_shared)])
        self._now = Snapshot(walk, with_shared=True, most_seconds=most)
        self.generators = walk.generators
        read = self._found.read_cpu + self._found.read_blocked
        has_more = any(probe.seconds > most for probe in walk.probes)
        self._with_large = Snapshot(walk) if has_more else None
        look = sum(probe.seconds for probe in walk.probes)
        is_quick = look <= max(QUICK_SECONDS, CHECK_SHARE * read)
        self.is_quick = is_quick and not has_more  # to look after each read

    def undoing(self) -> Callable[[], None]:
        """The function puts back each reference that has been replaced since the last look."""
        return partial(copy.copy(self._now).undo, lambda *_: True)

    def changes(self) -> list[str]:
        """Since the last look."""
        return self._counted(self._now.changes())

    def _counted(self, paths: list[str]) -> list[str]:
        return [path for path in paths if not is_within(path, self._found.scratch)]

    def watch_reads(self) -> Callable[[], bool]:
        """For use between the reads of one batch, with the same stand-ins in place as now. The
        function says whether a read has written what other samples may use."""
        since = self._now.from_now()

        def is_outdated() -> bool:
            self._note(self._counted(since.changes()))
            return self.was_outdated

        return is_outdated

    def _note(self, written: list[str]) -> None:
        if paths := {p for p in written if not is_within(_in_any_member(p), self._harmless)}:
            own = (probe.place for probe in self.walk.probes if probe.place.is_users)
            self.was_outdated |= any(
                place.path in paths or any(p.rpartition(".")[0] == place.path for p in paths)
                for place in own
            )

    def reads_left_no_trace(
        self, traced: Sequence[Inputs] = (), side_by_side: bool = False
    ) -> bool:
        """Call it after reads. False if skipping them would lose a write, or if they made a
        generator, whose draws nobody has watched."""
        written, known = self.changes(), len(self.generators)
        if self._with_large:
            written += self._counted(self._with_large.changes())
        self._note(written)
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
            if value is not None and (anywhere or not isinstance(value, type))
            if not is_within(path, self._found.harmless)
        }


def _in_any_member(path: str) -> str:
    """What one part of a concatenation opens on its first read, the others will too."""
    return re.sub(r"\[\d+\](?=\.)", "[]", path)
