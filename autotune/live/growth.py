"""Notices batches that outgrow those of the trials, as with progressive resizing."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from autotune.schema.records import Trial
from autotune.state.snapshot import FREE_SECONDS, Snapshot
from autotune.state.walk import ReadWalk

NOTABLE = 1.25  # times the largest batch so far
POSSIBLE = 16  # times larger than before, from one epoch to the next


class BatchGrowth:
    def __init__(self) -> None:
        self._largest = 0.0
        self._state: dict[str, object] | None = None

    def regrown(self, trials: Sequence[Trial], batch_bytes: float) -> Trial | None:
        """The last trial with workers, as its memory would be now. None if little has changed."""
        if batch_bytes <= NOTABLE * self._largest:
            return None
        self._largest = batch_bytes
        return scaled(trials, lambda batch: batch_bytes / batch)

    def dataset_has_changed(self, walk: ReadWalk) -> bool:
        """Since the last call."""
        before, self._state = self._state, Snapshot(walk, most_seconds=FREE_SECONDS).summaries()
        return before is not None and before != self._state


def scaled(trials: Sequence[Trial], factor_for: Callable[[int], float]) -> Trial | None:
    last = next((t for t in trials[::-1] if t.footprint.batch and t.settings.num_workers), None)
    if last is None:
        return None
    old = last.footprint
    more = int(old.batch * (factor_for(old.batch) - 1))
    footprint = replace(
        old,
        batch=old.batch + more,
        largest_batch=max(old.batch, old.largest_batch) + more,
        main=old.main + more,
        per_worker=old.per_worker + 2 * more,  # its samples, and the batch made of them
    )
    return replace(last, timing=None, footprint=footprint) if more > 0 else None
