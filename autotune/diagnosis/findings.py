"""All findings of a run, the most serious first."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from autotune.diagnosis import advice, cautions
from autotune.diagnosis.slow_ranks import about_ranks
from autotune.measure.read_profile import ReadProfile
from autotune.platform.allocator import WriteCost
from autotune.schema.records import Finding, OverLimit, Run


@dataclass(frozen=True)
class Evidence:
    """What was seen beside the trials."""

    data: tuple[Finding, ...] = ()  # from the checks of the data
    fixed: Mapping[str, str] = field(default_factory=dict)
    no_pinning: str | None = None
    blocking_copy_seconds: float | None = None
    write_cost: WriteCost | None = None  # where batches are built on a heap that may be trimmed
    reads: ReadProfile = field(default_factory=ReadProfile)
    copy_seconds: float = 0.0  # of a batch to the device
    epoch_hook: str | None = None
    used_attributes: tuple[str, ...] = ()  # by reads
    stateful: bool = False
    unrestored: tuple[str, ...] = ()  # numbers that the step changed for good
    is_final: bool = True  # False: the search goes on
    warmed: bool = False  # the trials read cached samples
    is_launched: bool = False  # by `autotune run`, whose user has flags and no arguments
    is_rebuilt: bool = False  # the program builds the loader anew for each pass


def diagnose(run: Run, seen: Evidence, over_limits: list[OverLimit]) -> tuple[Finding, ...]:
    return (
        *cautions.about_data(run, seen.data, seen.warmed, seen.stateful),
        *cautions.about_persistence(run, seen.used_attributes),
        *cautions.about_state(seen.unrestored),
        *cautions.about_failures(run),
        *cautions.about_limits(run, over_limits),
        *cautions.about_growth(run),
        *cautions.about_batch_size(run),
        *about_ranks(run.ranks),
        *cautions.about_other_load(run),
        *cautions.about_certainty(run),
        *advice.on_workers(run),
        *advice.on_batch_size(run, seen.is_launched),
        *advice.on_loading_costs(run, seen.reads.deterministic),
        *advice.on_start_up(run, seen.epoch_hook, seen.is_rebuilt),
        *advice.on_closed_knobs(run),
        *advice.on_heap(run, seen.write_cost),
        *advice.on_threads(seen.reads),
        *advice.on_copies(run, seen.blocking_copy_seconds),
        *cautions.about_scope(run, seen.fixed, seen.no_pinning),
    )
