"""A search space laid over a loader and a machine: the values that each knob may take."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from autotune.errors import TuneError
from autotune.records import KNOBS, Limits, Settings, Workload
from search_spaces.space import Range, SearchSpace

MIN_STEPS = 20  # that a searched batch size leaves in an epoch
_WORKER_LADDER = (*range(17), *(step * 2**k for k in range(1, 8) for step in range(9, 17)))
_DOUBLINGS = tuple(2**k for k in range(24))


@dataclass(frozen=True)
class Grid:
    given: Settings
    values: Mapping[str, tuple]  # for the knobs that are searched or pinned
    any_workers: range = range(0)  # allowed, though not all are among the values

    @property
    def tuned(self) -> tuple[str, ...]:
        return tuple(knob for knob in KNOBS if knob in self.values)

    def of(self, knob: str) -> tuple:
        return self.values.get(knob, (getattr(self.given, knob),))

    def searches(self, knob: str) -> bool:
        return len(self.of(knob)) > 1

    @property
    def pinned(self) -> Settings:
        """The loader as given, with the knobs that the space pins."""
        pins = {knob: values[0] for knob, values in self.values.items() if len(values) == 1}
        return Settings(**{**vars(self.given), **pins})

    def settings(self, shards: int | None = None) -> list[Settings]:
        """Every legal combination, once."""
        workers = set(self.of("num_workers"))
        if shards and self.searches("num_workers"):
            workers |= {shards} & set(self.any_workers)
            # An epoch lasts as long as the worker with the most shards.
            fewest = {math.ceil(shards / w): w for w in sorted(workers, reverse=True) if w}
            workers &= {0, min(self.given.num_workers, shards), *fewest.values()}
            workers = {w for w in workers if w <= shards} or {min(workers)}
        if self.values.get("persistent_workers") == (True,):
            workers -= {0}
        axes = [sorted(workers) if knob == "num_workers" else self.of(knob) for knob in KNOBS]
        combined = (Settings(*values) for values in itertools.product(*axes))
        return list(dict.fromkeys(s if s.queued else s.change() for s in combined))


def lay_out(
    space: SearchSpace,
    given: Settings,
    fixed: Mapping[str, str],
    workload: Workload,
    limits: Limits,
) -> Grid:
    """`fixed` names the knobs that cannot change here, and why."""
    most_workers = min(max(64, int(2 * limits.cores)), workload.batches or 2**20)
    most_threads = max(1, int(limits.cores), given.threads or 1)
    most_samples = int(workload.samples // MIN_STEPS) if workload.samples else 1024
    most_samples = min(max(1, most_samples), max(4096, 4 * given.size))
    automatic = {
        "batch_size": Range(min=min(8, most_samples) // 8 * 7 + 1, max=most_samples),
        "num_workers": Range(min=0, max=max(most_workers, given.num_workers)),
        "prefetch_factor": Range(min=1, max=32),
        "threads": Range(min=1, max=most_threads),
    }
    values: dict[str, tuple] = {}
    any_workers = range(0)
    for knob in KNOBS:
        asked, own = getattr(space, knob), getattr(given, knob)
        if knob in fixed:
            _check_fixed(knob, asked, own, fixed[knob])
        elif asked == "auto" and knob not in automatic:
            values[knob] = (False, True)
        elif isinstance(asked, tuple):
            values[knob] = asked
        elif asked != "keep":
            span = automatic[knob] if asked == "auto" else asked
            ladder = _WORKER_LADDER if knob == "num_workers" else _DOUBLINGS
            ends = (span.min,) if asked == "auto" and knob == "batch_size" else (span.min, span.max)
            cores = [int(limits.cores)] if knob == "num_workers" else []
            inside = {v for v in (*ladder, *ends, *cores, own or 0) if span.min <= v <= span.max}
            values[knob] = tuple(sorted(inside | ({own} if asked == "auto" and own else set())))
            if knob == "num_workers":
                any_workers = range(span.min, span.max + 1)
    grid = Grid(given, values, any_workers)
    if values.get("persistent_workers") == (True,) and grid.of("num_workers") == (0,):
        raise TuneError("persistent_workers=True needs workers. Let the space search num_workers.")
    return grid


def _check_fixed(knob: str, asked: object, own: object, why: str) -> None:
    """A knob that cannot change may still be offered, as long as its own value is allowed."""
    if isinstance(asked, tuple) and own not in asked and not (own is None and len(asked) > 1):
        raise TuneError(f"Cannot set {knob} to {list(asked)}: {why}. Leave it out of the space.")
