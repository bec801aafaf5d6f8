"""The settings that a plan may give. No check of the data runs, so the run's own must hold."""

from collections.abc import Sequence
from typing import NamedTuple

from autotune.schema.records import Limits, Run, Settings, Trial
from autotune.search.grid import lay_out
from search_spaces import SearchSpace

# Findings after which another worker count could change the data, or fail.
_KEEP_THE_COUNT = (
    "duplicated-samples",
    "changed-samples",
    "unverified-data",
    "fork-unsafe",
    "changed-in-loop",
    "repeated-augmentation",
    "unpicklable",
    "daemon-process",
    "caller-only",
    "dataset-cache",
    "not-adapted",
)
_WORKERS_FAILED = ("error", "crashed", "timeout")


class Restriction(NamedTuple):
    counts: frozenset[int]  # of workers
    why: str


def restriction_of(run: Run, trials: Sequence[Trial]) -> Restriction | None:
    """None where any worker count will do."""
    own = run.recommended.settings.num_workers
    if code := next((f.code for f in run.findings if f.code in _KEEP_THE_COUNT), None):
        return Restriction(frozenset({own}), f"the run has the finding {code}")
    if "num_workers" not in run.tuned:
        return Restriction(frozenset({own}), "the run did not search num_workers")
    if run.workload.stream:
        counts = frozenset(trial.settings.num_workers for trial in trials if trial.timing)
        return Restriction(counts, "a stream's samples were checked only with the counts that ran")
    failed = (t.settings.num_workers for t in trials if t.state in _WORKERS_FAILED)
    if lowest := min((count for count in failed if count > own), default=None):
        return Restriction(frozenset(range(lowest)), f"a trial with {lowest} workers failed")
    return None


def candidates_for(
    run: Run, trials: Sequence[Trial], limits: Limits, restriction: Restriction | None
) -> list[Settings]:
    """The recommendation, with other workers and prefetch."""
    own = run.recommended.settings
    space = dict.fromkeys(vars(own), "keep") | {
        "num_workers": "auto",
        "prefetch_factor": "auto" if "prefetch_factor" in run.tuned else "keep",
    }
    grid = lay_out(SearchSpace.of(space), own, {}, run.workload, limits)
    counts = set(restriction.counts if restriction else grid.of("num_workers"))
    # Without such a trial the model only hopes, and the loader may need its workers.
    ran_without = any(trial.timing and not trial.settings.num_workers for trial in trials)
    if not ran_without or any(finding.code == "needs-workers" for finding in run.findings):
        counts.discard(0)
    # No workers void these knobs, so the user's own values return with the workers.
    start = own if own.num_workers else run.given
    depths = grid.values.get("prefetch_factor", (start.prefetch_factor,))
    every = (
        own.change(
            num_workers=count, prefetch_factor=depth, persistent_workers=start.persistent_workers
        )
        for count in sorted(counts or {own.num_workers})
        for depth in depths
    )
    return list(dict.fromkeys(every))
