"""All findings of a run, the most serious first."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from autotune.machine.allocator import WriteCost
from autotune.records import Barred, Finding, Run
from autotune.report import advice, cautions


@dataclass(frozen=True)
class Evidence:
    """What was seen beside the trials."""

    data: tuple[Finding, ...] = ()  # from the checks of the data
    barred: tuple[Barred, ...] = ()
    fixed: Mapping[str, str] = field(default_factory=dict)
    no_pinning: str | None = None
    blocking_copy_seconds: float | None = None
    write_cost: WriteCost | None = None  # where batches are built on a heap that may be trimmed
    extra_threads: float = 0.0
    thread_setting: str = ""
    deterministic: tuple[str, ...] = ()  # leading transforms that use no randomness
    epoch_hook: str | None = None
    stateful: bool = False
    unrestored: tuple[str, ...] = ()  # numbers that the step changed for good
    warmed: bool = False  # the trials read cached samples


def diagnose(run: Run, seen: Evidence) -> tuple[Finding, ...]:
    return (
        *cautions.about_data(run, seen.data, seen.warmed, seen.stateful),
        *cautions.about_state(seen.unrestored),
        *cautions.about_failures(run),
        *cautions.about_limits(run, seen.barred),
        *cautions.about_growth(run),
        *cautions.about_batch_size(run),
        *cautions.about_other_load(run),
        *cautions.about_certainty(run),
        *advice.on_workers(run),
        *advice.on_batch_size(run),
        *advice.on_loading_costs(run, seen.deterministic),
        *advice.on_start_up(run, seen.epoch_hook),
        *advice.on_closed_knobs(run),
        *advice.on_heap(run, seen.write_cost),
        *advice.on_threads(seen.extra_threads, seen.thread_setting),
        *advice.on_copies(run, seen.blocking_copy_seconds),
        *cautions.about_scope(run, seen.fixed, seen.no_pinning),
    )
