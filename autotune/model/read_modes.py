"""What trials that read in one way say about another: stock, cached, on threads or batched."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from autotune.schema.records import Settings, Shortcuts, Trial

_HOPED_OF_SLOTS = 0.85  # of a read's time, so that a trial finds out


def _sample_cost(settings: Settings, found: Shortcuts, is_filling: bool) -> tuple[float, float]:
    """CPU time and time blocked."""
    if settings.batched_reads and found.can_batch:
        return found.batched_cpu, 0.0
    threads = max(1, min(settings.read_threads, settings.size)) if found.threads else 1
    cpu = found.kernel_cpu if settings.fast_transforms and found.kernels else found.read_cpu
    blocked = found.read_blocked / threads
    if not (settings.caches and found.is_cached):
        return cpu * (
            _HOPED_OF_SLOTS if settings.shared_slots and settings.num_workers else 1
        ), blocked
    share = found.share
    if found.calls:  # the rest of a read still runs, with its waits
        return share * (found.fill_cpu if is_filling else found.hit_cpu) + (
            1 - share
        ) * cpu, blocked
    if is_filling:
        return share * found.fill_cpu + (1 - share) * cpu, blocked
    return share * found.hit_cpu + (1 - share) * cpu, (1 - share) * blocked


def as_read_by(
    target: Settings, trials: Sequence[Trial], found: Shortcuts | None, first_epoch: bool = False
) -> Sequence[Trial]:
    """With workers and without: the trials that read as `target` does, else others, as if so."""
    if found is None:
        return trials
    is_filling = found.is_filling or first_epoch
    cpu, blocked = _sample_cost(target, found, is_filling)

    def translated(trial: Trial) -> Trial:
        assert trial.timing
        old_cpu, old_blocked = _sample_cost(trial.settings, found, found.is_filling)
        size, timing = trial.timing.samples_per_batch, trial.timing
        reads = tuple(
            (
                _moved(own, size * old_cpu, size * cpu),
                _moved(waited, size * old_blocked, size * blocked),
            )
            for own, waited in timing.reads
        )
        return replace(trial, timing=replace(timing, reads=reads))

    chosen: list[Trial] = []
    for has_workers in (False, True):
        kind = [t for t in trials if t.timing and bool(t.settings.num_workers) == has_workers]
        same = [t for t in kind if t.settings.read_knobs == target.read_knobs]
        chosen += same if same and is_filling == found.is_filling else map(translated, kind)
    return chosen


def _moved(measured: float, old: float, new: float) -> float:
    """A difference of two large times would be all noise, and so would a ratio to a small one."""
    return measured * new / old if new < old else measured + new - old
